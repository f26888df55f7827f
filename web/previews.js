// A run's previews: every prompt at one step, or one prompt through the steps.
import { button, element, setText } from "./dom.js";
import { fileUrl } from "./server.js";

const NEIGHBOURS = 3; // Steps of one prompt on either side of the chosen one.

export class Previews {
  view = element("div", "framekiln-previews");
  #prompts = Object.assign(element("select"), { ariaLabel: "Preview prompt" });
  #slider = Object.assign(element("input"), { type: "range", min: 0, ariaLabel: "Preview step" });
  #label = element("label");
  #pictures = element("div", "framekiln-pictures");
  #log = null;
  #prompt = null; // Null is all of them.
  #step = null; // Null follows the latest.
  #steps = [];
  #listed = [];
  #figures = new Map();

  constructor() {
    const chooser = element("div", "framekiln-row");
    const move = (by) => this.#choose(Number(this.#slider.value) + by);
    const [earlier, later] = [button("‹", "Earlier step", () => move(-1)), button("›", "Later step", () => move(1))];
    chooser.append(this.#prompts, earlier, this.#slider, later, this.#label);
    this.view.append(chooser, this.#pictures);
    this.view.hidden = true;
    this.#slider.oninput = () => move(0);
    this.#prompts.onchange = () => {
      this.#prompt = this.#listed[this.#prompts.selectedIndex - 1] ?? null;
      this.draw(this.#log);
    };
  }

  draw(log) {
    if (log !== this.#log) [this.#prompt, this.#step] = [null, null];
    this.#log = log;
    const made = log?.of("preview", "preview_failed") ?? [];
    const all = [...new Map(made.map((event) => [`${event.step} ${event.number}`, event])).values()];
    this.view.hidden = !all.length;
    this.#listPrompts([...new Set(all.map(({ prompt }) => prompt))]);
    const chosen = all.filter(({ prompt }) => this.#prompt === null || prompt === this.#prompt);
    const steps = (this.#steps = [...new Set(chosen.map(({ step }) => step))]);
    const place = steps.includes(this.#step) ? steps.indexOf(this.#step) : steps.length - 1;
    Object.assign(this.#slider, { max: steps.length - 1, value: place });
    setText(this.#label, all.length ? this.#caption(steps[place]) : "");
    const reach = this.#prompt === null ? 0 : NEIGHBOURS;
    const shown = steps.slice(Math.max(0, place - reach), place + reach + 1);
    this.#show(chosen.filter(({ step }) => shown.includes(step)), steps[place]);
  }

  #choose(place) {
    this.#step = place >= this.#steps.length - 1 ? null : this.#steps[Math.max(0, place)];
    this.draw(this.#log);
  }

  #caption(step) {
    return `step ${step}${step === this.#log.best?.step ? " (best)" : ""}`;
  }

  #listPrompts(prompts) {
    if (JSON.stringify(prompts) === JSON.stringify(this.#listed)) return;
    this.#listed = prompts;
    if (!prompts.includes(this.#prompt)) this.#prompt = null;
    this.#prompts.replaceChildren(...["all prompts", ...prompts].map((text) => element("option", "", text)));
    this.#prompts.selectedIndex = prompts.indexOf(this.#prompt) + 1;
  }

  /** A figure that stays is kept, so that its clip plays on. */
  #show(events, step) {
    const earlier = this.#figures;
    this.#figures = new Map();
    for (const event of events) {
      const key = JSON.stringify([event, this.#log.run, this.#log.versionOf(event.file)]);
      const figure = earlier.get(key) ?? this.#figure(event);
      setText(figure.lastChild, this.#prompt === null ? event.prompt : this.#caption(event.step));
      figure.ariaCurrent = this.#prompt !== null && event.step === step ? "step" : null;
      this.#figures.set(key, figure);
    }
    const figures = [...this.#figures.values()];
    const children = [...this.#pictures.children];
    if (figures.length !== children.length || figures.some((figure, place) => figure !== children[place])) {
      this.#pictures.replaceChildren(...figures);
    }
    this.#centre();
  }

  #centre() {
    const [row, current] = [this.#pictures, this.#pictures.querySelector("[aria-current]")];
    if (current) row.scrollLeft = current.offsetLeft + (current.offsetWidth - row.clientWidth) / 2;
  }

  #figure({ file, with_sound: video, prompt, reason }) {
    const figure = Object.assign(element("figure"), { title: reason ?? prompt });
    const content = file ? this.#media(file, video, prompt) : element("div", "framekiln-warning", reason);
    figure.append(content, element("figcaption"));
    return figure;
  }

  #media(file, video, prompt) {
    const src = fileUrl(this.#log.run, video ?? file, this.#log.versionOf(file));
    if (video) return Object.assign(element("video"), { src, controls: true, autoplay: true, loop: true, muted: true });
    const link = Object.assign(element("a"), { href: src, target: "_blank" });
    const onerror = () => link.replaceWith(element("div", "framekiln-warning", `${file} is missing or damaged.`));
    link.append(Object.assign(element("img"), { src, alt: prompt, onerror, onload: () => this.#centre() }));
    return link;
  }
}
