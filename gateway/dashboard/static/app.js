// The shell: it shows the view that the address names, such as #models or #models/DETAIL, and keeps it fresh.
//
// A view is a row in views.js and a module, which touches the page only from these functions:
//   mount(root)      once, before it is first shown, to build what is fixed inside `root`
//   enter(detail)    optional; whenever the address changes to it
//   refresh(detail)  at once, and then every REFRESH_MS (1 s, unless it exports its own) while it is in sight.
//                    What it throws is shown in the banner, and the view is dimmed as out of date.
// `caller` in caller.js says whose key is in use. When the key or its rights change, the page is loaded again, so
// no view has anything to clear. dom.js has the parts: `action` and `attempt` show a failure where it happened, and
// `table` fits a phone. style.css has the design tokens and the shared classes; each area has a stylesheet of its own.
import * as account from "./account.js";
import { pause } from "./api.js";
import { caller, watchCaller } from "./caller.js";
import { announce, byId, h } from "./dom.js";
import { icon } from "./icons.js";
import { VIEWS } from "./views.js";

const REFRESH_MS = 1000;
const ACCOUNT = { name: "account", label: "Your key", module: account };
const roots = new Map();
let shown = null;

const mayOpen = (view) => caller.name !== null && (!view.needs || caller[view.needs]);

function decode(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

// A view that the key may not open gives way to the account view, whose detail is then that view's label.
function route() {
  const [name, ...rest] = location.hash.slice(1).split("/");
  if (name === ACCOUNT.name) return { view: ACCOUNT, detail: "" };
  const view = VIEWS.find((view) => view.name === name) ?? VIEWS.find(mayOpen);
  return view && mayOpen(view) ? { view, detail: decode(rest.join("/")) } : { view: ACCOUNT, detail: view?.label ?? "" };
}

async function keepFresh(visit) {
  const { view, detail } = visit;
  while (shown === visit) {
    if (!document.hidden) {
      let problem = "";
      try {
        await view.module.refresh(detail);
      } catch (error) {
        problem = error.message;
      }
      roots.get(view).classList.toggle("stale", Boolean(problem));
      if (shown === visit) announce("connection", problem);
    }
    await pause(document.hidden ? REFRESH_MS : (view.module.REFRESH_MS ?? REFRESH_MS));
  }
}

function navigate() {
  shown = route();
  const { view, detail } = shown;
  if (!roots.has(view)) {
    roots.set(view, byId("views").appendChild(h("section", { id: `page-${view.name}`, "aria-label": view.label })));
    view.module.mount(roots.get(view));
  }
  for (const [each, root] of roots) root.hidden = each !== view;
  for (const link of byId("top").querySelectorAll("a")) link.ariaCurrent = link.hash === `#${view.name}` ? "page" : null;
  document.title = `${view.label} · llamayard`;
  scrollTo(0, 0);
  view.module.enter?.(detail);
  keepFresh(shown);
}

await watchCaller((problem) => announce("connection", problem));
const link = (view) => h("a", { href: `#${view.name}` }, icon(view.icon), view.label);
byId("pages").append(...VIEWS.filter(mayOpen).map(link));
byId("caller").append(icon("key"), h("span", {}, caller.hasKey ? caller.name : "No key"));
addEventListener("hashchange", navigate);
navigate();
