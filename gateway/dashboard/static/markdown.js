// Draws Markdown. The server parses it, a few times a second at most, into a tree that holds no HTML.
import { send } from "./api.js";
import { codeBlock } from "./clipboard.js";
import { h } from "./dom.js";

const MAX_CHARS = 100_000;
const MAX_TEXTS = 100;
const PAUSE_MS = 340;
const MAX_PAUSE_MS = 3000;
const TIMEOUT_MS = 10_000;

// For each owner of a text: {text, tree}, where the tree is null if the text could not be parsed.
const parsed = new WeakMap();
// For each owner: {text, onParsed}.
const waiting = new Map();
let isParsing = false;

function takeBatch() {
  const batch = [];
  let room = MAX_CHARS;
  for (const [owner, job] of waiting) {
    if (job.text.length > room || batch.length === MAX_TEXTS) continue;
    room -= job.text.length;
    batch.push({ owner, ...job });
    waiting.delete(owner);
  }
  return batch;
}

async function parseWaiting() {
  while (waiting.size) {
    const [batch, started] = [takeBatch(), performance.now()];
    const request = { body: { texts: batch.map((job) => job.text) }, signal: AbortSignal.timeout(TIMEOUT_MS) };
    const { trees } = await send("POST", "dashboard/markdown", request)
      .then((response) => response.json())
      .catch(() => ({ trees: [] }));
    batch.forEach(({ owner, text, onParsed }, index) => {
      parsed.set(owner, { text, tree: trees[index] ?? null });
      if (waiting.get(owner)?.text === text) waiting.delete(owner);
      onParsed();
    });
    // A long reply is parsed less often, which leaves the server's cores to the model.
    const pauseMs = Math.min(Math.max(PAUSE_MS, 4 * (performance.now() - started)), MAX_PAUSE_MS);
    await new Promise((resolve) => setTimeout(resolve, pauseMs));
  }
  isParsing = false;
}

const link = (href, label) => h("a", { href, title: href, target: "_blank", rel: "noreferrer" }, label);

// `tail` goes at the end of the last node.
function build(nodes, tail) {
  return nodes.map((node, index) => {
    const added = index === nodes.length - 1 ? tail : "";
    if (typeof node === "string") return node + added;
    const { tag, children, href, start, align, language } = node;
    if (tag === "pre") return codeBlock(language, children[0].replace(/\n$/, "") + added);
    if (tag === "a") return [link(href, build(children, "")), added];
    const element = h(tag, { start, class: align }, build(children, added));
    return tag === "table" ? h("div", { class: "scrolls", tabindex: 0 }, element) : element;
  });
}

const plain = (text) => text && h("p", { class: "said" }, text);

// The elements for a text that only grows. Whatever is not parsed is plain text, and `onParsed` asks for a redraw.
export function markdown(owner, text, onParsed) {
  const [head, known] = [text.slice(0, MAX_CHARS), parsed.get(owner)];
  if (head && known?.text !== head) {
    waiting.set(owner, { text: head, onParsed });
    if (!isParsing) queueMicrotask(parseWaiting);
    isParsing = true;
  }
  if (!known?.tree?.length) return [plain(text)];
  // Until the next parse, the current line goes on growing where it is.
  const tail = known.text.endsWith("\n") ? "" : head.slice(known.text.length).split("\n", 1)[0];
  const gap = known.text.endsWith(" ") && tail ? " " : "";
  return [build(known.tree, gap + tail), plain(text.slice(MAX_CHARS))];
}
