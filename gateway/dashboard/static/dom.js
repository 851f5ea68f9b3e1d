// Elements are built from nodes and text only, so no string is ever read as markup.

export const byId = (id) => document.getElementById(id);

// `key` identifies an element for `patch`, which leaves the children of an `opaque` one alone.
// `width` is a fraction, and `on…` are handlers.
// A child that is false, null, 0 or "" is left out.
function fill(element, { key, opaque, width, ...attributes }, children) {
  Object.assign(element, { key, opaque, handlers: {} });
  // The content security policy forbids style attributes, but not the style object.
  if (width !== undefined) element.style.width = `${(width * 100).toFixed(2)}%`;
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = element.handlers[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Changes `parent` in place to hold `wanted`, so that a refresh keeps focus, selection, open sections and failures.
export function patch(parent, wanted) {
  const nodes = wanted.flat(Infinity).filter(Boolean);
  const keys = new Set(nodes.map((node) => node.key));
  for (const old of [...parent.children]) if (old.key !== undefined && !keys.has(old.key)) old.remove();
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (old === node) return;
    if (old?.nodeName === node.nodeName && old.key === node.key && old !== parent.failure) update(old, node);
    else parent.insertBefore(node, old ?? null);
  });
  for (const old of [...parent.childNodes].slice(nodes.length)) if (old !== parent.failure) old.remove();
}

function update(old, node) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    if (name === "open" || name === "style" || old.getAttribute(name) === node.getAttribute(name)) continue;
    if (node.hasAttribute(name)) old.setAttribute(name, node.getAttribute(name));
    else old.removeAttribute(name);
  }
  if (old.style.width !== node.style.width) old.style.width = node.style.width;
  for (const name of Object.keys({ ...old.handlers, ...node.handlers })) old[name] = node.handlers[name] ?? null;
  old.handlers = node.handlers;
  if (!node.opaque) patch(old, [...node.childNodes]);
}

export function show(id, cards, whenEmpty) {
  patch(byId(id), cards.length ? cards : [h("p", { class: "empty" }, whenEmpty)]);
}

export function announce(id, text) {
  const element = byId(id);
  element.hidden = !text;
  if (element.textContent !== text) element.textContent = text;
}

const placeOf = (element) => element.closest("td, article, form, section");

// Shows a failure at the end of the cell, card, form or section that holds `element`. With no message, clears it.
export function fail(element, message) {
  const place = placeOf(element);
  if (!place) return;
  place.failure?.remove();
  if (!message) return;
  const dismiss = h("button", { type: "button", class: "plain", "aria-label": "Dismiss", onclick: () => fail(place) }, "×");
  place.failure = h("div", { class: "notice bad failure" }, h("span", { role: "alert" }, message), dismiss);
  place.append(place.failure);
  place.failure.scrollIntoView({ block: "nearest" });
}

// Runs what the user asked for at `element`, and shows a failure there.
export async function attempt(element, run) {
  const [place, view] = [placeOf(element), element.closest("main > section")];
  fail(place);
  try {
    await run();
  } catch (error) {
    fail(place.isConnected ? place : view, error.message);
  }
}

const running = new Set();

// A button that runs once at a time. Its name for a screen reader is its label and its subject.
export function action(label, subject, run, attributes = {}) {
  const name = `${label} ${subject}`.trim();
  const onclick = async ({ currentTarget, detail }) => {
    // The second click of a double click may land on the button that has replaced the first one's.
    if (running.has(name) || detail > 1) return;
    running.add(name);
    await attempt(currentTarget, run);
    running.delete(name);
  };
  return h("button", { type: "button", onclick, "aria-label": name, ...attributes }, label);
}

export const badge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);
export const notice = (text, tone = "") => h("p", { class: `notice ${tone}` }, text);
export const title = (name, ...rest) => h("div", { class: "title" }, h("h3", {}, name), ...rest);
export const facts = (...parts) => h("p", { class: "muted" }, parts.filter(Boolean).join(" · "));
export const folded = (label, text) => text && h("details", {}, h("summary", {}, label), h("pre", { tabindex: 0 }, text));

// A column is a heading, or {label, number: true} to align right. A row is {key, cells}.
// On a phone each row becomes a card, with its headings beside its cells.
export function table(label, columns, rows) {
  const heads = columns.map((column) => (typeof column === "string" ? { label: column } : column));
  const align = (head) => head.number && "number";
  const cell = (content, index) =>
    h("td", { class: align(heads[index]), "data-label": heads[index].label }, h("div", {}, content === 0 ? "0" : content));
  return h(
    "table",
    { class: "data", "aria-label": label },
    h("thead", {}, h("tr", {}, heads.map((head) => h("th", { scope: "col", class: align(head) }, head.label)))),
    h("tbody", {}, rows.map(({ key, cells }) => h("tr", { key }, cells.map(cell)))),
  );
}
