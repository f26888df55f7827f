// What a training node shows of its run.
import { drawCurve } from "./curve.js";
import { element, setText, shape } from "./dom.js";
import { figuresOf, isTraining, notesOf, statusOf } from "./findings.js";
import { logOf } from "./log.js";
import { Previews } from "./previews.js";
import { server } from "./server.js";
import { Steering } from "./steering.js";
import { View } from "./view.js";

const HEIGHT = { least: 230, most: 560 };
const WIDTH = 420;

export class Panel {
  #node;
  #view;
  #drawn = { log: null, key: "", notes: "" };
  #title = element("b", "framekiln-title");
  #status = element("span", "framekiln-status");
  #figures = element("div", "framekiln-figures");
  #steering = new Steering();
  #curve = shape("svg", { class: "framekiln-curve", role: "img", "aria-label": "Loss by step" });
  #notes = element("div", "framekiln-notes");
  #previews = new Previews();

  constructor(node) {
    this.#node = node;
    const [box, heading, chart] = ["panel", "row", "chart"].map((name) => element("div", `framekiln-${name}`));
    heading.append(this.#title, this.#status);
    chart.append(this.#curve);
    box.append(heading, this.#figures, this.#steering.view, chart, this.#notes, this.#previews.view);
    this.#view = new View(node, "framekiln_panel", box, HEIGHT);
    node.setSize([Math.max(node.size[0], WIDTH), node.computeSize()[1]]);
    new ResizeObserver(() => (this.#drawn.key = "")).observe(chart);
  }

  /** The node's result, unless that was under another run name. */
  own(result) {
    const name = this.#typed("run_name");
    return result && (name === undefined || result.name === name || !result.name) ? result : undefined;
  }

  /** A node that has led to no run yet shows the one of its name, unless that is another node's. */
  show(state, results) {
    const name = this.#typed("run_name") ?? state.result?.name ?? "";
    const led = state.result && Object.hasOwn(state.result.runs, name) ? state.result.runs[name] : null;
    const result = this.own(state.result);
    let log = results.loaded && name ? logOf(led ?? { run: name }) : null;
    log?.follow();
    if (!led && (result?.status === "running" || results.claims(log?.id))) log = null;

    const inputs = { steps: Number(this.#typed("steps")), hasPrompts: this.#typed("preview_prompts") !== "" };
    const about = { ...state, ...inputs, result, found: !led };
    const key = JSON.stringify([name, log?.revision, about, server.reachable, results.loaded]);
    if (log !== this.#drawn.log || key !== this.#drawn.key) {
      Object.assign(this.#drawn, { log, key });
      const known = results.loaded && (!log || log.loaded || log.events.length || result?.status === "running");
      setText(this.#title, titleOf(name, log));
      setText(this.#status, known || !server.reachable ? statusOf(log, about) : "…");
      this.#status.title = this.#status.textContent;
      this.#status.classList.toggle("framekiln-warning", result?.status === "failed");
      this.#draw(log, about);
    }
    this.#view.attach();
  }

  /** Undefined if it comes over a link, as it is then known only once the node has run. */
  #typed(name) {
    if (this.#node.inputs.some((input) => input.name === name && input.link != null)) return undefined;
    return String(this.#node.widgets.find((widget) => widget.name === name).value).trim();
  }

  #draw(log, about) {
    this.#figures.replaceChildren(
      ...(log ? figuresOf(log) : []).map(([name, value]) => {
        const cell = element("span", "", `${name} `);
        cell.append(element("b", `framekiln-${name.toLowerCase().replace(" ", "-")}`, value));
        return cell;
      }),
    );
    this.#steering.draw(log, Boolean(isTraining(log)));
    this.#drawCurve(log);
    this.#drawNotes(log ? notesOf(log, about) : []);
    this.#previews.draw(log);
  }

  #drawCurve(log) {
    const points = (kind) => log?.of(kind).map((event) => [event.step, event.loss ?? event.validation_loss]) ?? [];
    const validations = points("validation");
    drawCurve(this.#curve, {
      losses: points("step"),
      validations,
      best: validations.findLast(([step]) => step === log.best?.step),
      changes: log?.of("change").filter(({ step }) => step) ?? [],
      steps: Math.max(1, log?.events.at(-1)?.step ?? 0),
    });
  }

  #drawNotes(notes) {
    if (JSON.stringify(notes) === this.#drawn.notes) return;
    this.#drawn.notes = JSON.stringify(notes);
    this.#notes.replaceChildren(
      ...notes.map(([kind, heading, text]) => {
        const note = element("div", `framekiln-${kind}`);
        note.append(...(heading ? [element("b", "", heading), " "] : []), text);
        return note;
      }),
    );
  }
}

/** The folder's name. Where that has look-alikes for the signs that Windows forbids, they are shown as typed. */
function titleOf(name, log) {
  const folder = log?.run ?? name;
  return folder.slice(0, name.length).normalize("NFKC") === name.normalize("NFKC") ? name + folder.slice(name.length) : folder;
}
