// Shows the page that the address names, and keeps it fresh while it is visible.
import { setUpKey } from "./api.js";
import * as chat from "./chat.js";
import * as crashes from "./crashes.js";
import { announce, byId } from "./dom.js";
import * as gallery from "./gallery.js";
import * as models from "./models.js";
import * as requests from "./requests.js";

const PAGES = new Map(Object.entries({ models, requests, crashes, gallery, chat }));
const REFRESH_MS = 1000;
let timer;

const current = () => (PAGES.has(location.hash.slice(1)) ? location.hash.slice(1) : "models");

async function refresh() {
  try {
    if (!document.hidden && !byId("key-dialog").open) {
      await PAGES.get(current()).refresh();
      announce("connection", "");
    }
  } catch (error) {
    announce("connection", error.message);
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, REFRESH_MS);
}

function navigate() {
  for (const name of PAGES.keys()) {
    byId(`page-${name}`).hidden = name !== current();
    document.querySelector(`nav [href="#${name}"]`).ariaCurrent = name === current() ? "page" : null;
  }
  announce("notice", "");
  refresh();
}

setUpKey(refresh);
addEventListener("hashchange", navigate);
navigate();
