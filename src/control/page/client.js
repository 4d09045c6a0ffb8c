// Calls the API, and keeps the token for as long as the tab lasts.

/** A frozen server accepts a connection and never answers. This is longer than it waits for a store. */
const PATIENCE_MS = 8000;

export class SignedOut extends Error {}

export function signIn(text) {
  const token = text.trim();
  // No header can hold any other character, so `fetch` would refuse every call.
  if (!/^[ -~]+$/.test(token)) {
    throw new Error("A token has only plain letters, digits and signs. Look for a curly quote in this one.");
  }
  sessionStorage.setItem("token", token);
}

/** `path` goes on from `/jobs`. */
export async function call(method, path, query = {}) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const signal = method === "GET" ? AbortSignal.timeout(PATIENCE_MS) : null;
  const url = `api/v1/jobs${path}?${new URLSearchParams(query)}`;
  const reply = await fetch(url, { method, headers, signal }).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (reply.status === 401) {
    if (token === sessionStorage.getItem("token")) sessionStorage.removeItem("token");
    throw new SignedOut(token ? "The server refused that token." : "");
  }
  const body = await reply.json().catch(() => {
    throw new Error(`The server answered ${reply.status}, and not with JSON.`);
  });
  if (!reply.ok) throw new Error(body.error);
  return body;
}
