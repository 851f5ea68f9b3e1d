// The key in use: what it may do, and the form that changes it.
import { get } from "./api.js";
import { caller, forgetKey, hasStoredKey, useKey } from "./caller.js";
import { action, attempt, badge, byId, h, notice, patch, table, title } from "./dom.js";
import { count } from "./format.js";

export const REFRESH_MS = 3000;

const forgetButton = () => h("div", { class: "actions" }, action("Forget key", "", forgetKey));

export function mount(root) {
  const onsubmit = (event) => {
    event.preventDefault();
    attempt(event.target, () => useKey(byId("key").value.trim()));
  };
  const field = { id: "key", type: "password", autocomplete: "off", pattern: "[ -~]+", required: true };
  root.append(
    h("h2", {}, "Your key"),
    h("div", { id: "key-reason" }),
    h(
      "form",
      { class: "card", onsubmit },
      h("label", { for: "key" }, "API key"),
      h("div", { class: "row" }, h("input", field), h("button", { class: "primary" }, "Use key")),
      h("p", { class: "muted" }, "The browser keeps it until you forget it or close this tab."),
    ),
    h("div", { id: "key-rights", class: "cards" }),
  );
}

function reason(wanted) {
  if (hasStoredKey() && !caller.hasKey) return "The server no longer accepts your key.";
  if (caller.name === null) return "This server needs a key. Its admin makes one with the command llamayard keys add.";
  return wanted && `The ${wanted} page needs an admin key.`;
}

export function enter(wanted) {
  const text = reason(wanted);
  patch(byId("key-reason"), [text && notice(text, "warn")]);
  if (text) byId("key").focus();
}

function rights(models) {
  const { admin, manages, tokens_today, tokens_per_day, max_parallel } = caller;
  const used = `Used today: ${count(tokens_today)}${tokens_per_day ? ` of ${count(tokens_per_day)}` : ""} tokens`;
  const names = (some) => new Intl.ListFormat("en-GB").format(some.map((model) => model.name));
  const chatting = names(models.filter((model) => model.abilities.includes("chat")));
  const item = (...parts) => h("li", {}, parts);
  return h(
    "article",
    {},
    title(
      caller.hasKey ? caller.name : "No key",
      admin && badge("admin", "good"),
      hasStoredKey() && forgetButton(),
    ),
    h(
      "ul",
      {},
      chatting && item("You can ", h("a", { href: "#chat" }, "chat"), ` with ${chatting}.`),
      item(models.length ? `You can call ${names(models)} through the API.` : "There is no model for you to use yet."),
      manages && item("You can load and install models, and see every request and crash."),
      !manages && item("Loading and installing models, and seeing requests and crashes, need an admin key."),
      admin && item("You can make and remove keys."),
      max_parallel && item(`Up to ${max_parallel} of your requests run at once, and further ones wait.`),
    ),
    tokens_per_day
      ? h("label", {}, `${used}, since 00:00 UTC`, h("progress", { max: tokens_per_day, value: tokens_today }))
      : h("p", { class: "muted" }, used),
  );
}

function usage(rows) {
  const columns = { Requests: "requests", Prompt: "prompt_tokens", Cached: "cached_tokens", Reply: "completion_tokens" };
  const counts = (row) => Object.values(columns).map((name) => count(row[name]));
  return table(
    "Your usage",
    ["Model", ...Object.keys(columns).map((label) => ({ label, number: true }))],
    rows.map((row) => ({ key: row.model, cells: [row.model, ...counts(row)] })),
  );
}

export async function refresh() {
  if (caller.name === null) return patch(byId("key-rights"), [hasStoredKey() && forgetButton()]);
  const [models, rows] = await Promise.all([get("me/models"), get("me/usage?since=30d")]);
  patch(byId("key-rights"), [rights(models), rows.length && [h("h2", {}, "Tokens in the last 30 days"), usage(rows)]]);
}
