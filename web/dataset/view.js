// The dataset view: a dialog with a folder's items, which takes the files that are dropped on it.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { button, element, setText } from "../dom.js";
import { get, post } from "../server.js";
import { Bulk } from "./bulk.js";
import { Filters } from "./filters.js";
import { Grid } from "./grid.js";
import { askText, counted, keepKeysFromGraph, showDialog, toast } from "./host.js";
import { Status } from "./status.js";
import { Store } from "./store.js";
import { droppedFiles, pickedFiles, Upload } from "./upload.js";

const isUndo = ({ ctrlKey, metaKey, shiftKey, key, target }) =>
  (ctrlKey || metaKey) && !shiftKey && key.toLowerCase() === "z" && !target.matches("textarea, input:not([type=checkbox])");

export class DatasetView {
  store = null;
  selection = new Set();
  grid = new Grid(this);
  #root = element("div", "framekiln-dataset");
  #folders = Object.assign(element("select"), { ariaLabel: "Folder" });
  #undo = button("Undo", "", () => this.#undoLast());
  #adders = [this.#picker("Add files", { multiple: true }), this.#picker("Add a folder", { webkitdirectory: true })];
  #empty = element("p", "framekiln-empty");
  #filters = new Filters(() => this.#filter());
  #bulk = new Bulk(this);
  #status = new Status();
  #widget;
  #options;
  #folder = "";
  #anchor = null;
  #listening = new AbortController();

  /** `widget` holds the node's folder, and is null if no widget does. `options` are the node's other values. */
  constructor(widget, options) {
    [this.#widget, this.#options] = [widget, options];
    const [bar, body] = [element("div", "framekiln-bar"), element("div", "framekiln-body")];
    const make = button("New folder", "In ComfyUI's datasets folder", () => this.#make());
    const reload = button("Reload", "Read the folder again", () => this.store?.load());
    bar.append(this.#folders, make, ...this.#adders, element("span", "framekiln-spacer"), this.#undo, reload);
    body.append(this.#filters.view, this.grid.view, this.#empty);
    this.#root.append(bar, this.#bulk.view, body, this.#status.view);
    this.#folders.onchange = () => this.#choose(this.#folders.value);
  }

  open() {
    showDialog("dataset", "Dataset", this.#root, () => this.#close());
    const listening = { signal: this.#listening.signal, capture: true };
    // Anywhere on the page, as the host would open a dropped picture as a workflow.
    for (const kind of ["dragover", "dragleave", "drop"]) window.addEventListener(kind, (event) => this.#drag(event), listening);
    window.addEventListener("focus", ({ target }) => target === window && this.store?.load(), listening);
    keepKeysFromGraph(listening.signal);
    window.addEventListener("keydown", (event) => isUndo(event) && this.#undoLast(), listening);
    api.addEventListener("executed", () => this.store?.load(), listening);
    this.#show(String(this.#widget?.value ?? "").trim());
  }

  get selected() {
    return this.selection.size ? this.grid.items.filter((item) => this.selection.has(item.file)) : [];
  }

  select(item, range) {
    const place = this.grid.placeOf(item.file);
    const other = (range ? this.grid.placeOf(this.#anchor) : null) ?? place;
    const [from, to] = [Math.min(place, other), Math.max(place, other)];
    const on = !this.selection.has(item.file);
    for (const { file } of this.grid.items.slice(from, to + 1)) this.selection[on ? "add" : "delete"](file);
    this.#anchor = item.file;
    this.draw();
  }

  selectAll() {
    this.selection = new Set(this.selected.length ? [] : this.grid.items.map((item) => item.file));
    this.draw();
  }

  say(message, faults = []) {
    this.#status.say(message, faults);
    this.draw(true);
  }

  draw(newItems = false) {
    const { items = [], about, error, history = [] } = this.store ?? {};
    if (newItems) {
      this.#filters.draw(items, about?.remarks ?? []);
      this.grid.show(this.#filters.shown(items, this.grid.items));
    } else {
      this.grid.draw();
    }
    this.#bulk.draw();
    this.#status.draw(this.store);
    Object.assign(this.#undo, { disabled: !history.length, title: history.length ? `Undo ${history.at(-1).label}` : "" });
    for (const adder of this.#adders) adder.disabled = !this.#takesFiles;
    this.#filters.view.hidden = !items.length && !about?.remarks.length;
    this.grid.view.hidden = !this.grid.items.length;
    setText(this.#empty, this.grid.items.length ? "" : error || this.#whyEmpty());
  }

  get #takesFiles() {
    const about = this.store?.about;
    return !about || (about.editable && about.takes_files);
  }

  #whyEmpty() {
    if (!this.store) return "Choose a folder or make one. Or drop pictures, a folder or a zip here.";
    if (!this.store.about) return "Reading…";
    return this.store.items.length ? "Nothing matches the filter." : "Drop pictures, clips and captions, a folder or a zip here.";
  }

  #filter() {
    this.grid.saveEdits();
    this.grid.view.scrollTop = 0;
    this.grid.show([]);
    this.draw(true);
  }

  #choose(folder) {
    if (this.#widget) {
      this.#widget.value = folder;
      this.#widget.callback?.(folder);
      app.canvas.setDirty(true);
      app.extensionManager.workflow.activeWorkflow?.changeTracker?.captureCanvasState();
    }
    this.#show(folder);
  }

  async #show(folder) {
    this.#leaveFolder();
    const store = folder ? new Store(folder, this.#options, (newItems) => store === this.store && this.draw(newItems)) : null;
    [this.#folder, this.store, this.selection] = [folder, store, new Set()];
    this.#filters.clear();
    this.#status.say(this.#widget ? "" : "The node takes its folder from a link, so a choice here does not change it.");
    this.#filter();
    store?.load();
    const names = new Set([...((await get("dataset/folders"))?.folders ?? []), this.#folder]);
    this.#folders.replaceChildren(...[...names].map((name) => new Option(name || "Choose a folder", name)));
    this.#folders.value = this.#folder;
  }

  async #make(suggestion = "") {
    const name = await askText("New folder", "Name", suggestion);
    if (!name) return false;
    const reply = await post("dataset/folder", { name });
    if (reply?.folder) this.#choose(reply.folder);
    else this.say("No folder was made.", [reply?.error ?? "ComfyUI did not answer: try again."]);
    return Boolean(reply?.folder);
  }

  #picker(label, kind) {
    const input = Object.assign(element("input"), { type: "file", ...kind });
    input.onchange = () => {
      this.#add(pickedFiles(input));
      input.value = "";
    };
    return button(label, "", () => input.click());
  }

  async #drag(event) {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    event.stopImmediatePropagation();
    this.#root.classList.toggle("framekiln-dropping", event.type === "dragover");
    if (event.type !== "drop") return;
    const failed = (error) => this.say("Nothing was added.", [`The browser cannot read what was dropped: ${error.message}`]);
    droppedFiles(event.dataTransfer).then((files) => this.#add(files), failed);
  }

  async #add(files) {
    if (!files.length) return this.say("There is no file in that.");
    if (this.#status.upload) return this.say("An upload is under way: add these when it has ended.");
    if (!this.#takesFiles) return this.say("This dataset takes no files: choose or make a folder.");
    const named = files[0].name.match(/^([^/]+)(\/|\.zip$)/i)?.[1];
    if (!this.store?.about && !(await this.#make(named ?? this.#folder))) return;
    const store = this.store;
    const upload = (this.#status.upload = new Upload(this.#folder, (state) => this.#status.uploading(state)));
    this.#status.uploading({ stage: "Uploading" });
    const [summary, faults] = await upload.run(files);
    this.#status.upload = null;
    if (this.#listening.signal.aborted) return toast(faults.length ? "warn" : "success", summary, faults.slice(0, 5).join("\n"));
    this.say(summary, faults);
    if (store === this.store) store.load();
  }

  async #undoLast() {
    const step = this.store?.history.pop();
    if (!step) return;
    const left = await step.undo();
    this.say(`Undid ${step.label}${left ? `, but for ${counted(left, "file")} that could not be put back` : ""}.`);
  }

  /** What could not be saved is told with its text, which would otherwise be lost. */
  async #leaveFolder() {
    const store = this.store;
    this.grid.saveEdits();
    await store?.close();
    for (const { error, text } of [...(store?.failed.values() ?? [])].slice(0, 5)) toast("error", "Caption not saved", `${error}\nYours: ${text}`);
  }

  #close() {
    this.#listening.abort();
    this.#leaveFolder();
  }
}
