import { get } from "./api.js";
import { chart } from "./chart.js";
import { choice } from "./choice.js";
import { attempt, byId, facts, h, patch, show, table, title } from "./dom.js";
import { bytes, count, duration, percent, plural, sum, timeOfDay } from "./format.js";
import { modelLink, stateBadges } from "./workers.js";

export const REFRESH_MS = 2000;

const PERIODS = { "5m": "5 min", "15m": "15 min", "1h": "1 hour" };
const COLOURS = 5;
const rate = (value) => count(Number(value.toFixed(value < 100 ? 1 : 0)));
// `least` is the lowest that the top of the scale may be.
const CHARTS = [
  { field: "tokens_per_s", label: "Tokens a second", summary: "while generating", format: rate, colour: "series-1", least: 1 },
  { field: "first_token_ms", label: "Time to first token", summary: "mean", format: duration, colour: "series-2", least: 10 },
  { field: "cached_share", label: "Cache hits", summary: "of prompt tokens", format: percent, colour: "series-4", least: 1 },
  { field: "queued", label: "Queue length", summary: "at its longest", format: count, colour: "series-3", least: 2, hidesZero: true },
];
let period = "1h";

function deviceCard(device, names) {
  const { total_bytes: total, free_bytes: free } = device;
  const colour = (name) => `series-${(names.indexOf(name) % COLOURS) + 1}`;
  const parts = device.models.map(({ model, memory_bytes }) => ({ name: model, size: memory_bytes, colour: colour(model) }));
  const held = sum(parts.map((part) => part.size));
  if (total) {
    const other = { name: "everything else", size: Math.max(0, total - free - held), colour: "series-grey" };
    parts.push(other, { name: "free", size: free, colour: "unused" });
  }
  const whole = sum(parts.map((part) => part.size)) || 1;
  const label = (part) => `${part.name} ${bytes(part.size)}`;
  const name = device.node ? `${device.name} on ${device.node}` : device.name;
  const spans = parts.filter((part) => part.size).map((part) => h("span", { class: part.colour, width: part.size / whole, title: label(part) }));
  return h(
    "article",
    { key: name, "aria-label": name },
    title(name, h("span", { class: "muted" }, total ? `${bytes(total - free)} of ${bytes(total)} in use` : `${bytes(held)} held by models`)),
    h("div", { class: "bar thick", role: "img", "aria-label": parts.map(label).join(", ") }, spans),
    h("p", { class: "legend" }, parts.map((part) => h("span", { class: part.colour }, label(part)))),
    device.shares_ram && facts("This GPU's memory is part of the RAM."),
  );
}

function workerTable(workers) {
  const row = (worker) => ({
    key: `${worker.model} ${worker.node} ${worker.pid}`,
    cells: [
      modelLink(worker.model),
      stateBadges([worker]),
      worker.placement.devices.map((device) => device.name).join(" + "),
      worker.context_size ? count(worker.context_size) : "",
      worker.kv_pool ? percent(worker.kv_used / worker.kv_pool) : "",
      worker.active,
      worker.queued,
    ],
  });
  const numbers = ["Context", "KV pool in use", "Active", "Queued"].map((label) => ({ label, number: true }));
  return table("Loaded models", ["Model", "State", "Device", ...numbers], workers.map(row));
}

function historyTable({ points }) {
  const row = (point) => ({
    key: point.at,
    cells: [timeOfDay(point.at), point.requests, ...CHARTS.map(({ field, format }) => point[field] !== null && format(point[field]))],
  });
  const numbers = ["Requests", ...CHARTS.map((each) => each.label)].map((label) => ({ label, number: true }));
  const busy = points.filter((point) => point.requests || point.queued || point.tokens_per_s !== null);
  return table("Activity", ["From", ...numbers], busy.toReversed().map(row));
}

export function mount(root) {
  const onChoose = (value) => {
    period = value;
    attempt(byId("charts"), refresh);
  };
  root.append(
    h("div", { class: "heading" }, h("h2", {}, "Activity"), choice("Period", PERIODS, period, onChoose)),
    h("div", { id: "charts" }),
    h("details", { id: "history" }),
    h("h2", {}, "Memory"),
    h("div", { id: "devices", class: "cards" }),
    h("h2", {}, "Loaded models"),
    h("div", { id: "loaded" }),
  );
}

export async function refresh() {
  const asked = period;
  const [history, devices, workers] = await Promise.all([`history?since=${asked}`, "devices", "workers"].map((path) => get(`admin/${path}`)));
  if (asked !== period) return;
  const names = [...new Set(workers.map((worker) => worker.model))].sort();
  patch(byId("charts"), CHARTS.map((each) => chart(each, history)));
  patch(byId("history"), [h("summary", {}, `${plural(history.overall.requests, "request")}, as a table`), historyTable(history)]);
  show("devices", devices.map((device) => deviceCard(device, names)), "No node of the cluster holds a model.");
  const advice = ["No model is loaded. A request loads its model, and so does the ", h("a", { href: "#models" }, "Models page"), "."];
  show("loaded", workers.length ? [workerTable(workers)] : [], advice);
}
