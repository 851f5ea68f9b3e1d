// The list of models at #models, and one model at #models/NAME.
import { call, get } from "./api.js";
import { action, badge, byId, facts, h, notice, patch, show, title } from "./dom.js";
import { bytes } from "./format.js";
import { fetchDetails, sections } from "./model.js";
import { configNotes, modelLink, stateBadges, workerSummary } from "./workers.js";

// The name in the address, or "" for the list.
let opened = "";

function card(model) {
  const { name, workers } = model;
  const verb = workers.some((worker) => ["ready", "loading"].includes(worker.state)) ? "Unload" : "Load";
  const toggle = async () => {
    await call("POST", `admin/models/${encodeURIComponent(name)}/${verb.toLowerCase()}`);
    await refresh();
  };
  const warnings = new Set([...model.warnings, ...workers.flatMap((worker) => worker.warnings)]);
  return h(
    "article",
    { key: name, class: "card", "aria-label": name },
    title(
      opened ? name : modelLink(name),
      workers.length ? stateBadges(workers) : badge(...(model.error ? ["broken", "bad"] : ["not loaded"])),
      (verb === "Unload" || !(model.error || model.isRemoved)) && action(verb, name, toggle),
    ),
    facts(
      model.served_by && `${model.preset ? "preset" : "alias"} of ${model.served_by}`,
      model.backend,
      model.size_bytes && bytes(model.size_bytes),
      model.abilities.join(", "),
    ),
    workers.map(workerSummary),
    model.error && notice(model.error, "bad"),
    configNotes(workers),
    [...warnings].map((warning) => notice(warning, "warn")),
  );
}

// A worker can outlive its config, and holds memory until it stops.
async function fetchModels() {
  const [listed, workers] = await Promise.all([get("admin/models"), get("admin/workers")]);
  const models = new Map(listed.map((model) => [model.name, model]));
  for (const { model: name, backend } of workers) {
    if (!models.has(name)) models.set(name, { name, backend, abilities: [], warnings: [], isRemoved: true });
  }
  const serves = (model) => (worker) => [model.name, model.served_by].includes(worker.model);
  const sorted = [...models.values()].sort((a, b) => a.name.localeCompare(b.name));
  return sorted.map((model) => ({ ...model, workers: workers.filter(serves(model)) }));
}

async function drawList(models) {
  const folder = models.length ? "" : (await get("admin/folder")).models_path;
  const advice = ["Install one from the ", h("a", { href: "#gallery" }, "Gallery"), ", or restart the server with another MODELS_PATH."];
  if (!opened) show("model-list", models.map(card), [`No models yet in ${folder}. `, advice]);
}

async function drawOne(name, model) {
  const details = model && !model.error && !model.isRemoved ? await fetchDetails(name) : null;
  const draw = () =>
    patch(byId("model-list"), [
      h("p", { key: 0 }, h("a", { href: "#models" }, "All models")),
      model ? [card(model), sections(model.workers, details, draw)] : h("p", { class: "empty" }, `There is no model named ${name}.`),
    ]);
  if (name === opened) draw();
}

export const mount = (root) => root.append(h("div", { id: "model-list", class: "cards", tabindex: -1 }));

export function enter(name) {
  opened = name;
  // The link that was followed is about to go, and would take the keyboard's place with it.
  if (byId("model-list").contains(document.activeElement)) byId("model-list").focus({ preventScroll: true });
  byId("model-list").replaceChildren();
}

export async function refresh() {
  const models = await fetchModels();
  await (opened ? drawOne(opened, models.find((model) => model.name === opened)) : drawList(models));
}
