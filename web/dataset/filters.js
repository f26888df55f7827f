// The side bar, which chooses the items that are shown.
import { button, element, field } from "../dom.js";
import { commonest, hasTag } from "./tags.js";

const MOST_TAGS = 40;
const ALIKE = "Near-duplicate";
const ALL = { section: "Show", label: "All", test: () => true };
const STATES = {
  All: ALL.test,
  "No caption": (item) => !item.left_out && !item.caption?.trim(),
  "Any warning": (item) => warningsOf(item).length > 0,
  "Held out": (item) => item.held_out,
  "Left out": (item) => item.left_out,
};

/** Each kind with its details. A missing caption is plain to see, and may have been written since the last check. */
export function warningsOf(item) {
  const outdated = (kind) => /^(No|Blank) caption/.test(kind) && (item.caption?.trim() || !kind.includes(","));
  return item.left_out ? [] : Object.entries(item.warnings ?? {}).filter(([kind]) => !outdated(kind));
}

export class Filters {
  view = element("aside", "framekiln-filters");
  #words = field("search", "Filter by word");
  #lists = element("div");
  #chosen = ALL;
  #changed;

  constructor(changed) {
    this.#changed = this.#words.oninput = () => changed();
    this.view.append(this.#words, this.#lists);
  }

  clear() {
    [this.#words.value, this.#chosen] = ["", ALL];
  }

  /** Those shown `before` stay although they no longer match, so that an item does not vanish as it is mended. */
  shown(items, before) {
    const staying = new Map(before.map((item, place) => [item.file, place]));
    const words = this.#words.value.toLowerCase().split(/\s+/).filter(Boolean);
    const holds = (item, word) => item.caption?.toLowerCase().includes(word) || item.name.toLowerCase().includes(word);
    const matches = (item) => this.#chosen.test(item) && words.every((word) => holds(item, word));
    const shown = items.filter((item) => staying.has(item.file) || matches(item));
    const rank = (item) => staying.get(item.file) ?? before.length + item.twins;
    return this.#chosen.label === ALIKE ? shown.sort((one, other) => rank(one) - rank(other)) : shown;
  }

  draw(items, remarks) {
    const counts = new Map();
    for (const item of items) for (const [kind] of warningsOf(item)) counts.set(kind, (counts.get(kind) ?? 0) + 1);
    const warned = (kind) => (item) => warningsOf(item).some(([own]) => own === kind);
    const trained = items.filter((item) => !item.left_out);
    const choices = (title, rows) => rows.map((row) => this.#choice(title, ...row));
    const tags = commonest(trained, MOST_TAGS).map(([tag, count]) => [tag, count, (item) => hasTag(item.caption, tag)]);
    const sections = {
      Show: choices("Show", Object.entries(STATES).map(([label, test]) => [label, items.filter(test).length, test])),
      Warnings: choices("Warnings", [...counts].map(([kind, count]) => [kind, count, warned(kind)])),
      "About the dataset": remarks.map((remark) => element("p", "framekiln-remark", remark)),
      "Commonest tags": choices("Tags", tags),
    };
    const lists = Object.entries(sections).flatMap(([title, rows]) => (rows.length ? [element("h4", "", title), ...rows] : []));
    const same = (made, place) => made.isEqualNode(this.#lists.children[place]);
    if (lists.length !== this.#lists.children.length || !lists.every(same)) this.#lists.replaceChildren(...lists);
  }

  #choice(section, label, count, test) {
    const choice = button("", label, () => {
      this.#chosen = { section, label, test };
      this.#changed();
    });
    choice.ariaPressed = this.#chosen.label === label && this.#chosen.section === section;
    choice.append(element("span", "", label), element("b", "", count.toLocaleString("en")));
    return choice;
  }
}
