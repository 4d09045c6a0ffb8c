// The status page: what it knows, how it learns more, and what its buttons do.

import { SignedOut, call, signIn } from "./client.js";
import { button, duration, html, prose, render, sentence } from "./dom.js";
import { activity, jobView, tone } from "./job.js";
import { groupKey, letterView, outcome } from "./letters.js";

const POLL_MS = 2000;
/** A reply, or a running job's figures, are stale once they are this old. */
const STALE_SECONDS = 7;
const NOTICE_MS = 20000;

const byId = (id) => document.getElementById(id);
const now = () => Date.now() / 1000;

/** The last list of jobs and when it came; `null` until the first, and once signed out. */
let known = null;
/** Why the last poll failed. */
let trouble = "";
let history = { name: null, samples: [], at: 0 };
/** What the last action came to. */
let notice = null;
/** The letter that is open. */
let opened = null;
/** The actions under way. */
const busy = new Set();
/** Replies may overtake each other, so only the newest call of each kind counts. */
const calls = { list: 0, letter: 0 };

function chosenName() {
  const name = location.hash.slice(1);
  return name || known?.jobs[0]?.name;
}

const chosenJob = () => known?.jobs.find(({ name }) => name === chosenName());

function tell(text, mood) {
  notice = text ? { text, mood, until: Date.now() + NOTICE_MS } : null;
  draw();
}

/** Runs an action once at a time, and reports what it gives or why it failed. */
async function act(key, work) {
  busy.add(key);
  tell(null);
  const result = await work().then((text) => [text, "good"], (error) => [error.message, "bad"]);
  await refresh();
  busy.delete(key);
  tell(...result);
}

const turn = (job, verb) => act(`${job.name} turn`, async () => void await call("POST", `/${job.name}/${verb}`));

const treat = (job, verb, { tag, reason, table }, id) => act(`${job.name} letters`, async () => {
  const { result, ledger } = await call("POST", `/${job.name}/${verb}`, { tag, reason, table, ...(id && { id }) });
  if (opened) opened.isOutdated = true;
  return outcome(verb, result, ledger?.tables[table]);
});

async function open(job, group, offset) {
  const [own, { tag, reason, table }] = [++calls.letter, group];
  try {
    const page = await call("GET", `/${job.name}/letters`, { tag, reason, table, offset, limit: 1 });
    if (own !== calls.letter) return;
    opened = page.letters.length ? { group, offset, summary: page.summaries[0], line: page.letters[0] } : null;
    if (!opened) tell("That letter is gone.", "notable");
    draw();
  } catch (error) {
    tell(error.message, "bad");
  }
}

function close() {
  [opened, calls.letter] = [null, calls.letter + 1];
  draw();
}

/** Keeps the open letter in step with its group. */
async function followLetter(job) {
  const group = job?.ledger?.letters.find((it) => groupKey(it) === groupKey(opened.group));
  if (!group) close();
  else if (opened.isOutdated || group.count !== opened.group.count) await open(job, group, Math.min(opened.offset, group.count - 1));
}

async function refresh() {
  const own = ++calls.list;
  try {
    const list = await call("GET", "");
    if (own !== calls.list) return;
    [known, trouble] = [{ ...list, at: now() }, ""];
    byId("sign-in").hidden = true;
    const job = chosenJob();
    // Without a name in the address, the first job's removal would put another under the pointer.
    if (job && !location.hash) window.history.replaceState(null, "", `#${job.name}`);
    if (opened) await followLetter(job);
    draw();
    if (job) history = { name: job.name, ...await call("GET", `/${job.name}/history`), at: now() };
  } catch (error) {
    if (own !== calls.list) return;
    trouble = error instanceof SignedOut ? "" : error.message;
    if (error instanceof SignedOut) {
      [known, opened, byId("sign-in").hidden] = [null, null, false];
      if (error.message) tell(error.message, "bad");
    }
  }
  draw();
}

function missing() {
  if (!known) return null;
  const text = location.hash ? `No such job: \`${chosenName()}\`.` : "No jobs yet. Add one with `spanferry job create PIPELINE`.";
  return html("p", { id: "missing", class: "card" }, prose(text));
}

function draw() {
  const job = chosenJob();
  const silence = known ? now() - known.at : 0;
  const age = job && job.age_seconds !== null ? job.age_seconds + silence : null;
  const areFiguresStale = ["running", "waiting", "silent"].includes(job?.activity) && age > STALE_SECONDS;
  const samples = history.name === job?.name ? history.samples : [];
  const view = {
    age,
    // A job that waits or is silent says so itself. One that seems to run must show it.
    isStale: silence > STALE_SECONDS || (areFiguresStale && job.activity === "running"),
    samples: samples.map((it) => ({ ...it, ago: it.seconds_ago + now() - history.at })),
    editable: known?.editable,
    busy, turn, treat, open, close,
  };
  if (notice?.until < Date.now()) notice = null;
  const told = notice && html("p", { class: `alert ${notice.mood}` },
    html("span", {}, sentence(notice.text)), button("Dismiss", () => tell(null)));
  const isUnknown = (it) => (it === job ? view.isStale : silence > STALE_SECONDS);
  const link = (it) => html("a", {
    key: it.name,
    href: `#${it.name}`,
    class: tone(it, isUnknown(it)),
    title: activity(it, isUnknown(it)),
    "aria-current": it === job && "page",
  }, it.name);
  const stale = view.isStale || areFiguresStale
    ? `These figures are stale: they are ${duration(age ?? silence)} old. ${trouble}`
    : !known && trouble;

  render(byId("jobs"), known?.jobs.map(link));
  render(byId("stale"), stale && html("p", { class: "alert bad" }, prose(stale)));
  render(byId("job"), job ? jobView(job, view) : missing());
  const [dialog, isOpen] = [byId("letter"), Boolean(job && opened)];
  if (isOpen) render(dialog, letterView(job, opened, view, told));
  if (isOpen !== dialog.open) dialog[isOpen ? "showModal" : "close"]();
  if (!isOpen) render(dialog);
  render(byId("notice"), !isOpen && told);
}

function useToken(text) {
  try {
    signIn(text);
    tell(null);
  } catch (error) {
    tell(error.message, "bad");
  }
}

/** The link that `job page` prints carries the token, which must not stay in the address bar. */
function arrive() {
  [notice, opened] = [null, null];
  if (location.hash.startsWith("#token=")) {
    const token = new URLSearchParams(location.hash.slice(1)).get("token");
    window.history.replaceState(null, "", location.pathname);
    useToken(token);
  }
  draw();
  return refresh();
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  useToken(byId("token").value);
  refresh();
};
byId("letter").oncancel = close;
addEventListener("hashchange", arrive);
// Figures age although no reply comes.
setInterval(draw, 1000);
await arrive();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  await refresh();
}
