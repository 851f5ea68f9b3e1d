// The chat view. A chat is {id, title, updated, settings, turns}; chat-reply.js describes a turn.
import { get } from "./api.js";
import { caller } from "./caller.js";
import { Composer } from "./chat-composer.js";
import { ChatList } from "./chat-list.js";
import { awaitRecord, endIfAbandoned, newId, newTurn, streamReply } from "./chat-reply.js";
import { DEFAULT_SETTINGS, SettingsControls } from "./chat-settings.js";
import { deleteChats, listChats, loadChat, saveChat, watchOtherTabs } from "./chat-store.js";
import { turnParts } from "./chat-turn.js";
import { h, patch } from "./dom.js";
import { drawMarkdown } from "./markdown.js";

export const REFRESH_MS = 3000;
const SAVE_MS = 1000;
const TITLE = /^.{0,60}/u;

const newChat = (settings) => ({ id: newId(), title: "", updated: 0, settings: { ...settings }, turns: [] });

let chat = newChat(DEFAULT_SETTINGS);
// The models that can chat, or null until they are known.
let models = null;
let loaded = [];
let heads = [];
let storeProblem = "";
// The turn that is being edited, as {id, draft}.
let editing = null;
// A reply goes on while another chat is open. For the id of each such chat: {chat, controller}.
const running = new Map();
const deleted = new Set();
let composer, list, controls, scroller, transcript;

const can = (ability) =>
  (models ?? []).some(({ name, abilities }) => name === chat.settings.model && abilities.includes(ability));

// A reply is being written, by this tab or another.
const isBusy = () => running.has(chat.id) || chat.turns.some((turn) => !turn.ending);

// Keeps the end in sight, unless the reader has scrolled away from it.
function following(change) {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function partsOf(turn) {
  return turnParts(turn, {
    isLast: turn === chat.turns.at(-1),
    isBusy: isBusy(),
    draft: editing?.id === turn.id ? editing.draft : null,
    edit: (isOpen) => edit(turn, isOpen ? turn.question : null),
    resend: (question) => resend(turn, question),
  });
}

const elementOf = (turn) => [...transcript.children].find((element) => element.key === turn.id);

const drawText = (turn) => drawMarkdown(elementOf(turn).querySelector(".markdown"), turn.content, () => drawTurn(turn));

// It goes by the id, since the turn may have been read again from the store.
function drawTurn({ id }) {
  const turn = chat.turns.find((each) => each.id === id);
  if (!turn) return;
  following(() => {
    patch(elementOf(turn), partsOf(turn));
    drawText(turn);
  });
}

function welcome() {
  const install = ["Install one from the ", h("a", { href: "#gallery" }, "gallery"), "."];
  const [heading, text] = models.length
    ? [`Chat with ${chat.settings.model}`, "Enter sends, and Shift+Enter adds a line."]
    : ["No model here can chat", caller.manages ? install : "Ask an admin for one."];
  return h("div", { key: "welcome", class: "welcome" }, h("h2", {}, heading), h("p", {}, text));
}

function drawControls() {
  list.show(heads, chat.id, storeProblem);
  controls.show(chat.settings, models ?? [], can("thinking"));
  composer.show({ isBusy: running.has(chat.id), canSend: chat.settings.model && !isBusy(), canSee: can("vision") });
}

function draw() {
  const system = chat.settings.system.trim();
  drawControls();
  following(() => {
    patch(transcript, [
      h("p", { key: "system", class: "system", hidden: !system }, h("strong", {}, "System prompt "), system),
      chat.turns.map((turn) => h("div", { key: turn.id }, partsOf(turn))),
      !chat.turns.length && models && welcome(),
    ]);
    chat.turns.forEach(drawText);
  });
}

// Chat works without the store, so a failure of it is only reported.
async function readHeads() {
  try {
    heads = await listChats();
  } catch (error) {
    storeProblem = `This browser cannot save chats: ${error.message}`;
  }
}

async function save(saved) {
  if (deleted.has(saved.id)) return;
  saved.updated = Date.now();
  saved.title = saved.turns[0]?.question.trim().match(TITLE)[0] || "Picture";
  await saveChat(saved).catch((error) => {
    if (saved === chat && !storeProblem) composer.fail(`This chat was not saved. ${error.message}`);
  });
  await readHeads();
  drawControls();
}

function setAddress() {
  if (!scroller.closest("[hidden]")) history.replaceState(null, "", chat.turns.length ? `#chat/${chat.id}` : "#chat");
}

// The ending is not saved, since the last save of the tab that wrote the reply may be on its way.
function endAbandoned() {
  if (running.has(chat.id)) return;
  for (const turn of chat.turns.filter((turn) => !turn.ending)) endIfAbandoned(turn).then(() => turn.ending && draw());
}

function switchTo(next) {
  [chat, editing] = [next, null];
  endAbandoned();
  chooseModel();
  controls.fill(chat.settings);
  composer.fail("");
  setAddress();
  draw();
  scroller.scrollTop = scroller.scrollHeight;
}

// Asks `message` in place of the turns from `index` on. If it is refused, they come back and `onRefused` is called.
async function ask(message, index, onRefused) {
  const [owner, before, controller] = [chat, chat.turns, new AbortController()];
  const turn = newTurn(message, chat.settings.model);
  let frame = null;
  const onChange = () => {
    frame ??= requestAnimationFrame(() => {
      frame = null;
      drawTurn(turn);
    });
    // The turns that it replaces stay saved until the server has taken the message.
    if (turn.usage && Date.now() - owner.updated > SAVE_MS) save(owner);
  };
  owner.turns = [...before.slice(0, index), turn];
  running.set(owner.id, { chat: owner, controller });
  switchTo(owner);
  if (index === before.length) save(owner);
  try {
    await streamReply(owner, can("thinking"), controller.signal, onChange);
  } catch (error) {
    const isStopped = controller.signal.aborted;
    if (!isStopped && !turn.content && !turn.reasoning && owner === chat) {
      owner.turns = before;
      onRefused();
      composer.fail(error.message);
    } else {
      Object.assign(turn, isStopped ? { ending: "stopped" } : { ending: "error", error: error.message });
      awaitRecord(turn).then(() => save(owner)).then(() => drawTurn(turn));
    }
  }
  running.delete(owner.id);
  setAddress();
  draw();
  await save(owner);
}

function edit(turn, draft) {
  editing = draft === null ? null : { id: turn.id, draft };
  draw();
  const target = elementOf(turn).querySelector(editing ? "textarea" : "[aria-label='Edit message']");
  target.focus();
  target.setSelectionRange?.(draft.length, draft.length);
}

function resend(turn, question) {
  if (isBusy()) return;
  composer.focus();
  const keepEdit = () => question !== turn.question && edit(turn, question);
  ask({ question, pictures: turn.pictures }, chat.turns.indexOf(turn), keepEdit);
}

function changeSettings(changes) {
  Object.assign(chat.settings, changes);
  draw();
  if (chat.turns.length) save(chat);
}

// A new chat has the settings of the one before it.
function startChat() {
  switchTo(newChat(chat.settings));
  composer.focus();
}

async function forget(ids) {
  for (const id of ids) {
    deleted.add(id);
    running.get(id)?.controller.abort();
  }
  if (ids.includes(chat.id)) startChat();
  await readStore();
}

// Another tab may have added to this chat, and the next save here would undo that.
async function readStore() {
  await readHeads();
  const { id } = chat;
  const isNewer = (saved) => saved?.id === chat.id && saved.updated > chat.updated && !running.has(id);
  const saved = heads.some(isNewer) && (await findChat(id));
  if (!isNewer(saved)) return drawControls();
  chat = saved;
  controls.fill(chat.settings);
  draw();
}

// A model that is loaded answers at once, and evicts none.
function chooseModel() {
  if (!models || chat.turns.length || can("chat")) return;
  const isLoaded = ({ name }) => loaded.includes(name) || loaded.includes(`${name}:latest`);
  chat.settings.model = (models.find(isLoaded) ?? models[0])?.name ?? "";
}

export function mount(root) {
  const send = (message) => ask(message, chat.turns.length, () => composer.restore(message));
  composer = new Composer(send, () => running.get(chat.id)?.controller.abort());
  list = new ChatList(startChat, (ids) => deleteChats(ids).then(() => forget(ids)));
  controls = new SettingsControls(changeSettings);
  transcript = h("div", { id: "turns", role: "log", "aria-label": "Messages" });
  scroller = h("div", { id: "chat-scroller" }, transcript);
  const toolbar = h("div", { id: "chat-toolbar" }, list.opener, controls.elements);
  root.append(list.element, list.backdrop, h("div", { id: "chat-main" }, toolbar, scroller, composer.element));
  composer.takeDropsOn(root);
  watchOtherTabs(forget);
  drawControls();
}

const findChat = async (id) => running.get(id)?.chat ?? (await loadChat(id).catch(() => null));

export async function enter(id) {
  // On a phone, the focus would raise the keyboard over the chat.
  if (matchMedia("(hover: hover)").matches) composer.focus();
  const isFirst = chat.updated === 0 && models === null;
  await readHeads();
  const found = id && id !== chat.id && (await findChat(id));
  if (found) switchTo(found);
  else if (isFirst && heads.length) switchTo(newChat(heads[0].settings));
  setAddress();
  scroller.scrollTop = scroller.scrollHeight;
}

export async function refresh() {
  const offered = (await get("me/models")).filter((model) => model.abilities.includes("chat"));
  const hasChanged = JSON.stringify(offered) !== JSON.stringify(models);
  if (hasChanged) loaded = (await get("api/ps")).models.map((model) => model.name);
  models = offered;
  chooseModel();
  if (hasChanged) draw();
  await readStore();
  endAbandoned();
}
