// Describes elements, and brings the document in line with a description.
//
// A node that is still wanted is kept and only changed where it differs, so focus, selected text and
// scroll positions outlast a poll. Text enters the document as text nodes, never as markup.

const SVG = "http://www.w3.org/2000/svg";

/** An attribute named `on…` is a handler, and `key` tells an element from its siblings. */
export const html = (tag, attributes, ...children) => ({ tag, attributes, children });
export const svg = (tag, attributes, ...children) => ({ tag, attributes, children, namespace: SVG });

const isShown = (part) => part !== null && part !== undefined && part !== false && part !== "";
/** For each node, what it stands for among its siblings. */
const identities = new WeakMap();

export function render(parent, ...parts) {
  const seen = new Map();
  const wanted = parts.flat(Infinity).filter(isShown).map((part) => {
    const kind = part.tag ? `${part.tag} ${part.attributes.key ?? part.attributes.id ?? ""}` : "";
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    return [`${kind} ${seen.get(kind)}`, part];
  });
  const nodes = new Map([...parent.childNodes].map((node) => [identities.get(node), node]));
  const kept = new Set(wanted.map(([identity]) => identity));
  // Removing first spares the others a move, which would take their focus.
  for (const [identity, node] of nodes) if (!kept.has(identity)) node.remove();
  let place = parent.firstChild;
  for (const [identity, part] of wanted) {
    const node = nodes.get(identity) ?? create(part);
    identities.set(node, identity);
    update(node, part);
    if (node === place) place = node.nextSibling;
    else parent.insertBefore(node, place);
  }
}

function create({ tag, namespace }) {
  if (!tag) return document.createTextNode("");
  return namespace ? document.createElementNS(namespace, tag) : document.createElement(tag);
}

function update(node, part) {
  if (!part.tag) {
    if (node.data !== String(part)) node.data = part;
    return;
  }
  const { key, ...attributes } = part.attributes;
  for (const name of node.getAttributeNames()) {
    // `open` is the reader's own choice.
    if (!isShown(attributes[name]) && name !== "open") node.removeAttribute(name);
  }
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else if (isShown(value) && node.getAttribute(name) !== String(value)) node.setAttribute(name, value);
  }
  render(node, part.children);
}

/** A message, with what it has in backticks as code. */
export const prose = (text) =>
  text.split(/`([^`]*)`/).map((part, index) => (index % 2 ? html("code", {}, part) : part));

/** The same with a capital, unless it starts with the name of a setting or a shard. */
export const sentence = (text) => prose(text.replace(/^[a-z](?=[a-z]* )/, (letter) => letter.toUpperCase()));

/** One that is off keeps the focus, which `disabled` would take away. */
export const button = (label, onclick, { off, ...attributes } = {}) =>
  html("button", { type: "button", "aria-disabled": off && "true", onclick: off ? null : onclick, ...attributes }, label);

export const count = (number) => Math.round(number).toLocaleString("en");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 90) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}
