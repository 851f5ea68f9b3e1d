import { h } from "./dom.js";

// Radio buttons drawn as one row, so that the arrow keys move among them. `options` maps values to labels.
export function choice(label, options, chosen, onChoose) {
  const radio = ([value, text]) =>
    h("label", {}, h("input", { type: "radio", name: label, checked: value === chosen, onchange: () => onChoose(value) }), text);
  return h("div", { class: "choice", role: "radiogroup", "aria-label": label }, Object.entries(options).map(radio));
}
