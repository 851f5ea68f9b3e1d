// The parts that describe a model's workers, for the rows of GET /admin/workers.
import { badge, facts, h, notice, table } from "./dom.js";
import { bytes, count, percent, sentence } from "./format.js";

const TONES = { ready: "good", loading: "warn", draining: "warn", stopping: "warn" };
const CONFIG_NOTES = {
  changed: "Its config or weights have changed since it loaded. The next request loads it again.",
  broken: "It still runs as its config was before the error, and gets no requests until that is mended.",
  removed: "Its config has been removed, so it gets no requests. Unload it to free its memory.",
};
const GIVEN_UP = {
  kv_pool: "KV pool, in tokens",
  context_size: "Context, in tokens",
  parallel: "Requests at once",
  gpu_layers: "Layers on the GPUs",
  n_cpu_moe: "Layers whose experts are in RAM",
};

const unique = (values) => [...new Set(values)];
const numbers = (...labels) => labels.map((label) => ({ label, number: true }));

export const modelLink = (name) => h("a", { href: `#models/${encodeURIComponent(name)}` }, name);

export const stateBadges = (workers) => [
  unique(workers.map((worker) => worker.state)).map((state) => badge(state, TONES[state])),
  unique(workers.map((worker) => worker.config_state)).map((state) => state !== "current" && badge(`config ${state}`, "warn")),
];

export const configNotes = (workers) =>
  unique(workers.map((worker) => CONFIG_NOTES[worker.config_state])).map((note) => note && notice(note));

export function workerSummary(worker) {
  if (worker.state === "loading") {
    return h("label", { class: "worker muted" }, `${worker.phase} ${percent(worker.progress)}`, h("progress", { value: worker.progress }));
  }
  const { devices, total_layers, reason } = worker.placement;
  const place = (device) => (total_layers ? `${device.layers} of ${total_layers} layers on ${device.name}` : device.name);
  return h(
    "div",
    { class: "worker" },
    h("p", {}, devices.map(place).join(" · "), reason && h("span", { class: "muted" }, ` · ${reason}`)),
    facts(
      worker.memory_bytes && `${bytes(worker.memory_bytes)} resident`,
      worker.context_size && `context ${count(worker.context_size)}`,
      worker.threads_in_use && `${worker.threads_in_use} of ${worker.threads} threads in use`,
      worker.kv_pool && `KV pool ${percent(worker.kv_used / worker.kv_pool)} full`,
      `${worker.active} active, ${worker.queued} queued`,
    ),
  );
}

export function workerFit(worker) {
  const { placement, given_up, cpu_attention: attention } = worker;
  const device = (each) => ({
    key: each.name,
    cells: [each.name, placement.total_layers ? `${each.layers} of ${placement.total_layers}` : "", ...[each.weights_bytes, each.kv_bytes, each.compute_bytes].map(bytes)],
  });
  const given = (each) => ({ key: each.key, cells: [GIVEN_UP[each.key] ?? each.key, count(each.wanted), count(each.got)] });
  return h(
    "div",
    { class: "cards", key: `${worker.node} ${worker.pid}` },
    placement.devices.length && table("Placement", ["Device", ...numbers("Layers", "Weights", "KV cache", "Compute")], placement.devices.map(device)),
    given_up.length && table("Given up", ["Given up to fit", ...numbers("Wanted", "Got")], given_up.map(given)),
    placement.disabled_paths.map((path) => notice(`${path.cause}. ${path.cost}. ${path.remedy}.`, "warn")),
    attention?.reason && notice(sentence(attention.reason), "warn"),
    facts(
      !given_up.length && "Nothing was given up to fit",
      worker.kv_pool && `a KV pool of ${count(worker.kv_pool)} tokens`,
      `up to ${worker.parallel} requests at once`,
      attention && `attention kernel ${attention.kernel}`,
      `process ${worker.pid} on ${worker.node}`,
    ),
  );
}
