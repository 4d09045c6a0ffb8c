// A job's dead letters: their groups, and one letter at a time.

import { button, count, counted, html, prose, sentence } from "./dom.js";

export const tableName = (name) => name || "(no table)";
export const groupKey = ({ tag, reason, table }) => `${tag} ${reason} ${table}`;

/** `id` narrows them to one letter. */
function treatments(job, group, id, { busy, treat }) {
  const off = busy.has(`${job.name} letters`);
  const offer = (verb, label) =>
    button(`${label}${id || group.count === 1 ? "" : " all"}`, () => treat(job, verb, group, id), { key: verb, class: verb, off });
  return [offer("replay", "Replay"), group.tag !== "skipped" && offer("discard", "Discard")];
}

export function letterGroups(job, view) {
  const order = ["severe", "retry", "skipped"];
  const groups = job.ledger.letters.toSorted((one, other) => order.indexOf(one.tag) - order.indexOf(other.tag));
  const item = (group) => html("li", { key: groupKey(group) },
    html("div", {},
      html("p", {},
        html("span", { class: `badge ${group.tag}` }, group.tag), " ",
        html("strong", {}, count(group.count)), ` ${group.reason} in `, html("strong", {}, tableName(group.table))),
      html("p", { class: "quiet" }, prose(job.remedies[group.reason]))),
    html("div", { class: "buttons" },
      button("Show", () => view.open(job, group, 0), { key: "show", class: "show" }),
      treatments(job, group, null, view)));
  return groups.length > 0 && html("section", { id: "letters", class: "card" },
    html("h3", {}, "Dead letters"),
    html("ul", { class: "scroll" }, groups.map(item)));
}

export function letterView(job, { group, offset, summary, line }, view, notice) {
  const entry = (name, value) => value && html("div", { key: name }, html("dt", {}, name), html("dd", {}, value));
  const value = (text) => text && html("code", { class: "value" }, text);
  const step = (label, to) =>
    button(label, () => view.open(job, group, to), { key: label, class: label.toLowerCase(), off: to < 0 || to >= group.count });
  return [
    html("div", { key: "title", class: "title" },
      html("h2", { id: "letter-title" }, `Letter ${count(offset + 1)} of ${count(group.count)}`),
      button("Close", view.close, { id: "close" })),
    html("div", { key: "body", class: "body" },
      html("dl", { id: "summary", class: "fields" },
        entry("Table", tableName(summary.table)),
        entry("Key", value(summary.key)),
        entry("Column", value(summary.column)),
        entry("Cause", sentence(summary.cause)),
        entry("Remedy", prose(summary.remedy)),
        entry("Origin", summary.origin)),
      summary.row.length > 0 && html("details", { key: "row" },
        html("summary", {}, "The row"),
        html("dl", { class: "fields" }, summary.row.map(([name, text]) => entry(name, value(text))))),
      html("details", { key: "line" }, html("summary", {}, "The letter as it is stored"), html("pre", {}, line))),
    html("div", { key: "notice", role: "alert" }, notice),
    html("div", { key: "buttons", class: "buttons" },
      step("Previous", offset - 1), step("Next", offset + 1), treatments(job, group, summary.id, view)),
  ];
}

/** What a replay or a discard came to. `totals` are the table's, afterwards. */
export function outcome(verb, { chosen, remaining }, totals) {
  const gone = Math.max(0, chosen - remaining);
  if (verb === "discard") return `Discarded ${counted(gone, "letter")}. They are kept as skipped, and can be replayed.`;
  const again = remaining ? `${count(remaining)} came back for the same reason` : "none came back for the same reason";
  return `Replayed ${counted(chosen, "letter")}: ${again}. The table now has ${count(totals?.severe ?? 0)} severe and ${count(totals?.retry ?? 0)} retry letters.`;
}
