// The box in which a message is written, with its pictures.
import { picture, submitOnEnter } from "./chat-turn.js";
import { attempt, fail, h, patch } from "./dom.js";
import { iconButton } from "./icons.js";

const MAX_PICTURES = 8;
const MAX_FILE_MB = 50;
// Every turn sends the chat's pictures again, and a few photos at full size would exceed UPLOAD_LIMIT.
const MAX_SIDE = 1536;

async function readPicture(file) {
  if (file.size > MAX_FILE_MB * 1e6) throw new Error(`${file.name} is larger than ${MAX_FILE_MB} MB.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not a picture that this browser can read. Try PNG or JPEG.`);
  });
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = Object.assign(h("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

export class Composer {
  #pictures = [];
  #state = { isBusy: false, canSend: false, canSee: false };
  #box = h("textarea", { rows: 1, "aria-label": "Message", placeholder: "Send a message", onkeydown: submitOnEnter });
  #previews = h("div", { class: "pictures" });
  #files = h("input", { type: "file", accept: "image/*", multiple: true, hidden: true });
  #attach = iconButton("image", "Add pictures", { onclick: () => this.#files.click() });
  #send = iconButton("send", "Send", { type: "submit", class: "primary" });
  #stop = iconButton("stop", "Stop", { class: "primary" });

  // `onSend` gets {question, pictures}.
  constructor(onSend, onStop) {
    const row = h("div", { class: "box" }, this.#files, this.#attach, this.#box, this.#send, this.#stop);
    this.element = h("form", { id: "composer" }, this.#previews, row);
    this.element.onsubmit = (event) => {
      event.preventDefault();
      const message = { question: this.#box.value, pictures: this.#pictures };
      if (this.#state.isBusy || !this.#state.canSend || !(message.question.trim() || message.pictures.length)) return;
      this.#set("", []);
      this.focus();
      onSend(message);
    };
    this.#stop.onclick = () => {
      this.focus();
      onStop();
    };
    this.#files.onchange = () => {
      this.#add([...this.#files.files]);
      this.#files.value = "";
    };
    this.#box.onpaste = (event) => {
      // Text that is copied from a spreadsheet comes with a picture of itself.
      if (!event.clipboardData.types.includes("text/plain")) this.#take(event, event.clipboardData.files);
    };
  }

  // The browser would open a file that is dropped beside the box.
  takeDropsOn(area) {
    area.ondragover = (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
    area.ondrop = (event) => this.#take(event, event.dataTransfer.files);
  }

  focus() {
    this.#box.focus();
  }

  show(state) {
    if (!state.isBusy && document.activeElement === this.#stop) this.focus();
    this.#state = state;
    this.#send.hidden = state.isBusy;
    this.#send.disabled = !state.canSend;
    this.#stop.hidden = !state.isBusy;
    this.#attach.hidden = !state.canSee;
  }

  // Puts a refused message back, ahead of whatever has been written since.
  restore({ question, pictures }) {
    this.#set([question, this.#box.value].filter(Boolean).join("\n\n"), [...pictures, ...this.#pictures]);
  }

  fail(message) {
    fail(this.element, message);
  }

  #take(event, files) {
    if (!files.length) return;
    event.preventDefault();
    this.#add([...files]);
  }

  #add(files) {
    attempt(this.element, async () => {
      if (!this.#state.canSee) throw new Error("This model cannot see pictures. Choose one with vision.");
      for (const file of files) {
        const url = await readPicture(file);
        if (this.#pictures.length >= MAX_PICTURES) throw new Error(`A message can have at most ${MAX_PICTURES} pictures.`);
        this.#showPictures([...this.#pictures, url]);
      }
    });
  }

  #set(text, pictures) {
    this.#box.value = text;
    this.#showPictures(pictures);
  }

  #showPictures(pictures) {
    this.#pictures = pictures;
    const preview = (url, index) => {
      const onclick = () => {
        this.#showPictures(pictures.toSpliced(index, 1));
        this.focus();
      };
      return h("div", {}, picture(url, index), iconButton("close", `Remove picture ${index + 1}`, { onclick }));
    };
    patch(this.#previews, pictures.map(preview));
  }
}
