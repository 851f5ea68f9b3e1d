// Draws Markdown. The server parses it, a few times a second at most, into a tree that holds no HTML.
import { pause, send } from "./api.js";
import { codeBlock } from "./clipboard.js";
import { h, patch } from "./dom.js";

const MAX_CHARS = 100_000;
const MAX_TEXTS = 100;
const PAUSE_MS = 340;
const MAX_PAUSE_MS = 3000;
const TIMEOUT_MS = 10_000;

// For each element: {text, tree, blocks}. The tree is empty if the text could not be parsed, and `blocks` is its nodes as JSON.
const parsed = new WeakMap();
// For each element: the blocks that it shows, less the last, which may have grown since it was parsed.
const drawn = new WeakMap();
// For each element: {text, onParsed}.
const waiting = new Map();
let isParsing = false;

function takeBatch() {
  const batch = [];
  let room = MAX_CHARS;
  for (const [element, job] of waiting) {
    if (job.text.length > room || batch.length === MAX_TEXTS) continue;
    room -= job.text.length;
    batch.push({ element, ...job });
    waiting.delete(element);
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
    batch.forEach(({ element, text, onParsed }, index) => {
      const tree = trees[index] ?? [];
      parsed.set(element, { text, tree, blocks: tree.map((node) => JSON.stringify(node)) });
      if (waiting.get(element)?.text === text) waiting.delete(element);
      onParsed();
    });
    // A long reply is parsed less often, which leaves the server's cores to the model.
    const pauseMs = Math.min(Math.max(PAUSE_MS, 4 * (performance.now() - started)), MAX_PAUSE_MS);
    await pause(pauseMs);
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

// Fills `element` with a text that only grows. Whatever is not parsed is plain text, and `onParsed` asks for a redraw.
export function drawMarkdown(element, text, onParsed) {
  const [head, known] = [text.slice(0, MAX_CHARS), parsed.get(element)];
  if (head && known?.text !== head) {
    waiting.set(element, { text: head, onParsed });
    if (!isParsing) queueMicrotask(parseWaiting);
    isParsing = true;
  }
  const before = drawn.get(element) ?? [];
  drawn.set(element, known?.blocks.slice(0, -1));
  if (!known?.tree.length) return patch(element, [plain(text)]);
  // To build a long reply again for each token would take a core from the model.
  const kept = known.blocks.findIndex((block, index) => block !== before[index] || index === known.blocks.length - 1);
  // Until the next parse, the current line goes on growing where it is.
  const tail = known.text.endsWith("\n") ? "" : head.slice(known.text.length).split("\n", 1)[0];
  const gap = known.text.endsWith(" ") && tail ? " " : "";
  const rest = [build(known.tree.slice(kept), gap + tail), plain(text.slice(MAX_CHARS))];
  patch(element, [[...element.children].slice(0, kept), rest]);
}
