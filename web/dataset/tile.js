// One picture or clip with its crop, its guides, its caption and its warnings.
import { button, element, setText } from "../dom.js";
import { routeUrl } from "../server.js";
import { warningsOf } from "./filters.js";
import { showDialog } from "./host.js";
import { fileText } from "./store.js";

const thumbnailUrl = ({ file, v }, more) => routeUrl("dataset/thumbnail", { file, v, ...more });

export class Tile {
  view = element("article", "framekiln-tile");
  #owner;
  #grid;
  #item = null;
  #stage = element("div", "framekiln-stage");
  #pictures = "";
  #tick = Object.assign(element("input"), { type: "checkbox", tabIndex: -1 });
  #name = element("span", "framekiln-name");
  #enlarge = button("", "", () => enlarge(this.#item));
  #leave = button("", "Alt+X in its caption", () => this.#toggle());
  #facts = element("div", "framekiln-facts");
  #caption = element("textarea");
  #warnings = element("div", "framekiln-warnings");
  #warned = "";
  #seen = { shown: "", was: null }; // What an edit starts from. A reload in the background must not move it.
  #saving = 0;

  constructor(owner, grid) {
    [this.#owner, this.#grid] = [owner, grid];
    const head = element("header");
    head.append(this.#tick, this.#name, this.#enlarge, this.#leave);
    this.#enlarge.tabIndex = this.#leave.tabIndex = -1;
    this.view.append(this.#stage, head, this.#facts, this.#caption, this.#warnings);
    this.#stage.onclick = this.#tick.onclick = (event) => owner.select(this.#item, event.shiftKey);
    this.#caption.onblur = () => this.save();
    this.#caption.onkeydown = (event) => this.#key(event);
  }

  get editing() {
    return document.activeElement === this.#caption;
  }

  draw(item) {
    this.#item = item;
    this.#drawPictures(item);
    this.view.ariaSelected = this.#tick.checked = this.#owner.selection.has(item.file);
    this.view.classList.toggle("framekiln-left-out", Boolean(item.left_out));
    setText(this.#name, (this.#name.title = this.#tick.ariaLabel = item.name));
    setText(this.#facts, (this.#facts.title = item.left_out ? "left out" : (item.facts ?? "")));
    setText(this.#leave, item.left_out ? "Take back" : "Leave out");
    Object.assign(this.#enlarge, { className: `pi pi-${item.clip ? "play" : "search-plus"}`, title: item.clip ? "Play" : "Enlarge" });
    const { about, failed } = this.#owner.store;
    this.#leave.hidden = !about.editable;
    Object.assign(this.#caption, { readOnly: !about.editable || !item.caption_file, placeholder: "No caption" });
    this.#caption.ariaLabel = `Caption of ${item.name}`;
    const failure = failed.get(item.caption_file);
    if (!this.#saving && this.#caption.value === this.#seen.shown) {
      this.#seen = { shown: failure?.text ?? item.caption ?? "", was: fileText(item) };
      if (this.#caption.value !== this.#seen.shown) this.#caption.value = this.#seen.shown;
      this.#seen.shown = this.#caption.value;
    }
    this.#drawWarnings(item, failure);
  }

  focus() {
    this.#caption.focus({ preventScroll: true });
  }

  async save(even = false) {
    const text = this.#caption.value;
    if (text === this.#seen.shown && !even) return;
    const edit = { file: this.#item.caption_file, text, was: this.#seen.was };
    this.#seen = { shown: text, was: text.replace(/\n+$/, "") };
    this.#saving++;
    await this.#owner.store.saveCaptions([edit], `the caption of ${this.#item.name}`);
    this.#saving--;
    this.#owner.draw(true);
  }

  remove() {
    this.save();
    for (const picture of this.view.querySelectorAll("img")) picture.removeAttribute("src"); // Ends its request.
    this.view.remove();
  }

  #toggle() {
    this.#owner.store.leaveOut([this.#item], !this.#item.left_out);
  }

  #key(event) {
    if (event.isComposing) return;
    const moves = event.key === "Tab" || (event.key === "Enter" && !event.shiftKey);
    if (moves) {
      this.save();
      if (!this.#grid.moveOn(this.#item.file, event.shiftKey ? -1 : 1) && event.key === "Tab") return;
    } else if (event.key === "Escape" && this.#caption.value !== this.#seen.shown) {
      this.#caption.value = this.#seen.shown;
    } else if (event.altKey && !event.ctrlKey && event.code === "KeyX" && !this.#leave.hidden) {
      this.#toggle();
    } else {
      return;
    }
    event.preventDefault();
    event.stopPropagation();
  }

  #drawPictures(item) {
    const pictures = JSON.stringify([item.file, item.v, item.guides, item.size, item.crop]);
    if (pictures === this.#pictures) return;
    this.#pictures = pictures;
    const guides = element("div", "framekiln-guides");
    for (const guide of item.guides ?? []) {
      const figure = guides.appendChild(Object.assign(element("figure"), { title: guide.name }));
      figure.append(Object.assign(element("img"), { src: thumbnailUrl(guide), alt: "", draggable: false }), element("figcaption", "", guide.role));
    }
    this.#stage.replaceChildren(guides, framed(item, thumbnailUrl(item.shown_by ?? item)));
  }

  #drawWarnings(item, failure) {
    const found = warningsOf(item).map(([kind, details]) => (details ? `${kind}: ${details}` : kind));
    const lines = [item.error, item.locked, ...found].filter(Boolean);
    const warned = JSON.stringify([lines, failure, failure && item.caption]);
    if (warned === this.#warned) return;
    this.#warned = warned;
    this.view.classList.toggle("framekiln-failed", Boolean(failure));
    this.#warnings.replaceChildren(...(failure ? this.#choices(item, failure) : lines.map((line) => element("div", "", line))));
  }

  #choices(item, { error, clash }) {
    const drop = () => {
      this.#owner.store.failed.delete(item.caption_file);
      this.#owner.draw(true);
    };
    return [
      button(clash ? "Save mine" : "Try again", "", () => this.save(true)),
      button("Discard mine", "", drop),
      element("div", "", clash ? `Not saved, as it has changed on disk to: ${item.caption ?? "no file"}` : `Not saved. ${error}`),
    ];
  }
}

/** The picture, with what training crops away shaded. */
function framed(item, url) {
  const frame = element("div", "framekiln-frame");
  const picture = Object.assign(element("img"), { src: url, alt: "", draggable: false });
  const shape = ([width, height]) => frame.style.setProperty("--aspect", width / height);
  if (item.size) shape(item.size);
  else picture.onload = () => shape([picture.naturalWidth, picture.naturalHeight]);
  picture.onerror = () => frame.replaceChildren(element("span", "", "Cannot be shown"));
  frame.append(picture);
  if (item.crop) {
    const [width, height] = item.crop.map((share) => `${100 * share}%`);
    Object.assign(frame.appendChild(element("div", "framekiln-crop")).style, { width, height });
  }
  return frame;
}

function enlarge(item) {
  const url = thumbnailUrl(item.shown_by ?? item, { whole: 1 });
  const content = element("div", "framekiln-whole");
  if (item.clip) {
    const src = routeUrl("dataset/clip", { file: item.file, v: item.v });
    const player = Object.assign(element("video"), { src, poster: url, controls: true, autoplay: true, loop: true, muted: true });
    player.onerror = () => content.append(element("p", "", "The browser cannot play this format. Training can still read it."));
    content.append(player);
  } else {
    content.append(framed(item, url));
  }
  showDialog("whole", item.name, content);
}
