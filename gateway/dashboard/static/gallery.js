import { call, get } from "./api.js";
import { action, attempt, badge, byId, facts, h, show, title } from "./dom.js";
import { bytes } from "./format.js";

const LIMIT = 50;
const DESCRIPTION_CHARACTERS = 300;
const COMPATIBILITY = new Map([
  [true, ["runs here", "good"]],
  [false, ["does not run here", "bad"]],
  [null, ["not known to run here", "warn"]],
]);
// Entry id to its install job.
const jobs = new Map();
let entries = null;

const idOf = (entry) => `${entry.gallery.name}@${entry.name}`;

function jobDetails(job) {
  if (job.error) return h("p", { class: "notice bad" }, job.error);
  if (job.processed) return (job.warnings ?? []).map((warning) => h("p", { class: "notice warn" }, warning));
  const sizes = job.file_size ? `${job.downloaded_size} of ${job.file_size}` : "";
  const label = [job.phase ?? "starting", job.file_name, sizes].filter(Boolean).join(" · ");
  return h("label", {}, label, h("progress", { max: 100, value: job.progress ?? 0 }));
}

function card(entry) {
  const job = jobs.get(idOf(entry));
  const install = async () => {
    jobs.set(idOf(entry), await call("POST", "models/apply", { id: idOf(entry) }));
    draw();
  };
  const isRunning = job && !job.processed;
  const description = String(entry.description ?? "");
  return h(
    "article",
    { key: idOf(entry) },
    title(
      entry.name,
      badge(...COMPATIBILITY.get(entry.runs_here)),
      entry.installed && badge("installed"),
      isRunning && action("Cancel", entry.name, () => call("DELETE", `models/jobs/${job.uuid}`)),
      !isRunning && entry.runs_here !== false && !entry.installed && action("Install", entry.name, install),
    ),
    h("p", {}, description.slice(0, DESCRIPTION_CHARACTERS), description.length > DESCRIPTION_CHARACTERS && "…"),
    facts(entry.gallery.name, entry.license, entry.size_bytes && bytes(entry.size_bytes), entry.reason),
    job && jobDetails(job),
  );
}

function draw() {
  const more = entries.length >= LIMIT ? [facts(`These are the first ${LIMIT}. Search to narrow them down.`)] : [];
  show("entries", [...entries.map(card), ...more], "Nothing matches.");
}

async function search() {
  const query = byId("search").value;
  const found = await get(`models/available?${new URLSearchParams({ search: query, limit: LIMIT })}`);
  // A slow response must not replace the results of a later search.
  if (entries === null || query === byId("search").value) entries = found;
  draw();
}

export async function refresh() {
  let stale = entries === null;
  for (const [id, { uuid, processed }] of jobs) {
    if (processed) continue;
    const job = await get(`models/jobs/${uuid}`).catch((error) => ({ processed: true, error: error.message }));
    jobs.set(id, { ...job, uuid });
    stale ||= job.processed;
  }
  if (stale) await search();
  else draw();
}

export function mount(root) {
  const onsubmit = (event) => {
    event.preventDefault();
    attempt(event.target, search);
  };
  const label = "Search the galleries";
  const field = h("input", { id: "search", type: "search", "aria-label": label, placeholder: label });
  root.append(
    h("form", { role: "search", onsubmit, oninput: onsubmit }, h("div", { class: "row" }, field, h("button", {}, "Search"))),
    h("div", { id: "entries", class: "cards" }),
  );
}
