// Draws one question and its reply.
import { copyButton } from "./clipboard.js";
import { badge, h, notice } from "./dom.js";
import { count, duration } from "./format.js";
import { icon, iconButton } from "./icons.js";

const ENDINGS = { stopped: "Stopped", interrupted: "Unfinished", length: "Cut short at the token limit" };

// Enter sends, and Shift+Enter adds a line.
export function submitOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

export const picture = (url, index) => h("img", { src: url, alt: `Picture ${index + 1}` });

function editor(turn, { isLast, draft, edit, resend }) {
  const onsubmit = (event) => {
    event.preventDefault();
    const question = event.target.elements.question.value;
    if (question.trim() || turn.pictures.length) resend(question);
  };
  const onkeydown = (event) => (event.key === "Escape" ? edit(false) : submitOnEnter(event));
  return h(
    "form",
    { class: "editor", onsubmit },
    h("textarea", { name: "question", "aria-label": "Edited message", onkeydown }, draft),
    h(
      "div",
      { class: "actions" },
      h("span", { class: "muted" }, isLast ? "This replaces the reply." : "This replaces every later message."),
      h("button", { type: "button", onclick: () => edit(false) }, "Cancel"),
      h("button", { class: "primary" }, "Send again"),
    ),
  );
}

function question(turn, controls) {
  const edit = iconButton("edit", "Edit message", { disabled: controls.isBusy, onclick: () => controls.edit(true) });
  return h(
    "article",
    { class: "question", "aria-label": "Your message" },
    turn.pictures.length && h("div", { class: "pictures" }, turn.pictures.map(picture)),
    controls.draft !== null
      ? editor(turn, controls)
      : [
          turn.question && h("p", { class: "said" }, turn.question),
          h("div", { class: "tools" }, copyButton("message", turn.question), edit),
        ],
  );
}

function figures({ usage, tokens_per_second, context_size }) {
  if (!usage) return [];
  const used = usage.prompt_tokens + usage.completion_tokens;
  return [
    h("span", {}, `${count(usage.completion_tokens)} ${usage.completion_tokens === 1 ? "token" : "tokens"}`),
    tokens_per_second > 0 && h("span", {}, `${tokens_per_second.toFixed(1)} tokens/s`),
    context_size &&
      h(
        "span",
        {},
        h("progress", { "aria-label": "Context used", max: context_size, value: used }),
        `${count(used)} of ${count(context_size)} context`,
      ),
  ];
}

function receiptDetails({ id, receipt, usage }) {
  // A phase that never ran is left out.
  const time = (name) => receipt[`${name}_ms`] > 0 && duration(receipt[`${name}_ms`]);
  const rows = {
    Prompt: `${count(usage.prompt_tokens)} tokens, ${count(receipt.cached_tokens)} cached`,
    Reply: `${count(usage.completion_tokens)} tokens`,
    Device: receipt.device,
    Queue: time("queue"),
    Load: time("load"),
    Prefill: time("prefill"),
    "First token": time("first_token"),
    Decode: time("decode"),
    Drafts: receipt.drafted_tokens && `${receipt.accepted_draft_tokens} of ${receipt.drafted_tokens} tokens accepted`,
    Outcome: receipt.outcome,
    Request: id,
  };
  const row = ([name, value]) => value && h("div", {}, h("dt", {}, name), h("dd", {}, value));
  const attributes = { class: "receipt", ontoggle: ({ target }) => target.scrollIntoView({ block: "nearest" }) };
  return h("details", attributes, h("summary", {}, "Receipt"), h("dl", {}, Object.entries(rows).map(row)));
}

function notices({ error, receipt: { trimmed_tokens, ignored } = {} }) {
  return [
    error && h("p", { class: "notice bad", role: "alert" }, error),
    trimmed_tokens && notice(`${count(trimmed_tokens)} early tokens were dropped to fit the context.`, "warn"),
    ignored?.length && notice(`The server ignored: ${ignored.join(", ")}`, "warn"),
  ];
}

function answer(turn, { isLast, isBusy, resend }) {
  const isRunning = !turn.ending;
  const retry = iconButton("retry", "Retry", { disabled: isBusy, onclick: () => resend(turn.question) });
  const thoughts = h(
    "details",
    { key: "thoughts", class: "thoughts" },
    h("summary", {}, icon("bulb"), isRunning && !turn.content ? "Thinking…" : "Thoughts"),
    h("p", { class: "said" }, turn.reasoning),
  );
  const isWaiting = isRunning && !turn.content && !turn.reasoning;
  const wait = turn.usage ? "Reading the prompt…" : "Waiting for the model…";
  const tools = [turn.content && copyButton("reply", turn.content), isLast && retry];
  return h(
    "article",
    { class: "answer", "aria-label": `Reply of ${turn.model}`, "aria-busy": String(isRunning) },
    h("h3", {}, turn.model),
    turn.reasoning && thoughts,
    isWaiting && h("p", { key: "waiting", class: "waiting" }, wait),
    h("div", { key: "text", class: "markdown", opaque: true }),
    h("div", { key: "notices" }, notices(turn)),
    h(
      "footer",
      { key: "footer" },
      !isRunning && h("div", { key: "tools", class: "tools" }, tools),
      Object.hasOwn(ENDINGS, turn.ending) && badge(ENDINGS[turn.ending], "warn"),
      figures(turn),
      turn.receipt && receiptDetails(turn),
    ),
  );
}

// `controls` is {isLast, isBusy, draft, edit(isOpen), resend(question)}. `draft` is null unless it is edited.
// The reply's text is left to markdown.js.
export const turnParts = (turn, controls) => [question(turn, controls), answer(turn, controls)];
