import { get } from "./api.js";
import { copy } from "./clipboard.js";
import { action, badge, facts, folded, h, show, title } from "./dom.js";

let copiedId = null;

const ending = (report) => report.signal || `exit code ${report.exit_code}`;

// A crash report holds the sizes of requests, never their text.
function bugReport(report, version) {
  const { log_tail, stack, native_stack, cause, remedy, ...rest } = report;
  const blocks = { Details: JSON.stringify(rest, null, 2), Log: log_tail, Stack: stack, "Native stack": native_stack };
  return [
    `## llamayard ${version}: ${ending(report)} in phase ${report.phase}`,
    `Cause: ${cause}\nRemedy: ${remedy}`,
    ...Object.entries(blocks).flatMap(([name, text]) => (text ? [`### ${name}\n\`\`\`\n${text}\n\`\`\``] : [])),
  ].join("\n\n");
}

function card(report, version) {
  const copyReport = async () => {
    await copy(bugReport(report, version));
    copiedId = report.id;
    await refresh();
  };
  const label = copiedId === report.id ? "Copied" : "Copy bug report";
  return h(
    "article",
    { key: report.id, "aria-label": report.model },
    title(report.model, badge(ending(report), "bad"), action(label, report.id, copyReport)),
    h("p", {}, h("strong", {}, "Cause "), report.cause),
    h("p", {}, h("strong", {}, "Remedy "), report.remedy),
    facts(report.id, `phase ${report.phase}`, new Date(report.time).toLocaleString()),
    folded("Log", report.log_tail),
    folded("Python stack", report.stack),
    folded("Native stack", report.native_stack),
  );
}

export const mount = (root) => root.append(h("div", { id: "crash-list", class: "cards" }));

export async function refresh() {
  const [reports, { version }] = await Promise.all([get("admin/crashes"), get("version")]);
  show("crash-list", reports.map((report) => card(report, version)), "No worker has crashed.");
}
