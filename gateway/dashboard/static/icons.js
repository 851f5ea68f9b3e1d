// Line icons on a grid of 24 by 24.
import { h, svg } from "./dom.js";

const PATHS = {
  box: "M12 3l8 4.5v9L12 21l-8-4.5v-9zM4 7.5l8 4.5 8-4.5M12 12v9",
  bulb: "M9 17v-2a6 6 0 1 1 6 0v2zM10 21h4",
  chart: "M4 4v16h16M8 15l4-5 3 3 5-6",
  chat: "M6 4h12a2 2 0 0 1 2 2v9a2 2 0 0 1-2 2h-8l-4 4v-4a2 2 0 0 1-2-2V6a2 2 0 0 1 2-2z",
  check: "M5 13l4 4L19 7",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  edit: "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3",
  image: "M4 5h16v14H4zM4 16l5-5 4 4 2-2 5 5M15.5 9h.01",
  key: "M4 16a4 4 0 1 0 8 0 4 4 0 0 0-8 0M11 13l9-9M16 8l3 3",
  list: "M9 6h11M9 12h11M9 18h11M4 6h1M4 12h1M4 18h1",
  plus: "M12 5v14M5 12h14",
  retry: "M19.5 14A8 8 0 1 1 18 7l2 2M20 4v5h-5",
  send: "M12 19V5M6 11l6-6 6 6",
  sidebar: "M4 5h16v14H4zM10 5v14",
  sliders: "M4 7h8M16 7h4M4 17h4M12 17h8M12 7a2 2 0 1 0 4 0 2 2 0 0 0-4 0M8 17a2 2 0 1 0 4 0 2 2 0 0 0-4 0",
  stop: "M7 7h10v10H7z",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  users: "M5.5 8a3.5 3.5 0 1 0 7 0 3.5 3.5 0 0 0-7 0M3 20a6 5 0 0 1 12 0M16 5a3 3 0 0 1 0 6M18 15a5 5 0 0 1 3 5",
  warning: "M12 4l9 16H3zM12 10v4M12 17h.01",
};

export const icon = (name) =>
  svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: PATHS[name] }));

export const iconButton = (name, label, attributes = {}) =>
  h("button", { type: "button", class: "plain", "aria-label": label, title: label, ...attributes }, icon(name));
