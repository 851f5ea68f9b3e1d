// A small column chart of one figure of GET /admin/history.
import { h, svg } from "./dom.js";
import { timeOfDay } from "./format.js";

const HEIGHT = 100;
// A measured zero shows as a line, and a step with no measurement as nothing.
const LEAST_HEIGHT = 1.5;

// The next of 1, 1.5, 2, 3… times a power of ten.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.5, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

export function chart({ field, label, summary, format, colour, least, hidesZero }, { points, overall, step_s }) {
  const time = (point) => timeOfDay(point.at, step_s < 60 ? "medium" : "short");
  const values = points.map((point) => point[field]);
  const top = roundUp(Math.max(least, ...values));
  const column = (point, index) => {
    if (point[field] === null || (hidesZero && !point[field])) return null;
    const height = Math.max(LEAST_HEIGHT, (HEIGHT * point[field]) / top);
    const tip = svg("title", {}, `${time(point)}: ${format(point[field])}`);
    return svg("path", { d: `M${index + 0.12} ${HEIGHT}v${-height.toFixed(1)}h0.76V${HEIGHT}z` }, tip);
  };
  const columns = points.map(column).filter(Boolean);
  const description = columns.length ? `at most ${format(Math.max(...values))}` : "nothing to show";
  const box = { viewBox: `0 0 ${points.length} ${HEIGHT}`, preserveAspectRatio: "none" };
  return h(
    "article",
    { key: field, class: `card chart ${colour}`, "aria-label": label },
    h("h3", {}, label),
    h(
      "p",
      {},
      h("strong", {}, overall[field] === null ? "–" : format(overall[field])),
      h("span", { class: "muted" }, overall[field] === null ? "nothing measured" : summary),
    ),
    h("div", { class: "axis", "aria-hidden": "true" }, columns.length ? format(top) : "\u00a0"),
    svg("svg", { ...box, role: "img", "aria-label": `${label} over time: ${description}` }, columns),
    h("div", { class: "axis", "aria-hidden": "true" }, h("span", {}, time(points[0])), h("span", {}, "now")),
  );
}
