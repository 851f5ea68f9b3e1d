// The list of saved chats. On a narrow screen it opens over the chat.
import { MAX_CHATS } from "./chat-store.js";
import { action, attempt, h, notice, patch } from "./dom.js";
import { icon, iconButton } from "./icons.js";

export class ChatList {
  #items = h("ul");
  #foot = h("footer");
  #onDelete;

  // `onDelete` gets the ids of chats.
  constructor(onNew, onDelete) {
    this.#onDelete = onDelete;
    const start = h("button", { type: "button", onclick: onNew }, icon("plus"), "New chat");
    this.element = h("section", { id: "chat-list", "aria-label": "Saved chats" }, start, this.#items, this.#foot);
    this.opener = iconButton("sidebar", "Saved chats", { id: "chat-list-opener", "aria-controls": "chat-list" });
    this.opener.onclick = () => {
      this.#setOpen(true);
      start.focus();
    };
    this.element.onclick = ({ target }) => {
      if (target.closest("a, #chat-list > button")) this.#setOpen(false);
    };
    this.element.onkeydown = ({ key }) => {
      if (key !== "Escape") return;
      this.#setOpen(false);
      this.opener.focus();
    };
    this.backdrop = h("div", { id: "chat-list-backdrop", onclick: () => this.#setOpen(false) });
    this.#setOpen(false);
  }

  show(heads, currentId, problem) {
    const item = ({ id, title }) => {
      const onclick = () => attempt(this.element, () => this.#confirmDelete(`Delete “${title}”?`, [id]));
      const link = h("a", { href: `#chat/${id}`, "aria-current": id === currentId && "page" }, title);
      return h("li", { key: id }, link, iconButton("trash", `Delete ${title}`, { onclick }));
    };
    const deleteAll = () => this.#confirmDelete("Delete all of your saved chats?", heads.map((head) => head.id));
    patch(this.#items, heads.map(item));
    patch(this.#foot, [
      problem ? notice(problem, "warn") : h("p", { class: "muted" }, `This browser keeps your last ${MAX_CHATS} chats.`),
      heads.length && action("Delete all", "chats", deleteAll, { class: "plain" }),
    ]);
  }

  async #confirmDelete(question, ids) {
    if (confirm(question)) await this.#onDelete(ids);
  }

  #setOpen(isOpen) {
    this.element.classList.toggle("open", isOpen);
    this.opener.ariaExpanded = String(isOpen);
  }
}
