// The named keys, and who used what.
import { call, get } from "./api.js";
import { caller } from "./caller.js";
import { choice } from "./choice.js";
import { copyButton } from "./clipboard.js";
import { action, attempt, badge, byId, facts, h, show, table } from "./dom.js";
import { count, sum } from "./format.js";

export const REFRESH_MS = 3000;

const PERIODS = { "24h": "24 hours", "7d": "7 days", "30d": "30 days", "": "All time" };
const FIGURES = { Requests: "requests", "Prompt tokens": "prompt_tokens", "Cached tokens": "cached_tokens", "Reply tokens": "completion_tokens" };
let period = "7d";

function showSecret({ name, key }) {
  const done = () => {
    enter();
    byId("new-key").elements.name.focus();
  };
  const card = h(
    "article",
    { class: "card secret", "aria-label": "New key", tabindex: -1 },
    h("p", {}, `This is the key of ${name}. Copy it now, since it is never shown again.`),
    h("div", { class: "actions" }, h("code", {}, key), copyButton("key", key), action("Done", "", done)),
  );
  byId("secret").replaceChildren(card);
  card.focus();
}

async function makeKey(form) {
  const { name, models, tokens_per_day, max_parallel, admin } = Object.fromEntries(new FormData(form));
  const patterns = models.split(",").map((pattern) => pattern.trim()).filter(Boolean);
  const made = await call("POST", "admin/keys", {
    name: name.trim(),
    admin: Boolean(admin),
    models: patterns.length ? patterns : null,
    tokens_per_day: tokens_per_day ? Number(tokens_per_day) : null,
    max_parallel: max_parallel ? Number(max_parallel) : null,
  });
  form.reset();
  showSecret(made);
  await refresh();
}

function keyForm() {
  let isSending = false;
  const onsubmit = async (event) => {
    event.preventDefault();
    if (isSending) return;
    isSending = true;
    await attempt(event.target, () => makeKey(event.target));
    isSending = false;
  };
  const field = (label, attributes) => h("label", {}, label, h("input", { autocomplete: "off", ...attributes }));
  const limit = { type: "number", min: 1, placeholder: "no limit" };
  return h(
    "form",
    { id: "new-key", class: "card", "aria-label": "Make a key", onsubmit },
    field("Name", { name: "name", required: true, maxlength: 64 }),
    field("Models", { name: "models", placeholder: "no limit, or: qwen*, smollm2" }),
    field("Tokens a day", { name: "tokens_per_day", ...limit }),
    field("Requests at once", { name: "max_parallel", ...limit }),
    h("div", { class: "actions" }, h("button", { class: "primary" }, "Make key"), h("label", {}, h("input", { type: "checkbox", name: "admin" }), " Admin")),
    facts("After the first key is made, every client needs a key, even if all keys are removed."),
  );
}

function keyRow(key) {
  const remove = async () => {
    const whose = key.name === caller.name ? " It is the key that you are using." : "";
    if (!confirm(`Remove the key ${key.name}, and end its requests?${whose}`)) return;
    await call("DELETE", `admin/keys/${encodeURIComponent(key.name)}`);
    await refresh();
  };
  const quota = key.tokens_per_day;
  const used = count(key.tokens_today);
  return {
    key: key.name,
    cells: [
      [key.name, " ", key.admin && badge("admin", "good")],
      key.models.join(", ") || "no limit",
      quota ? h("label", {}, `${used} of ${count(quota)}`, h("progress", { max: quota, value: key.tokens_today })) : used,
      key.max_parallel ?? "no limit",
      new Date(key.created_at * 1000).toLocaleDateString([], { dateStyle: "medium" }),
      caller.admin && action("Remove", key.name, remove, { class: "danger" }),
    ],
  };
}

function usageTable(rows) {
  const figures = (some) => Object.values(FIGURES).map((name) => count(sum(some.map((row) => row[name]))));
  const listed = rows.map((row) => ({ key: `${row.key} ${row.model}`, cells: [row.key, row.model, ...figures([row])] }));
  const total = { key: "", cells: ["Total", "", ...figures(rows)].map((text) => text && h("strong", {}, text)) };
  return table("Usage", ["Key", "Model", ...Object.keys(FIGURES).map((label) => ({ label, number: true }))], [...listed, total]);
}

export function mount(root) {
  const onChoose = (value) => {
    period = value;
    attempt(byId("usage"), refresh);
  };
  const command = h("code", {}, "llamayard keys add NAME --admin");
  const elsewhere = h("p", { class: "muted" }, "Making and removing keys needs an admin key. On the server, ", command, " makes one.");
  root.append(
    h("h2", {}, "Keys"),
    h("div", { class: "cards" }, h("div", { id: "key-list" }), caller.admin ? keyForm() : elsewhere, h("div", { id: "secret" })),
    h("div", { class: "heading" }, h("h2", {}, "Usage"), choice("Usage period", PERIODS, period, onChoose)),
    h("div", { id: "usage" }),
  );
}

export const enter = () => byId("secret").replaceChildren();

export async function refresh() {
  const since = period;
  const [keys, rows] = await Promise.all([get("admin/keys"), get(`admin/usage?since=${since}`)]);
  if (since !== period) return;
  const columns = ["Name", "Models", "Tokens today", "At once", "Made", caller.admin ? "Action" : ""];
  show("key-list", keys.length ? [table("Keys", columns, keys.map(keyRow))] : [], "There are no named keys.");
  show("usage", rows.length ? [usageTable(rows)] : [], "Nothing was used in this time.");
}
