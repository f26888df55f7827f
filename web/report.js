// A node's report, or its error. How it ran is folded away.
import { element, setText } from "./dom.js";
import { server } from "./server.js";
import { View } from "./view.js";

const DETAILS = "How it ran:";
const HEIGHT = { least: 30, most: 240 };
const SWITCHED_OFF = { 2: "Muted.", 4: "Bypassed." };
const UNFINISHED = { running: "Running…", cancelled: "Cancelled.", stopped: "ComfyUI stopped before this node ended." };

export class Report {
  #node;
  #view = null; // A node has none until there is something to say.
  #box = element("div", "framekiln-report");
  #summary = element("div", "framekiln-summary");
  #details = element("details");
  #detailsText = element("div");

  constructor(node) {
    this.#node = node;
    this.#details.append(element("summary", "", DETAILS), this.#detailsText);
    this.#box.append(this.#summary, this.#details);
  }

  show(result) {
    if (!this.#view && !result?.text) return;
    const standIn = SWITCHED_OFF[this.#node.mode] ?? standInFor(result);
    const [summary, ...details] = `\n${standIn ?? result.text}`.split(`\n${DETAILS}\n`);
    setText(this.#summary, summary.trim());
    setText(this.#detailsText, details.join("\n"));
    this.#details.hidden = !details.length;
    this.#box.dataset.state = standIn ? "none" : result.status;
    if (!this.#view) {
      this.#view = new View(this.#node, "framekiln_report", this.#box, HEIGHT);
      this.#view.makeRoom();
    }
    this.#view.attach();
  }
}

function standInFor(result) {
  if (!result) return "No report yet.";
  if (result.status === "running" && !server.reachable) return "No connection to ComfyUI.";
  return UNFINISHED[result.status] ?? (result.text ? null : "Done.");
}
