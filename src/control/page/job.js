// One job. The server has judged its state; this only shows it.

import { bar, chart } from "./charts.js";
import { button, count, duration, html, prose, sentence } from "./dom.js";
import { letterGroups, tableName } from "./letters.js";

const OUTCOMES = ["applied", "superseded", "retry", "severe", "skipped"];
const STAGES = ["copying", "following", "verified", "cut_over"];
const LATER_STAGES = { flowing_back: ["flowing_back"], cut_back: ["flowing_back", "cut_back"] };

/** The colour of a job's badge and dot. */
export function tone(job, isStale) {
  if (isStale) return "idle";
  if (job.needs_attention) return job.activity === "running" ? "notable" : "bad";
  return { running: "good", finished: "good", waiting: "notable" }[job.activity] ?? "idle";
}

export function activity(job, isStale) {
  if (isStale || !job.activity) return "unknown";
  if (job.activity === "silent") return "not answering";
  return job.activity === "running" && job.needs_attention ? "running, needs attention" : job.activity;
}

/** `view` has what the page knows beside the job, and its actions. */
export function jobView(job, view) {
  return html("div", { key: job.name },
    title(job, view),
    alerts(job),
    html("div", { class: "pair" },
      figure("rate", "Throughput", job.records_per_second, "records_per_second", (it) => `${count(it)} records/s`, view),
      figure("lag", "Lag", job.progress?.lag_seconds, "lag_seconds", duration, view),
      verification(job.verification),
      consistency(job)),
    job.ledger && [ledger(job.ledger), letterGroups(job, view), copying(job.progress.copying), tables(job.ledger.tables)]);
}

function title(job, { isStale, age, editable, busy, turn }) {
  const verb = ["running", "retrying"].includes(job.state) ? "pause" : "resume";
  const label = { pause: ["Pause", "Pausing…"], resume: ["Resume", "Resuming…"] }[verb];
  const isTurning = busy.has(`${job.name} turn`);
  const hasEnded = job.activity === "finished";
  const stages = STAGES.includes(job.stage) || job.stage in LATER_STAGES || !job.stage
    ? [...STAGES, ...(LATER_STAGES[job.stage] ?? [])]
    : job.stage === "new" ? ["new", ...STAGES] : [job.stage];
  const step = (stage) => html("li", { key: stage, "aria-current": stage === job.stage && "step" }, stage.replace("_", " "));
  return [
    html("div", { key: "title", class: "title" },
      html("h2", { id: "name" }, job.name),
      html("span", { id: "state", class: `badge ${tone(job, isStale)}` }, activity(job, isStale)),
      editable && !hasEnded && button(label[Number(isTurning)], () => turn(job, verb), { id: "turn", off: isTurning })),
    html("div", { key: "stages", class: "title" },
      html("ol", { id: "stages", "aria-label": "Stage" }, stages.map(step)),
      html("span", { id: "age", class: "quiet" }, age !== null && `Figures of ${duration(age)} ago`)),
  ];
}

function alerts({ stage, error, waiting, warnings, problems, next, needs_attention: isGrave }) {
  const wait = ({ kind, cause, seconds }) => html("p", { key: kind, class: `alert ${isGrave ? "bad" : "notable"}` },
    html("span", {}, sentence(cause)),
    seconds !== null && html("span", { class: "quiet" }, ` (for ${duration(seconds)})`));
  return html("div", { id: "alerts" },
    !stage && html("p", { key: "error", class: "alert bad" }, sentence(error)),
    waiting.map(wait),
    warnings.map((text) => html("p", { class: `alert ${problems.includes(text) ? "bad" : "notable"}` }, sentence(text))),
    next && html("p", { id: "next", class: "alert" }, "Next: ", html("code", {}, next.command), " ", prose(`${next.purpose}.`),
      next.command.includes(" PIPELINE") && " PIPELINE stands for the job’s pipeline file."));
}

function figure(id, heading, value, field, spell, { samples, isStale }) {
  const now = isStale ? null : value ?? null;
  const points = samples.map((sample) => ({ ago: sample.ago, value: sample[field] }));
  return html("section", { id, class: "card" },
    html("h3", {}, heading, html("span", { class: "value" }, now === null ? "unknown" : spell(now))),
    chart(`${heading} over time`, [...points, { ago: 0, value: now }], spell));
}

function verification(last) {
  const [word, mood] = !last ? ["not run", "idle"]
    : !last.equal ? ["not equal", "bad"]
    : last.outdated ? ["outdated", "notable"]
    : last.complete && !last.changing ? ["equal", "good"] : ["in part", "notable"];
  return html("section", { id: "verification", class: "card" },
    html("h3", {}, "Verification", html("span", { class: `badge ${mood}` }, word)),
    html("p", {}, prose(last ? last.verdict : "`spanferry verify` compares a live source with the target.")),
    last?.outdated && html("p", { key: "outdated" }, "The job has copied a table since."),
    last && html("p", { class: "quiet" }, `${count(last.rows)} rows compared and ${count(last.mismatches)} differed, by ${last.finished}`));
}

function consistency({ stage, consistent, consistency: shards, progress }) {
  const all = Object.entries(shards ?? {});
  const [word, mood] = !all.length ? ["not promised", "idle"] : consistent ? ["consistent", "good"] : ["not consistent", "notable"];
  const [written, read] = stage in LATER_STAGES ? ["The old database", "Spanner"] : ["The target", "the source"];
  const lapses = all.filter(([, it]) => !it.consistent).map(([shard, { reason }]) => `${shard || written} is not consistent, as ${reason}.`);
  const plain = all.length
    ? `${written} shows a state that ${read} had.`
    : "Rows arrive one by one, so a reader may see part of a transaction.";
  return html("section", { id: "consistency", class: "card" },
    html("h3", {}, "Consistency", html("span", { class: `badge ${mood}` }, word)),
    (lapses.length ? lapses : [plain]).map((text) => html("p", {}, prose(text))),
    progress?.position && html("p", { key: "position", class: "quiet" }, `Position: ${progress.position}`));
}

function ledger(totals) {
  const entry = (name) => html("div", { class: name }, html("dt", {}, name), html("dd", {}, count(totals[name])));
  return html("section", { id: "ledger", class: "card" },
    html("h3", {}, "Ledger"),
    bar(OUTCOMES.map((name) => [name, totals[name]])),
    html("dl", { class: "totals" }, ["read", ...OUTCOMES].map(entry)));
}

/** Each row starts with a table's name. A narrow screen shows each cell under its `data-label`. */
function table(id, heading, labels, rows) {
  const row = ([name, ...cells]) => html("tr", { key: name },
    html("th", { scope: "row" }, tableName(name)),
    cells.map((cell, index) => html("td", { "data-label": labels[index] }, cell)));
  return rows.length > 0 && html("section", { id, class: "card" },
    html("h3", {}, heading),
    html("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": heading },
      html("table", {},
        html("thead", {}, html("tr", {}, ["table", ...labels].map((label) => html("th", { scope: "col" }, label)))),
        html("tbody", {}, rows.map(row)))));
}

function copying(copies) {
  return table("copy", "Copy", ["rows", "progress", "time left"], copies.map((copy) => [
    copy.table,
    count(copy.rows),
    html("progress", copy.estimated_rows ? { value: copy.rows, max: copy.estimated_rows } : {}),
    copy.error ? sentence(copy.error) : copy.eta_seconds === null ? "unknown" : duration(copy.eta_seconds),
  ]));
}

function tables(byName) {
  const labels = ["read", ...OUTCOMES];
  const rows = Object.entries(byName).map(([name, totals]) => [name, ...labels.map((label) => count(totals[label]))]);
  return table("tables", "By table", labels, rows);
}
