// Calls to the server, with the API key. Paths are relative, so the page works behind a path prefix.
import { byId } from "./dom.js";

const KEY = "llamayard-key";
let dismissed = false;

function askForKey(reason) {
  byId("change-key").hidden = false;
  byId("key-reason").textContent = reason;
  if (!byId("key-dialog").open) byId("key-dialog").showModal();
}

export function setUpKey(onChange) {
  byId("change-key").hidden = !sessionStorage.getItem(KEY);
  byId("change-key").onclick = () => askForKey("Enter an API key or the admin key.");
  // Someone with no admin key can still chat, so the key dialog can be dismissed.
  byId("key-dialog").oncancel = () => (dismissed = true);
  byId("key-form").onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(KEY, byId("key").value.trim());
    byId("key").value = "";
    byId("key-dialog").close();
    onChange();
  };
}

async function send(method, path, body, signal) {
  const key = sessionStorage.getItem(KEY);
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer. Check that it is running.");
  });
  if (response.ok) return response;
  // A reply to a request made with an earlier key says nothing about the present one.
  if (response.status === 401 && !dismissed && key === sessionStorage.getItem(KEY)) {
    askForKey(key ? "That key was refused." : "This server needs a key.");
  }
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered ${response.status}.`);
}

export const get = async (path) => (await send("GET", path, undefined, AbortSignal.timeout(60_000))).json();
export const call = async (method, path, body) => (await send(method, path, body)).json();

export async function* events(path, body, signal) {
  const reader = (await send("POST", path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (pending + part.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
