// The controls for a chat's settings: its model, and a panel with the rest.
import { h, patch } from "./dom.js";
import { iconButton } from "./icons.js";

// An empty or null value leaves the choice to the model's config.
export const DEFAULT_SETTINGS = { model: "", system: "", temperature: null, thinking: "" };
const UNSET = "The model's default";
const THINKING = { "": UNSET, none: "Off", on: "On", low: "Low effort", medium: "Medium effort", high: "High effort" };
const MAX_SYSTEM_CHARS = 100_000;

const option = (value, label) => h("option", { key: value, value }, label);
const field = (label, control) => h("div", {}, h("label", { for: control.id }, label), control);

export class SettingsControls {
  #model = h("select", { "aria-label": "Model" });
  #system = h("textarea", { id: "chat-system", rows: 5, maxlength: MAX_SYSTEM_CHARS, placeholder: UNSET });
  #temperature = h("input", { id: "chat-temperature", type: "number", min: 0, max: 2, step: 0.05, placeholder: UNSET });
  #thinking = h("select", { id: "chat-thinking" }, Object.entries(THINKING).map((entry) => option(...entry)));
  #opener = iconButton("sliders", "Settings", { popovertarget: "chat-settings" });

  // `onChange` gets the settings that have changed.
  constructor(onChange) {
    this.#model.onchange = () => onChange({ model: this.#model.value });
    this.#system.oninput = () => onChange({ system: this.#system.value });
    this.#thinking.onchange = () => onChange({ thinking: this.#thinking.value });
    this.#temperature.oninput = ({ target }) => onChange({ temperature: target.value ? target.valueAsNumber : null });
    const panel = h(
      "div",
      { id: "chat-settings", class: "card", popover: true, role: "dialog", "aria-label": "Settings of this chat" },
      field("System prompt", this.#system),
      field("Temperature", this.#temperature),
      field("Thinking", this.#thinking),
    );
    this.elements = [this.#model, this.#opener, panel];
  }

  fill({ system, temperature, thinking }) {
    this.#system.value = system;
    this.#temperature.value = temperature ?? "";
    this.#thinking.value = thinking;
  }

  show({ model, system, temperature, thinking }, models, canThink) {
    const names = models.map((each) => each.name);
    // A saved chat keeps its model, so that no other answers in its place unasked.
    const missing = !names.includes(model) && option(model, model ? `${model} (not available)` : "No model");
    patch(this.#model, [missing, names.map((name) => option(name, name))]);
    if (this.#model.value !== model) this.#model.value = model;
    this.#thinking.parentNode.hidden = !canThink;
    this.#opener.classList.toggle("changed", Boolean(system || temperature !== null || (canThink && thinking)));
  }
}
