// What Train LoRA shows of a run: a function of its events, whether they come live or from its log.
import { api } from "../../scripts/api.js";
import { drawCurve } from "./curve.js";
import { element, shape } from "./dom.js";
import { RunLog } from "./log.js";

const HEIGHT = 250;
const PREVIEWS_HEIGHT = 160;
const OUTCOMES = { finished: "finished", cancelled: "cancelled: queue again to continue", failed: "failed" };

function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

const rate = (pace) => (pace >= 1 ? `${pace.toFixed(1)} steps/s` : `${(1 / pace).toFixed(1)} s/step`);
const gigabytes = (bytes) => `${(bytes / 1e9).toFixed(1)} GB`;

export class Panel {
  #log = new RunLog(() => this.#drawSoon());
  #timer = 0;
  #chosenStep = null; // Null follows the latest previews.
  #shownPreviews = [];
  #onGrowth;

  #title = element("b", "framekiln-title");
  #status = element("span", "framekiln-status");
  #figures = element("div", "framekiln-figures");
  #curve = shape("svg", { class: "framekiln-curve", role: "img", "aria-label": "Loss by step" });
  #warning = element("div", "framekiln-warning");
  #slider = Object.assign(element("input"), { type: "range", min: 0, ariaLabel: "Preview step" });
  #sliderLabel = element("span");
  #pictures = element("div", "framekiln-pictures");
  #previews = element("div", "framekiln-previews");

  view = element("div", "framekiln-panel");

  constructor(onGrowth) {
    this.#onGrowth = onGrowth;
    const [heading, chooser] = [element("div", "framekiln-row"), element("label", "framekiln-row")];
    heading.append(this.#title, this.#status);
    chooser.append(this.#sliderLabel, this.#slider);
    this.#previews.append(chooser, this.#pictures);
    this.#previews.hidden = true;
    this.view.append(heading, this.#figures, this.#curve, this.#warning, this.#previews);
    this.#slider.addEventListener("input", () => {
      const { value, max } = this.#slider;
      this.#chosenStep = value === max ? null : this.#previewSteps()[value];
      this.#drawPreviews();
    });
    new ResizeObserver(() => this.#drawSoon()).observe(this.view);
  }

  get height() {
    return HEIGHT + (this.#previews.hidden ? 0 : PREVIEWS_HEIGHT);
  }

  restore(name) {
    this.#chosenStep = null;
    this.#log.read(name);
  }

  receive(message) {
    if (message.event.event === "start") this.#chosenStep = null;
    this.#log.receive(message);
  }

  #drawSoon() {
    this.#timer ||= setTimeout(() => {
      this.#timer = 0;
      this.#draw();
    }, 200);
  }

  #draw() {
    const log = this.#log;
    const [steps, validations] = [log.of("step"), log.of("validation")];
    const [start, last, best] = [log.of("start").at(-1), steps.at(-1), validations.findLast((event) => event.best)];
    const turn = log.of("start", "end").at(-1);
    const running = turn?.event === "start" && log.busy;
    const point = (event) => [event.step, event.loss ?? event.validation_loss];

    const idle = turn ? (OUTCOMES[turn.outcome] ?? "stopped: queue again to continue") : "not started";
    this.#title.textContent = log.title;
    this.#status.title = log.error;
    this.#status.textContent = running ? "training" : log.error ? "not a usable run name" : idle;
    const figures = {
      step: start && `${log.events.at(-1).step} of ${start.steps}`,
      loss: last?.loss.toFixed(4),
      validation: validations.at(-1)?.validation_loss.toFixed(4),
      best: best && `${best.validation_loss.toFixed(4)} at step ${best.step}`,
      rate: last && rate(last.steps_per_second),
      left: running && last && duration(last.seconds_left),
      RAM: last && gigabytes(last.ram_bytes),
      VRAM: last?.vram_bytes && gigabytes(last.vram_bytes),
    };
    const cells = Object.entries(figures).filter(([, value]) => value);
    this.#figures.replaceChildren(
      ...cells.map(([name, value]) => {
        const cell = element("span", "", `${name} `);
        cell.append(element("b", `framekiln-${name.toLowerCase()}`, value));
        return cell;
      }),
    );
    const series = { losses: steps.map(point), validations: validations.map(point), best: best && point(best) };
    drawCurve(this.#curve, { ...series, steps: Math.max(1, log.events.at(-1)?.step ?? 0) });
    const skipped = log.of("skipped").at(-1);
    this.#warning.textContent = skipped ? `Step ${skipped.step} was not finite: ${skipped.items.join(", ")}` : "";
    this.#drawPreviews();
  }

  #previewSteps() {
    return [...new Set(this.#log.of("preview", "preview_failed").map(({ step }) => step))];
  }

  #drawPreviews() {
    const steps = this.#previewSteps();
    const step = steps.includes(this.#chosenStep) ? this.#chosenStep : steps.at(-1);
    const appears = this.#previews.hidden && steps.length;
    this.#previews.hidden = !steps.length;
    if (appears) this.#onGrowth();
    Object.assign(this.#slider, { max: steps.length - 1, value: steps.indexOf(step) });
    this.#sliderLabel.textContent = `previews at step ${step}`;

    const atStep = this.#log.of("preview", "preview_failed").filter((event) => event.step === step);
    const shown = [...new Map(atStep.map((event) => [event.number, event])).values()];
    if (shown.length === this.#shownPreviews.length && shown.every((event, i) => event === this.#shownPreviews[i])) return;
    this.#shownPreviews = shown;
    this.#pictures.replaceChildren(...shown.map((event) => this.#figure(event)));
  }

  #figure({ file, with_sound: video, prompt, reason }) {
    const figure = Object.assign(element("figure"), { title: reason ?? prompt });
    if (file) {
      const [folder, filename] = (video ?? file).split("/");
      // The time keeps the browser from showing an earlier run's picture of the same name.
      const query = { type: "output", subfolder: `loras/${this.#log.run}/${folder}`, filename, t: Date.now() };
      const src = api.apiURL(`/view?${new URLSearchParams(query)}`);
      const player = { src, controls: true, autoplay: true, loop: true, muted: true };
      figure.append(video ? Object.assign(element("video"), player) : Object.assign(element("img"), { src, alt: prompt }));
    } else {
      figure.append(element("div", "framekiln-warning", reason));
    }
    figure.append(element("figcaption", "", prompt));
    return figure;
  }
}
