// Adds the live panel to the training nodes. Every Framekiln node shows its report and folds its advanced inputs away.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { foldAdvanced, foldVueSockets } from "./advanced.js";
import { element } from "./dom.js";
import { after } from "./hooks.js";
import { Panel } from "./panel.js";

const TRAINERS = ["FramekilnLoraFromFolder", "FramekilnTrainLora"];
const REPORT_HEIGHT = 90;
const SELF_TEST = { kind: "FramekilnSelfTest", size: [720, 560] };
const panels = new Map();

/** The widget goes into neither the saved workflow nor the prompt. */
function addView(node, name, view, getMinHeight) {
  const widget = node.addDOMWidget(name, name, view, { serialize: false, hideOnZoom: false, getMinHeight });
  widget.serialize = false;
}

function makeRoom(node) {
  const [width, height] = node.computeSize();
  node.setSize([Math.max(node.size[0], width), Math.max(node.size[1], height)]);
  node.setDirtyCanvas(true, true);
}

function showReports(node) {
  let view;
  after(node, "onExecuted", (output) => {
    if (!output?.text) return;
    if (!view) {
      view = element("pre", "framekiln-report");
      addView(node, "framekiln_report", view, () => REPORT_HEIGHT);
      makeRoom(node);
    }
    view.textContent = output.text.join("\n");
  });
}

const runName = (node) => node.widgets.find((widget) => widget.name === "run_name");

/** A run name that comes over a link is known only once the node has run. */
function nameOf(node) {
  const linked = node.inputs.some((input) => input.name === "run_name" && input.link != null);
  return linked ? undefined : String(runName(node).value).trim();
}

function addPanel(node) {
  const panel = new Panel(() => makeRoom(node));
  const restore = () => panel.restore(nameOf(node) ?? node.properties.framekiln_run);
  addView(node, "framekiln_panel", panel.view, () => panel.height);
  node.setSize([Math.max(node.size[0], 420), node.computeSize()[1]]);
  after(node, "onAdded", () => {
    panels.set(node, { panel, restore });
    setTimeout(restore); // A loaded workflow gives the node its values after adding it.
  });
  after(node, "onRemoved", () => panels.delete(node));
  after(runName(node), "callback", restore);
}

function deliver({ detail }) {
  for (const [node, { panel }] of panels) {
    const name = nameOf(node);
    if (name === undefined ? String(detail.node).split(":").pop() === String(node.id) : name === detail.name) {
      if (name === undefined) node.properties.framekiln_run = detail.name;
      panel.receive(detail);
    }
  }
}

app.registerExtension({
  name: "framekiln",
  init() {
    const href = new URL("framekiln.css", import.meta.url).href;
    document.head.append(Object.assign(element("link"), { rel: "stylesheet", href }));
    api.addEventListener("framekiln.train", deliver);
    api.addEventListener("reconnected", () => panels.forEach(({ restore }) => restore()));
  },
  setup: foldVueSockets,
  nodeCreated(node) {
    if (!node.comfyClass?.startsWith("Framekiln")) return;
    foldAdvanced(node);
    showReports(node);
    if (node.comfyClass === SELF_TEST.kind) node.setSize([...SELF_TEST.size]);
    if (TRAINERS.includes(node.comfyClass)) addPanel(node);
  },
});
