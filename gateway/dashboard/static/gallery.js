// The galleries' entries, and the models that other programs keep on the server's machine.
import { get, pause } from "./api.js";
import { badge, byId, facts, h, notice, patch, title } from "./dom.js";
import { bytes, count } from "./format.js";
import { jobFor, jobs, jobStatus, nameOf, refreshJobs, startButton } from "./installs.js";
import { modelLink } from "./workers.js";

const LIMIT = 50;
const DESCRIPTION_CHARACTERS = 300;
// A search is costly, so it is repeated only this often, unless the models or the jobs have changed.
const SEARCH_AGAIN_MS = 30_000;
// A slow gallery must not hold up the progress bars.
const SEARCH_WAIT_MS = 1000;
const COMPATIBILITY = new Map([
  [true, ["runs here", "good"]],
  [false, ["does not run here", "bad"]],
  [null, ["not known to run here", "warn"]],
]);
const STORES = { ollama: "Ollama", lmstudio: "LM Studio", huggingface: "Hugging Face cache" };

let found = null;
let imports = null;
let fetched = { state: null, at: 0 };
let isFetching = false;
let searches = 0;
// Jobs that were seen running. One that has no card of its own stays in sight if it then fails.
const watched = new Set();

function entryCard(entry) {
  const description = typeof entry.description === "string" ? entry.description : "";
  return h(
    "article",
    { key: entry.id, "aria-label": entry.name },
    title(
      entry.name,
      entry.installed ? badge("installed", "good") : badge(...COMPATIBILITY.get(entry.runs_here)),
      entry.runs_here !== false && !entry.installed && startButton("Install", entry.name, entry.id, "models/apply", draw),
    ),
    description && h("p", {}, description.slice(0, DESCRIPTION_CHARACTERS), description.length > DESCRIPTION_CHARACTERS && "…"),
    facts(entry.gallery.name, entry.license, entry.size_bytes && bytes(entry.size_bytes), entry.reason),
    jobStatus(jobFor(entry.id), entry.installed, draw),
  );
}

function importCard(model) {
  return h(
    "article",
    { key: model.id, "aria-label": model.name },
    title(
      model.name,
      model.imported && badge("imported", "good"),
      !model.imported && !model.problem && startButton("Import", model.name, model.id, "admin/imports", draw),
    ),
    facts(STORES[model.store] ?? model.store, model.size_bytes && bytes(model.size_bytes), model.needs_conversion && "needs converting to GGUF"),
    model.imported && h("p", {}, "It is served as ", modelLink(model.model), "."),
    model.problem && notice(model.problem, "warn"),
    jobStatus(jobFor(model.id), model.imported, draw),
  );
}

const jobCard = (job) => h("article", { key: job.uuid, "aria-label": nameOf(job) }, title(nameOf(job)), jobStatus(job, false, draw));

function entryList() {
  if (!found) return [h("p", { class: "empty" }, "Reading the galleries…")];
  const { entries, total, failures } = found;
  return [
    failures.map((failure) => h("p", { key: failure, class: "notice bad", role: "alert" }, failure)),
    entries.map(entryCard),
    total > entries.length && facts(`These are the first ${entries.length} of ${count(total)}. Search to narrow them down.`),
    !entries.length && !failures.length && h("p", { class: "empty" }, "Nothing matches."),
  ];
}

function draw() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const importable = (imports?.models ?? []).filter((model) => words.every((word) => model.id.toLowerCase().includes(word)));
  const listed = new Set([...importable, ...(found?.entries ?? [])].map((each) => each.id));
  for (const job of jobs) if (!job.processed) watched.add(job.uuid);
  const others = jobs.filter((job) => !listed.has(job.source) && watched.has(job.uuid) && (!job.processed || (job.error && !job.cancelled)));
  const part = (name, cards) => cards.length && h("div", { key: name, class: "part" }, h("h2", {}, name), h("div", { class: "cards" }, cards));
  patch(byId("entries"), [
    part("Installs", others.map(jobCard)),
    part("Already on this machine", [...importable.map(importCard), ...(imports?.warnings ?? []).map((warning) => notice(warning, "warn"))]),
    part("Galleries", entryList()),
  ]);
}

// The next refresh tries again.
function failed(error) {
  fetched.state = null;
  return error.message;
}

async function search() {
  const mine = ++searches;
  const query = new URLSearchParams({ search: byId("search").value, limit: LIMIT });
  const result = await get(`admin/gallery?${query}`).catch((error) => ({ entries: [], failures: [failed(error)] }));
  // A slow answer must not replace that of a later search.
  if (mine === searches) found = result;
}

async function findImports() {
  imports = await get("admin/imports").catch((error) => ({ models: [], warnings: [failed(error)] }));
}

export function mount(root) {
  const onsubmit = (event) => {
    event.preventDefault();
    search().then(draw);
  };
  const label = "Search the galleries";
  const field = h("input", { id: "search", type: "search", "aria-label": label, placeholder: label });
  root.append(
    h("form", { role: "search", onsubmit, oninput: onsubmit }, h("div", { class: "row" }, field, h("button", {}, "Search"))),
    h("div", { id: "entries" }),
  );
}

export function enter() {
  fetched.state = null;
}

export async function refresh() {
  const [models] = await Promise.all([get("admin/models"), refreshJobs()]);
  const state = JSON.stringify([models.map((model) => model.name), jobs.filter((job) => job.processed).map((job) => job.uuid)]);
  if (!isFetching && (state !== fetched.state || Date.now() - fetched.at > SEARCH_AGAIN_MS)) {
    [fetched, isFetching] = [{ state, at: Date.now() }, true];
    const fetching = Promise.all([search(), findImports()]).finally(() => (isFetching = false));
    // Drawing at once would offer Install again for a job that has just ended.
    await Promise.race([fetching, pause(SEARCH_WAIT_MS)]);
  }
  draw();
}
