// Installs and imports. The server keeps the jobs, so a reload or a lost connection loses none.
import { call, get } from "./api.js";
import { action, facts, h, notice } from "./dom.js";

// Oldest first.
export let jobs = [];
let asked = 0;

export async function refreshJobs() {
  const mine = ++asked;
  const found = Object.values(await get("models/jobs"));
  // An answer from before a job began must not hide it.
  if (mine === asked) jobs = found.filter((job) => !job.deletion);
}

export const jobFor = (source) => jobs.findLast((job) => job.source === source);

export const nameOf = (job) => job.gallery_element_name.replace(/^[\w.-]+@/, "");

// It stays in place while the job runs, and Cancel is elsewhere, so that a second press cancels nothing.
export function startButton(verb, name, source, path, redraw) {
  const isRunning = () => jobFor(source)?.processed === false;
  const start = async () => {
    if (isRunning()) return;
    await call("POST", path, { id: source });
    await refreshJobs();
    redraw();
  };
  return action(isRunning() ? `${verb}ing` : verb, name, start, { "aria-disabled": isRunning() && "true" });
}

export function jobStatus(job, isInstalled, redraw) {
  if (!job) return null;
  if (job.error) return !isInstalled && (job.cancelled ? facts("It was cancelled. Start it again to resume.") : notice(job.error, "bad"));
  if (job.processed) return isInstalled && job.warnings.map((warning) => notice(warning, "warn"));
  const sizes = job.file_size && `${job.downloaded_size} of ${job.file_size}`;
  const label = [job.phase, job.file_name, sizes].filter(Boolean).join(" · ");
  const cancel = () => call("DELETE", `models/jobs/${job.uuid}`).then(refreshJobs).then(redraw);
  return h(
    "div",
    { class: "job" },
    h("label", { class: "muted" }, label, h("progress", { max: 100, value: job.progress })),
    action("Cancel", nameOf(job), cancel),
  );
}
