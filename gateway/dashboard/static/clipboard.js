import { attempt, h } from "./dom.js";
import { icon } from "./icons.js";

const CONFIRM_MS = 1500;

export async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Plain HTTP to another machine has no clipboard object.
  const focused = document.activeElement;
  const field = document.body.appendChild(h("textarea", { class: "unseen" }, text));
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused?.focus();
  if (!copied) throw new Error("The browser refused to copy. Select the text, and copy it yourself.");
}

export function copyButton(subject, text) {
  const onclick = ({ currentTarget: button }) =>
    attempt(button, async () => {
      await copy(text);
      // An animation outlasts a redraw, which a change of the button's content would not.
      button.firstChild.animate({ opacity: [0, 0] }, CONFIRM_MS);
      button.lastChild.animate({ opacity: [1, 1] }, CONFIRM_MS);
    });
  const label = `Copy ${subject}`;
  const attributes = { type: "button", class: "plain copy", "aria-label": label, title: label, onclick };
  return h("button", attributes, icon("copy"), icon("check"));
}

export const codeBlock = (caption, text) =>
  h(
    "figure",
    { class: "code" },
    h("figcaption", {}, h("span", {}, caption), copyButton(`${caption} code`.trim(), text)),
    h("pre", { tabindex: 0 }, h("code", {}, text)),
  );
