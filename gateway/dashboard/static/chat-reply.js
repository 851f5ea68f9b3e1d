// Asks for a reply, and fills in its turn.
//
// A turn is {id, question, pictures, model, content, reasoning}, where `id` is the request's. It gains
// `usage`, `tokens_per_second`, `context_size`, an `ending`, and then the `receipt` or an `error`.
// An ending is a finish reason, "stopped", "interrupted" or "error".
import { events, get, pause, send } from "./api.js";

const RECORD_TRIES = 10;
const RECORD_PAUSE_MS = 300;

// crypto.randomUUID is missing over plain HTTP.
export const newId = () =>
  [...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0")).join("");

export const newTurn = ({ question, pictures }, model) => ({
  id: `chat-${newId()}`,
  question,
  pictures,
  model,
  content: "",
  reasoning: "",
});

function messagesOf({ question, pictures, content, reasoning }) {
  const parts = [...pictures.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: question }];
  return [
    { role: "user", content: pictures.length ? parts : question },
    // With its thought, the prompt can match what the model wrote, which is in the cache.
    { role: "assistant", content, reasoning_content: reasoning || undefined },
  ];
}

function requestBody({ turns, settings: { model, system, temperature, thinking } }, canThink) {
  const opening = system.trim() ? [{ role: "system", content: system }] : [];
  const effort = canThink ? thinking : "";
  return {
    model,
    messages: [...opening, ...turns.flatMap(messagesOf).slice(0, -1)],
    temperature,
    ...(effort === "on" ? { chat_template_kwargs: { enable_thinking: true } } : { reasoning_effort: effort || null }),
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
}

async function readContextSize(turn) {
  const model = await get(`v1/models/${encodeURIComponent(turn.model)}`).catch(() => null);
  turn.context_size = model?.max_model_len ?? null;
}

// Streams the reply to the chat's last turn. Throws if the reply does not run to its end.
export async function streamReply(chat, canThink, signal, onChange) {
  const turn = chat.turns.at(-1);
  const request = { body: requestBody(chat, canThink), signal, headers: { "x-request-id": turn.id } };
  let first = null;
  for await (const { choices, usage, timings, llamayard } of events(await send("POST", "v1/chat/completions", request))) {
    const { content, reasoning_content } = choices[0]?.delta ?? {};
    turn.content += content ?? "";
    turn.reasoning += reasoning_content ?? "";
    turn.ending ??= choices[0]?.finish_reason;
    // The first count comes from the worker, so the model is loaded and its context is known.
    if (usage && !turn.usage) readContextSize(turn).then(onChange);
    turn.usage = usage ?? turn.usage;
    if (usage && (content || reasoning_content)) {
      first ??= { ms: performance.now(), tokens: usage.completion_tokens };
      const seconds = (performance.now() - first.ms) / 1000;
      if (seconds > 0.5) turn.tokens_per_second = (usage.completion_tokens - first.tokens) / seconds;
    }
    if (llamayard) Object.assign(turn, { receipt: llamayard, tokens_per_second: timings.predicted_per_second });
    onChange();
  }
}

// The server's record of the turn's request, or null. It has no `outcome` while the request runs.
const readRecord = (turn) => get(`me/requests/${turn.id}`).catch(() => null);

// A reply that ends early has no last chunk, so the record is its receipt.
function useRecord(turn, record) {
  const { prompt_tokens, completion_tokens, decode_ms } = record;
  Object.assign(turn, { receipt: record, usage: { prompt_tokens, completion_tokens } });
  // The first token comes with the prompt.
  if (decode_ms > 0) turn.tokens_per_second = (1000 * (completion_tokens - 1)) / decode_ms;
}

// The server may take a moment to notice that the connection has closed.
export async function awaitRecord(turn) {
  for (let tries = 0; tries < RECORD_TRIES; tries++) {
    const record = await readRecord(turn);
    if (!record) return;
    if (record.outcome) return useRecord(turn, record);
    await pause(RECORD_PAUSE_MS);
  }
}

// A saved turn with no ending is still being written by another tab, or else that tab has gone.
export async function endIfAbandoned(turn) {
  const record = await readRecord(turn);
  if (record && !record.outcome) return;
  turn.ending = "interrupted";
  if (record) useRecord(turn, record);
}
