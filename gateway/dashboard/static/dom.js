// Elements are built from nodes and text only, so no string is ever read as markup.

export const byId = (id) => document.getElementById(id);

export function h(tag, { key, onclick, width, ...attributes } = {}, ...children) {
  const element = Object.assign(document.createElement(tag), { key, onclick: onclick ?? null });
  // The content security policy forbids style attributes, but not the style object.
  if (width !== undefined) element.style.width = `${(width * 100).toFixed(2)}%`;
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

// Changes `parent` in place to hold `wanted`, so that a refresh keeps focus, selection and open sections.
export function patch(parent, wanted) {
  const keys = new Set(wanted.map((node) => node.key));
  for (const old of [...parent.children]) if (old.key !== undefined && !keys.has(old.key)) old.remove();
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (old?.nodeName === node.nodeName && old.key === node.key) update(old, node);
    else parent.insertBefore(node, old ?? null);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function update(old, node) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...node.getAttributeNames()])) {
    if (name === "open" || name === "style") continue;
    if (node.hasAttribute(name)) old.setAttribute(name, node.getAttribute(name));
    else old.removeAttribute(name);
  }
  old.style.width = node.style.width;
  old.onclick = node.onclick;
  patch(old, [...node.childNodes]);
}

export function show(id, cards, whenEmpty) {
  patch(byId(id), cards.length ? cards : [h("p", { class: "muted" }, whenEmpty)]);
}

export function announce(id, text) {
  const element = byId(id);
  element.hidden = !text;
  if (element.textContent !== text) element.textContent = text;
}

// A button whose failure is shown to the user.
export function action(label, subject, run) {
  const onclick = async () => {
    announce("notice", "");
    try {
      await run();
    } catch (error) {
      announce("notice", error.message);
    }
  };
  return h("button", { onclick, "aria-label": `${label} ${subject}` }, label);
}

export const badge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);
export const title = (name, ...rest) => h("div", { class: "title" }, h("h3", {}, name), ...rest);
export const facts = (...parts) => h("p", { class: "muted" }, parts.filter(Boolean).join(" · "));
export const folded = (label, text) => text && h("details", {}, h("summary", {}, label), h("pre", { tabindex: 0 }, text));
