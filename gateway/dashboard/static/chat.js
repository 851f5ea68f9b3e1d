import { events, get, send } from "./api.js";
import { byId, facts, folded, h, patch, show } from "./dom.js";
import { phaseTimes } from "./format.js";

const PROMPT = "Send a message to start. The chat lives only in this tab.";
// Each is a question with its reply: {question, model, content, reasoning, usage, receipt, ending, error}.
let turns = [];
let running = null;

function receiptFacts({ receipt, usage, ending }) {
  return facts(
    receipt.device,
    `${usage.prompt_tokens} prompt tokens, ${receipt.cached_tokens} cached`,
    `${usage.completion_tokens} reply tokens`,
    ...phaseTimes(receipt),
    receipt.trimmed_tokens && `${receipt.trimmed_tokens} tokens trimmed`,
    receipt.ignored.length && `ignored: ${receipt.ignored.join(", ")}`,
    ending === "length" && "cut short",
  );
}

const cards = (turn) => [
  h("article", { class: "question" }, h("h3", {}, "You"), h("p", { class: "said" }, turn.question)),
  h(
    "article",
    { class: "answer", "aria-busy": String(!turn.ending) },
    h("h3", {}, turn.model),
    folded("Thinking", turn.reasoning),
    h("p", { class: "said" }, turn.content || (turn.ending ? "" : "…")),
    turn.error && h("p", { class: "notice bad" }, turn.error),
    turn.ending === "stopped" && facts("Stopped"),
    turn.receipt && turn.usage && [receiptFacts(turn), folded("Receipt", JSON.stringify(turn.receipt, null, 2))],
  ),
];

function draw() {
  const atEnd = innerHeight + scrollY >= document.documentElement.scrollHeight - 40;
  show("turns", turns.flatMap(cards), PROMPT);
  byId("send").hidden = running !== null;
  byId("stop").hidden = running === null;
  if (atEnd && !byId("page-chat").hidden) scrollTo(0, document.documentElement.scrollHeight);
}

async function ask(question) {
  const messages = turns
    .filter((turn) => turn.content)
    .flatMap((turn) => [{ role: "user", content: turn.question }, { role: "assistant", content: turn.content }]);
  messages.push({ role: "user", content: question });
  const turn = { question, model: byId("chat-model").value, content: "", reasoning: "" };
  const body = { model: turn.model, messages, stream: true, stream_options: { include_usage: true } };
  turns.push(turn);
  running = new AbortController();
  draw();
  try {
    for await (const { choices: [choice], usage, llamayard } of events(await send("POST", "v1/chat/completions", { body, signal: running.signal }))) {
      turn.content += choice?.delta.content ?? "";
      turn.reasoning += choice?.delta.reasoning_content ?? "";
      turn.ending ??= choice?.finish_reason;
      turn.usage = usage ?? turn.usage;
      turn.receipt = llamayard ?? turn.receipt;
      draw();
    }
  } catch (error) {
    Object.assign(turn, error.name === "AbortError" ? { ending: "stopped" } : { ending: "error", error: error.message });
  }
  running = null;
  draw();
}

export async function refresh() {
  // Without the admin key the abilities are not known, so every model is offered.
  const names = await get("admin/models").then(
    (models) => models.filter((model) => model.abilities.includes("chat")).map((model) => model.name),
    async () => (await get("v1/models")).data.map((model) => model.id),
  );
  patch(byId("chat-model"), names.map((name) => h("option", { key: name, value: name }, name)));
}

export function mount(root) {
root.append(
  h("div", { class: "row" }, h("select", { id: "chat-model", "aria-label": "Model" }), h("button", { id: "chat-clear" }, "New chat")),
  h("div", { id: "turns", class: "cards" }),
  h("form", { id: "chat-form", class: "row" }, h("textarea", { id: "message", "aria-label": "Message" }), h("button", { id: "send" }, "Send"), h("button", { id: "stop", type: "button" }, "Stop")),
);
byId("chat-form").onsubmit = (event) => {
  event.preventDefault();
  const question = byId("message").value.trim();
  if (!question || running) return;
  byId("message").value = "";
  ask(question);
};
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("chat-form").requestSubmit();
};
byId("stop").onclick = () => {
  running?.abort();
  byId("message").focus();
};
byId("chat-clear").onclick = () => {
  running?.abort();
  turns = [];
  draw();
};
draw();
}
