// A folder's items as the server last gave them, and the changes that are made to them.
import { get, post } from "../server.js";

const NO_ANSWER = "ComfyUI did not answer: try again.";
const FINDINGS = ["facts", "crop", "size", "held_out", "warnings", "twins"];
const RELOAD_MS = 1500;
const BATCH = 200;

const histories = new Map(); // By folder, so that an undo outlives the dialog.

export class Store {
  items = [];
  about = null; // The rest of the server's reply.
  error = "";
  busy = null; // A stage with how far it is.
  failed = new Map(); // By caption file: the text that was not saved, and why.
  #folder;
  #options;
  #changed;
  #byFile = new Map();
  #byCaption = new Map();
  #loads = 0;
  #timer = null;
  #writing = Promise.resolve();
  #closed = false;

  constructor(folder, options, changed) {
    [this.#folder, this.#options, this.#changed] = [folder, JSON.stringify(options), changed];
    if (!histories.has(folder)) histories.set(folder, []);
  }

  /** Each step has a `label`, and an `undo` that returns how many files it could not put back. */
  get history() {
    return histories.get(this.#folder);
  }

  /** A later load or a change makes this one give up, as its reply may be older than that. */
  async load() {
    const load = ++this.#loads;
    const ask = async (route, query) => {
      await this.#writing;
      const reply = (await get(`dataset/${route}`, query)) ?? { error: NO_ANSWER };
      if (load !== this.#loads) return null;
      this.error = reply.error ?? "";
      if (!reply.error) return reply;
      this.#show(null);
      return null;
    };
    for (let reply; (reply = await ask("items", { folder: this.#folder, options: this.#options })); ) {
      this.#take(reply);
      if (!reply.check) return this.#show(null);
      this.#show({ stage: "Checking" }, true);
      for (let state = {}; !state.ended; this.#show(state)) {
        if (!(state = await ask("check", { id: reply.check }))) return;
      }
    }
  }

  close() {
    this.#closed = true;
    this.#loads++;
    clearTimeout(this.#timer);
    return this.#writing;
  }

  /** Each edit has the caption's `file`, its new `text`, and what the file `was` when the user saw it. */
  async saveCaptions(edits, label) {
    const saved = await this.#saveCaptions(edits);
    const back = saved.map(({ file, text, was, shown }) => ({ file, text: was, was: text, shown: null, restored: shown }));
    const undo = async () => back.length - (await this.#saveCaptions(back)).length;
    if (saved.length) this.history.push({ label, undo });
    return saved.length;
  }

  async leaveOut(items, out) {
    const files = items.filter((item) => Boolean(item.left_out) !== out).map((item) => item.file);
    const moved = await this.#leaveOut(files, out);
    const undo = async () => moved.length - (await this.#leaveOut(moved, !out)).length;
    if (moved.length) this.history.push({ label: out ? "leaving out" : "taking back", undo });
    this.#changed();
  }

  async #saveCaptions(edits) {
    const saved = [];
    await this.#write("captions", edits, ({ file, text, was }) => ({ file, text, was }), (edit, answer) => {
      const items = this.#byCaption.get(edit.file) ?? [];
      const shown = items[0]?.caption ?? null;
      if ("text" in answer) {
        const now = { caption: answer.text ?? edit.restored ?? null, in_file: answer.text !== null };
        for (const item of items) Object.assign(item, now);
      }
      if (answer.error) return this.failed.set(edit.file, { text: edit.text ?? "", error: answer.error, clash: "text" in answer });
      this.failed.delete(edit.file);
      saved.push({ ...edit, text: answer.text, shown });
    });
    return saved;
  }

  async #leaveOut(files, out) {
    const moved = [];
    await this.#write("left_out", files, (file) => ({ file, out }), (file, { error }) => {
      const item = this.#byFile.get(file);
      if (item) Object.assign(item, error ? { error } : { error, left_out: out });
      if (!error) moved.push(file);
    });
    return moved;
  }

  #write(route, edits, toRequest, answered) {
    this.#loads++;
    clearTimeout(this.#timer);
    return (this.#writing = this.#writing.then(async () => {
      for (let done = 0; done < edits.length; done += BATCH) {
        if (edits.length > BATCH) this.#show({ stage: "Saving", done, total: edits.length });
        const batch = edits.slice(done, done + BATCH);
        const reply = await post(`dataset/${route}`, { edits: batch.map(toRequest) });
        batch.forEach((edit, place) => answered(edit, reply?.answers?.[place] ?? { error: reply?.error ?? NO_ANSWER }));
      }
      this.#show(null);
      clearTimeout(this.#timer);
      if (!this.#closed) this.#timer = setTimeout(() => this.load(), RELOAD_MS);
    }));
  }

  /** While files are checked again, those that have not changed keep their findings. */
  #take({ items, ...about }) {
    for (const item of about.check ? items : []) {
      const before = this.#byFile.get(item.file);
      if (before?.v === item.v) for (const name of FINDINGS) item[name] = before[name];
    }
    about.remarks = about.check ? (this.about?.remarks ?? []) : about.remarks;
    [this.items, this.about] = [items, about];
    this.#byFile = new Map(items.map((item) => [item.file, item]));
    this.#byCaption = Map.groupBy(items, (item) => item.caption_file);
  }

  #show(busy, newItems = !busy) {
    this.busy = busy;
    this.#changed(newItems);
  }
}

/** What the server must find in the file for an edit to go through. */
export const fileText = (item) => (item.in_file ? item.caption : null);
