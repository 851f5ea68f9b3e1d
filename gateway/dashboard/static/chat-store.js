// Saved chats, in the browser's IndexedDB. tests/compatibility/chats-v1.json is a sample of the format.
// `chats` has {version, id, owner, title, updated, settings} and `turns` has a chat's turns under its id, so that
// listing reads no pictures. `owner` is the id of a key, and a chat is only ever listed for that key.
import { caller } from "./caller.js";

const VERSION = 1;
export const MAX_CHATS = 100;
const MAX_CHAT_MB = 20;

let database = null;
const tabs = new BroadcastChannel("llamayard-chats");

// `listener` is called when another tab has saved or deleted chats, with the ids of the deleted ones.
export const watchOtherTabs = (listener) => tabs.addEventListener("message", ({ data }) => listener(data));

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

async function open() {
  const request = indexedDB.open("llamayard", VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" }).createIndex("owner", "owner");
    request.result.createObjectStore("turns");
  };
  const opened = await result(request);
  // A tab that stayed open would block a later release's upgrade.
  opened.onversionchange = () => opened.close();
  return opened;
}

// Runs `work` on both stores, and resolves once all of it is written.
async function transact(mode, work) {
  const transaction = (await (database ??= open())).transaction(["chats", "turns"], mode);
  const done = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const [value] = await Promise.all([work(transaction.objectStore("chats"), transaction.objectStore("turns")), done]);
  return value;
}

const isOwn = (head) => head?.owner === caller.id && head.version === VERSION;
const ownHeads = async (chats) =>
  (await result(chats.index("owner").getAll(caller.id))).filter(isOwn).sort((a, b) => b.updated - a.updated);

// Newest first, and without their turns.
export const listChats = () => transact("readonly", ownHeads);

export const loadChat = (id) =>
  transact("readonly", async (chats, turns) => {
    const head = await result(chats.get(id));
    return isOwn(head) ? { ...head, turns: await result(turns.get(id)) } : null;
  });

// A chat with no turns is not kept.
export async function saveChat({ turns: savedTurns, ...head }) {
  if (JSON.stringify(savedTurns).length > MAX_CHAT_MB * 1e6) throw new Error(`It is larger than ${MAX_CHAT_MB} MB.`);
  await transact("readwrite", async (chats, turns) => {
    const drop = ({ id }) => [chats, turns].forEach((store) => store.delete(id));
    if (!savedTurns.length) return drop(head);
    chats.put({ ...head, version: VERSION, owner: caller.id });
    turns.put(savedTurns, head.id);
    (await ownHeads(chats)).slice(MAX_CHATS).forEach(drop);
  });
  tabs.postMessage([]);
}

export async function deleteChats(ids) {
  await transact("readwrite", (...stores) => ids.forEach((id) => stores.forEach((store) => store.delete(id))));
  tabs.postMessage(ids);
}
