// A figure over time, and the ledger as one bar.

import { duration, html, svg } from "./dom.js";

const SHORTEST_SPAN_SECONDS = 60;
/** The line breaks where samples are further apart than this. */
const GAP_SECONDS = 15;

/** `points` are `{ago, value}`, oldest first. Where the value is not known, there is a gap. */
export function chart(label, points, spell) {
  const span = Math.max(SHORTEST_SPAN_SECONDS, points[0]?.ago ?? 0);
  const top = Math.max(1, ...points.map(({ value }) => value ?? 0));
  const runs = [[]];
  points.forEach((point, index) => {
    if (point.value === null || points[index - 1]?.ago - point.ago > GAP_SECONDS) runs.push([]);
    if (point.value !== null) runs.at(-1).push(point);
  });
  const x = ({ ago }) => (100 - (100 * ago) / span).toFixed(2);
  const y = ({ value }) => (98 - (96 * value) / top).toFixed(2);
  const shapes = runs.filter((run) => run.length).map((run) => {
    const line = run.map((point) => `${x(point)},${y(point)}`).join(" ");
    return [
      svg("polygon", { points: `${line} ${x(run.at(-1))},100 ${x(run[0])},100` }),
      svg("polyline", { points: line }),
    ];
  });
  return [
    html("div", { class: "axis" }, spell(top)),
    svg("svg", { class: "chart", viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label }, shapes),
    html("div", { class: "axis" }, html("span", {}, `${duration(span)} ago`), html("span", {}, "now")),
  ];
}

/** `parts` are `[name, count]`. The smallest stay wide enough to be seen. */
export function bar(parts) {
  const total = parts.reduce((sum, [, count]) => sum + count, 0);
  const widths = parts.map(([, count]) => count && Math.max(0.6, (100 * count) / total));
  const before = (index) => widths.slice(0, index).reduce((sum, width) => sum + width, 0);
  const box = `0 0 ${before(parts.length) || 100} 1`;
  return svg("svg", { class: "bar", viewBox: box, preserveAspectRatio: "none", "aria-hidden": "true" },
    parts.map(([name], index) => svg("rect", { class: name, x: before(index), width: widths[index], height: 1 })));
}
