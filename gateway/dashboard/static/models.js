import { call, get } from "./api.js";
import { action, badge, facts, h, show, title } from "./dom.js";
import { bytes, percent } from "./format.js";

const TONES = { ready: "good", loading: "warn", draining: "warn", stopping: "warn", broken: "bad" };

function deviceFacts(device, totalLayers) {
  const sizes = { weights: device.weights_bytes, "KV cache": device.kv_bytes, compute: device.compute_bytes };
  const parts = Object.entries(sizes).flatMap(([name, size]) => (size ? [`${name} ${bytes(size)}`] : []));
  if (totalLayers) parts.unshift(`${device.layers} of ${totalLayers} layers`);
  return h("p", {}, h("strong", {}, device.name), ` ${parts.join(" · ")}`);
}

function workerDetails(worker) {
  const { devices = [], total_layers, reason } = worker.placement ?? {};
  return h(
    "div",
    { class: "worker" },
    worker.state === "loading" &&
      h("label", {}, `${worker.phase} ${percent(worker.progress ?? 0)}`, h("progress", { value: worker.progress ?? 0 })),
    devices.map((device) => deviceFacts(device, total_layers)),
    reason && h("p", {}, reason),
    facts(
      worker.pid && `process ${worker.pid} on ${worker.node}`,
      worker.memory_bytes && `${bytes(worker.memory_bytes)} resident`,
      worker.context_size && `context ${worker.context_size}`,
      worker.threads_in_use && `${worker.threads_in_use} of ${worker.threads} threads in use`,
      worker.kv_pool && `KV pool ${percent(worker.kv_used / worker.kv_pool)} full`,
      `${worker.active} active, ${worker.queued} queued`,
    ),
  );
}

function card(model, workers) {
  const states = model.error ? ["broken"] : [...new Set(workers.map((worker) => worker.state))];
  const verb = workers.some((worker) => ["ready", "loading"].includes(worker.state)) ? "Unload" : "Load";
  const toggle = async () => {
    await call("POST", `admin/models/${encodeURIComponent(model.name)}/${verb.toLowerCase()}`);
    await refresh();
  };
  const warnings = new Set([...model.warnings, ...workers.flatMap((worker) => worker.warnings)]);
  return h(
    "article",
    { key: model.name },
    title(
      model.name,
      states.length ? states.map((state) => badge(state, TONES[state])) : badge("not loaded"),
      (verb === "Unload" || !model.error) && action(verb, model.name, toggle),
    ),
    facts(model.backend, model.size_bytes && bytes(model.size_bytes), model.abilities.join(", ")),
    workers.map(workerDetails),
    model.error && h("p", { class: "notice bad" }, model.error),
    [...warnings].map((warning) => h("p", { class: "notice warn" }, warning)),
  );
}

export const mount = (root) => root.append(h("div", { id: "models", class: "cards" }));

export async function refresh() {
  const [models, workers] = await Promise.all([get("admin/models"), get("admin/workers")]);
  const cards = models.map((model) => card(model, workers.filter((worker) => worker.model === model.name)));
  const folder = cards.length ? "" : (await get("admin/folder")).models_path;
  const advice = "Install one from the Gallery page, or restart the server with another MODELS_PATH.";
  show("models", cards, `No models yet in ${folder}. ${advice}`);
}
