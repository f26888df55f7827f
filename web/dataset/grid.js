// The tiles. Only those in sight exist, so only their thumbnails are asked for.
import { element } from "../dom.js";
import { Tile } from "./tile.js";

const LEAST_WIDTH = 230;
const HEIGHT = 332;
const GAP = 10;

export class Grid {
  view = element("div", "framekiln-grid");
  items = [];
  #sheet = element("div");
  #tiles = new Map();
  #places = new Map();
  #owner;
  #columns = 1;

  /** `owner` has the `store` and the `selection`, and is told of clicks. */
  constructor(owner) {
    this.#owner = owner;
    this.view.append(this.#sheet);
    this.view.onscroll = () => this.draw();
    new ResizeObserver(() => requestAnimationFrame(() => this.draw())).observe(this.view);
  }

  show(items) {
    this.items = items;
    this.#places = new Map(items.map((item, place) => [item.file, place]));
    this.draw();
  }

  placeOf(file) {
    return this.#places.get(file);
  }

  draw() {
    const { clientWidth, clientHeight } = this.view;
    if (!clientWidth) return;
    const columns = (this.#columns = Math.max(1, Math.floor((clientWidth + GAP) / (LEAST_WIDTH + GAP))));
    const width = (clientWidth + GAP) / columns - GAP;
    this.#sheet.style.height = `${Math.ceil(this.items.length / columns) * (HEIGHT + GAP)}px`;
    const [first, last] = [0, clientHeight].map((down) => Math.floor((this.view.scrollTop + down) / (HEIGHT + GAP)));
    const wanted = new Set(this.items.slice(first * columns, (last + 1) * columns).map((item) => item.file));
    for (const [file, tile] of this.#tiles) {
      if (tile.editing && this.#places.has(file)) wanted.add(file);
      if (wanted.has(file)) continue;
      this.#tiles.delete(file);
      tile.remove();
    }
    for (const file of wanted) {
      if (!this.#tiles.has(file)) this.#add(file);
      const [tile, place] = [this.#tiles.get(file), this.#places.get(file)];
      const [left, top] = [(place % columns) * (width + GAP), Math.floor(place / columns) * (HEIGHT + GAP)];
      Object.assign(tile.view.style, { left: `${left}px`, top: `${top}px`, width: `${width}px`, height: `${HEIGHT}px` });
      tile.draw(this.items[place]);
    }
  }

  /** Puts the cursor in the caption that lies `by` places on. False if there is none. */
  moveOn(file, by) {
    const place = this.#places.get(file) + by;
    if (!this.items[place]) return false;
    const top = Math.floor(place / this.#columns) * (HEIGHT + GAP);
    this.view.scrollTop = Math.min(top, Math.max(this.view.scrollTop, top + HEIGHT - this.view.clientHeight));
    this.draw();
    this.#tiles.get(this.items[place].file).focus();
    return true;
  }

  saveEdits() {
    for (const tile of this.#tiles.values()) tile.save();
  }

  #add(file) {
    const tile = new Tile(this.#owner, this);
    this.#tiles.set(file, tile);
    this.#sheet.append(tile.view);
  }
}
