// The bar that changes many items at once: those that are selected, or else all that are shown.
import { button, element, field, setText } from "../dom.js";
import { counted } from "./host.js";
import { fileText } from "./store.js";
import { replaced, withoutTags, withTags } from "./tags.js";

const ACTIONS = {
  Replace: (text, first, second, whole) => replaced(text, first, second, whole),
  "Add tag at the start": (text, tags) => withTags(text, tags, true),
  "Add tag at the end": (text, tags) => withTags(text, tags, false),
  "Remove tag": withoutTags,
};

export class Bulk {
  view = element("div", "framekiln-bar");
  #owner;
  #action = Object.assign(element("select"), { ariaLabel: "Change to captions" });
  #first = field("text", "Find");
  #second = field("text", "Replace with");
  #whole = Object.assign(element("input"), { type: "checkbox", checked: true });
  #wholeLabel = element("label", "", "whole words");
  #apply = button("", "", () => this.#run());
  #all = button("", "", () => this.#owner.selectAll());
  #leave = button("Leave out", "The selected items", () => this.#leaveOut(true));
  #back = button("Take back", "The selected items", () => this.#leaveOut(false));
  #edits = [];

  constructor(owner) {
    this.#owner = owner;
    this.#action.append(...Object.keys(ACTIONS).map((name) => new Option(name)));
    this.#wholeLabel.prepend(this.#whole);
    this.#apply.className = "framekiln-primary";
    this.view.append(this.#all, this.#leave, this.#back, element("span", "framekiln-spacer"));
    this.view.append(this.#action, this.#first, this.#second, this.#wholeLabel, this.#apply);
    this.view.oninput = () => this.draw();
  }

  draw() {
    const { selected, grid, store } = this.#owner;
    this.view.hidden = !store?.about?.editable || !store.items.length;
    const replaces = this.#action.value === "Replace";
    this.#second.hidden = this.#wholeLabel.hidden = !replaces;
    this.#first.placeholder = this.#first.ariaLabel = replaces ? "Find" : "Tag";
    setText(this.#all, selected.length ? `Clear ${selected.length.toLocaleString("en")} selected` : "Select all");
    this.#leave.disabled = selected.every((item) => item.left_out);
    this.#back.disabled = !selected.some((item) => item.left_out);

    const items = selected.length ? selected : grid.items;
    const rewrite = (text) => ACTIONS[this.#action.value](text, this.#first.value, this.#second.value, this.#whole.checked);
    const changes = (this.#first.value ? items : [])
      .map((item) => ({ item, text: rewrite(item.caption ?? "") }))
      .filter(({ item, text }) => text !== (item.caption ?? ""));
    const open = changes.filter(({ item }) => item.caption_file);
    const edits = open.map(({ item, text }) => [item.caption_file, { file: item.caption_file, text, was: fileText(item) }]);
    this.#edits = [...new Map(edits).values()];
    const locked = changes.length > open.length ? ` (${changes.length - open.length} more cannot be changed)` : "";
    const scope = `${items.length.toLocaleString("en")} ${selected.length ? "selected" : "shown"}`;
    setText(this.#apply, `Change ${counted(this.#edits.length, "caption")} of ${scope}${locked}`);
    this.#apply.disabled = !this.#edits.length || store.busy?.stage === "Saving";
  }

  async #run() {
    const edits = this.#edits;
    this.#apply.disabled = true;
    const saved = await this.#owner.store.saveCaptions(edits, `the change to ${counted(edits.length, "caption")}`);
    this.#owner.say(`Changed ${counted(saved, "caption")}.`);
  }

  #leaveOut(out) {
    this.#owner.store.leaveOut(this.#owner.selected, out);
  }
}
