import { call, get } from "./api.js";
import { NO_KEY } from "./caller.js";
import { action, badge, facts, h, show, table } from "./dom.js";
import { count, duration, percent, sentence, sum, timeOfDay } from "./format.js";

const SOURCES = { ram: "RAM", disk: "disk" };
const EARLY_SHARE = 0.5;
const EARLY_ADVICE =
  "If it should begin as an earlier prompt did, look at that token for something that changes, such as a date or the order of the tools, and move it to the end.";

const when = (request) => h("time", { datetime: new Date(request.started_at * 1000).toISOString() }, timeOfDay(request.started_at));
const subject = (request) => [
  h("p", {}, request.model, request.key !== NO_KEY && h("span", { class: "muted" }, ` for ${request.key}`)),
  h("p", { class: "id", title: request.id }, request.id),
];

function tokens({ prompt_tokens: prompt, completion_tokens: reply }) {
  return [prompt && `${count(prompt)} in`, reply && `${count(reply)} out`].filter(Boolean).join(", ");
}

function liveRow(request) {
  const cancel = () => call("DELETE", `admin/requests/${encodeURIComponent(request.id)}`).then(refresh);
  return {
    key: request.id,
    cells: [when(request), subject(request), badge(request.phase, "warn"), tokens(request), duration(request.age_ms), action("Cancel", request.id, cancel)],
  };
}

// `phases` holds only those that ran.
function timing(request) {
  const phases = Object.entries(request.phases);
  const whole = Math.max(request.total_ms, sum(Object.values(request.phases))) || 1;
  return [
    h("div", { class: "timing" }, h("div", { class: "bar", "aria-hidden": "true" }, phases.map(([name, ms]) => h("span", { class: name, width: ms / whole }))), duration(request.total_ms)),
    h("p", { class: "legend" }, phases.map(([name, ms]) => h("span", { class: name }, `${name} ${duration(ms)}`))),
  ];
}

function cacheUse({ cache, cached_tokens: cached, prompt_tokens: prompt }) {
  if (!cache && !cached) return "";
  const share = h("p", {}, percent(cached / (prompt || 1)), cached && SOURCES[cache?.source] && h("span", { class: "muted" }, ` from ${SOURCES[cache.source]}`));
  // The last token is always computed.
  if (!cache?.reason || (cached && cached >= prompt - 1)) return share;
  const diverged = cache.diverged_at !== null;
  return [
    share,
    h(
      "details",
      {},
      h("summary", {}, diverged ? `Diverged at token ${count(cache.diverged_at)}` : "Why not more"),
      facts(sentence(cache.reason)),
      diverged && cache.diverged_at < prompt * EARLY_SHARE && facts(EARLY_ADVICE),
    ),
  ];
}

function recentRow(request) {
  const tone = request.outcome === "ok" ? "good" : request.outcome.endsWith("cancelled") ? "" : "bad";
  return {
    key: `${request.id} ${request.ended_at}`,
    cells: [when(request), subject(request), badge(request.outcome.replaceAll("_", " "), tone), tokens(request), timing(request), cacheUse(request)],
  };
}

export function mount(root) {
  root.append(h("h2", {}, "In flight"), h("div", { id: "live" }), h("h2", {}, "Recent"), h("div", { id: "recent" }));
}

export async function refresh() {
  const [live, recent] = await Promise.all([get("admin/requests"), get("admin/requests/recent")]);
  const listed = (label, columns, rows) => (rows.length ? [table(label, ["Started", "Model", ...columns], rows)] : []);
  show("live", listed("In flight", ["Phase", "Tokens", "Age", "Action"], live.map(liveRow)), "No request is in flight.");
  show("recent", listed("Recent", ["Outcome", "Tokens", "Time", "Cached"], recent.map(recentRow)), "No request has ended yet.");
}
