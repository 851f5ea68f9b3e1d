// What the page of one model has below its card: the fit, how to connect, and the settings.
import { get } from "./api.js";
import { choice } from "./choice.js";
import { codeBlock } from "./clipboard.js";
import { facts, folded, h, notice, table } from "./dom.js";
import { workerFit } from "./workers.js";

const LONG_VALUE_CHARACTERS = 120;
let client = "curl";

export async function fetchDetails(name) {
  const url = new URL(".", location).href;
  const path = encodeURIComponent(name);
  const [settings, connect] = await Promise.all([get(`admin/models/${path}`), get(`me/connect/${path}?${new URLSearchParams({ url })}`)]);
  return { ...settings, ...connect };
}

// A key may hold dots of its own, so each split of the dotted key is tried.
function valueAt(config, key) {
  if (Object.hasOwn(config, key)) return config[key];
  const section = Object.keys(config).find((name) => key.startsWith(`${name}.`));
  return section && valueAt(config[section], key.slice(section.length + 1));
}

function settingsTable({ config, sources }) {
  const row = ([key, source]) => {
    const value = valueAt(config, key);
    const text = typeof value === "string" && value ? value : JSON.stringify(value);
    const shown = text.length > LONG_VALUE_CHARACTERS ? folded(`${text.length} characters`, text) : h("code", {}, text);
    return { key, cells: [h("code", {}, key), shown, h("span", { class: "muted" }, source)] };
  };
  return table("Settings", ["Key", "Value", "Source"], Object.entries(sources).sort().map(row));
}

function connection({ snippets, needs_key }, redraw) {
  const snippet = snippets.find((each) => each.title === client) ?? snippets[0];
  const onChoose = (title) => {
    client = title;
    redraw();
  };
  return h(
    "article",
    { class: "card", "aria-label": "Connect" },
    choice("Client", Object.fromEntries(snippets.map(({ title }) => [title, title])), snippet.title, onChoose),
    snippet.problem && notice(snippet.problem, "warn"),
    snippet.launch && codeBlock("With the llamayard command", snippet.launch),
    snippet.text && codeBlock(snippet.launch ? "Or in any shell" : snippet.title, snippet.text),
    snippet.text && needs_key && facts("Set API_KEY to your key first."),
  );
}

// `details` is null for a model whose config is broken or gone.
export function sections(workers, details, redraw) {
  const loaded = workers.filter((worker) => worker.state !== "loading");
  const section = (name, ...content) => h("div", { key: name, class: "part" }, h("h2", {}, name), content);
  const isStale = loaded.some((worker) => worker.config_state === "changed");
  return [
    section("Fit", loaded.length ? loaded.map(workerFit) : h("p", { class: "empty" }, "The fit is measured when the model loads.")),
    details?.snippets.length && section("Connect", connection(details, redraw)),
    details && section("Settings", isStale && facts("These take effect with the next request."), settingsTable(details)),
  ];
}
