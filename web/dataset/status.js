// The dataset view's last lines: what is going on, what came of it, and what the crops stand on.
import { button, element, setText } from "../dom.js";
import { counted } from "./host.js";

const MOST_FAULTS = 200;

export class Status {
  view = element("footer", "framekiln-footer");
  upload = null;
  #faults = element("div", "framekiln-faults");
  #message = Object.assign(element("span", "framekiln-message"), { role: "status" });
  #stage = element("span");
  #bar = element("progress");
  #stop = button("Stop", "Files that have arrived stay", () => this.upload?.cancel());
  #about = element("span", "framekiln-about");
  #said = "";

  constructor() {
    const line = element("div", "framekiln-bar");
    line.append(this.#stage, this.#bar, this.#stop, this.#message, element("span", "framekiln-spacer"), this.#about);
    this.view.append(this.#faults, line);
  }

  say(message, faults = []) {
    this.#said = message;
    const more = faults.length > MOST_FAULTS ? [`and ${faults.length - MOST_FAULTS} more`] : [];
    this.#faults.replaceChildren(...[...faults.slice(0, MOST_FAULTS), ...more].map((fault) => element("div", "", fault)));
  }

  uploading(state) {
    this.#progress(state);
    this.#stop.hidden = false;
  }

  draw(store) {
    this.#stop.hidden = !this.upload;
    if (!this.upload) this.#progress(store?.busy);
    const unsaved = store?.failed.size ? `Not saved: ${counted(store.failed.size, "caption")}.` : "";
    const error = store?.items.length ? store.error : "";
    setText(this.#message, [error, this.#said, unsaved].filter(Boolean).join(" "));
    this.#message.classList.toggle("framekiln-bad", Boolean(error || unsaved));
    setText(this.#about, store?.about ? describe(store.about) : "");
  }

  #progress(state) {
    setText(this.#stage, state?.stage ?? "");
    this.#bar.hidden = !state;
    if (state?.total > 1) this.#bar.value = state.done / state.total;
    else this.#bar.removeAttribute("value");
  }
}

function describe({ resolution, model_known, editable }) {
  const model = model_known ? "for the model that last read this folder" : "until a model has read this folder";
  return `${editable ? "" : "Read-only, as it lies outside the datasets and input folders. "}Crops are at ${resolution} px, ${model}.`;
}
