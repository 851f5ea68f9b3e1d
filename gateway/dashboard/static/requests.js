import { call, get } from "./api.js";
import { action, badge, facts, h, show, title } from "./dom.js";
import { duration, percent, PHASES, phaseTimes } from "./format.js";

const tokens = (request) => `${request.prompt_tokens} prompt and ${request.completion_tokens} reply tokens`;
const bar = (kind, label, parts) => h("div", { class: kind, role: "img", "aria-label": label }, parts);

function liveCard(request) {
  const cancel = () => call("DELETE", `admin/requests/${encodeURIComponent(request.id)}`).then(refresh);
  return h(
    "article",
    { key: request.id },
    title(request.model, badge(request.phase, "warn"), action("Cancel", request.id, cancel)),
    facts(request.id, tokens(request), duration(request.age_ms)),
  );
}

function recentCard(request) {
  const total = PHASES.reduce((sum, phase) => sum + request[`${phase}_ms`], 0);
  const cached = request.cached_tokens / (request.prompt_tokens || 1);
  const spans = PHASES.map((phase) => h("span", { class: phase, width: request[`${phase}_ms`] / (total || 1) }));
  return h(
    "article",
    { key: `${request.id} ${request.ended_at}` },
    title(request.model, badge(request.outcome, request.outcome === "ok" ? "good" : "bad"), h("span", {}, duration(total))),
    bar("bar", phaseTimes(request).join(", "), spans),
    bar("bar thin", `${percent(cached)} cached`, h("span", { class: "cached", width: cached })),
    facts(...phaseTimes(request), `${percent(cached)} cached`, tokens(request), request.id),
  );
}

export function mount(root) {
  const legend = [...PHASES, "cached"].map((phase) => h("span", { class: phase }, phase));
  root.append(
    h("h2", {}, "In flight"),
    h("div", { id: "live", class: "cards" }),
    h("h2", {}, "Recent"),
    h("p", { class: "legend" }, legend),
    h("div", { id: "recent", class: "cards" }),
  );
}

export async function refresh() {
  const [live, recent] = await Promise.all([get("admin/requests"), get("admin/requests/recent")]);
  show("live", live.map(liveCard), "No request is in flight.");
  show("recent", recent.toSorted((a, b) => b.ended_at - a.ended_at).map(recentCard), "No request has ended yet.");
}
