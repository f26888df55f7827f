// Folds a node's advanced inputs away, where the host does not.
import { app } from "../../scripts/app.js";
import { element } from "./dom.js";
import { after } from "./hooks.js";

const FEWEST_FOLDED = 2; // A button in place of one input would save nothing.
const folding = new WeakSet();

/** The host's classic canvas draws advanced inputs like any other, and leaves gaps for those that it is told to fold. */
export function foldAdvanced(node) {
  const advanced = node.widgets?.filter((widget) => widget.options?.advanced) ?? [];
  const layout = node.getLayoutWidgets;
  if (advanced.length < FEWEST_FOLDED || !layout || !node.toggleAdvanced) return;
  for (const widget of advanced) widget.advanced = true;
  node.getLayoutWidgets = () => layout.call(node).filter((widget) => !widget.advanced || node.showAdvanced);
  const options = { serialize: false, canvasOnly: true };
  const button = node.addWidget("button", "framekiln_advanced", null, () => node.toggleAdvanced(), options);
  button.serialize = false;
  const label = () => (button.label = node.showAdvanced ? "hide advanced inputs" : "show advanced inputs");
  const fit = () => {
    label();
    node.setSize([node.size[0], node.computeSize()[1]]);
  };
  after(node, "toggleAdvanced", fit);
  after(node, "onConfigure", label);
  fit();
  folding.add(node);
  foldClassicSockets(node);
}

/**
 * The host never folds a socket. Ours only go undrawn: they keep their places and numbers, by which links are saved,
 * pasted and drawn.
 */
function foldedSockets(node) {
  if (!folding.has(node) || node.showAdvanced) return [];
  const optional = node.constructor.nodeData?.input?.optional ?? {};
  return node.inputs.filter((input) => !input.widget && input.link == null && optional[input.name]?.[1]?.advanced);
}

function foldClassicSockets(node) {
  const drawSlots = node.drawSlots;
  node.drawSlots = (...args) => {
    const folded = foldedSockets(node);
    for (const socket of folded) socket.draw = () => {};
    try {
      return drawSlots.apply(node, args);
    } finally {
      for (const socket of folded) delete socket.draw;
    }
  };
}

/** Vue nodes are elements, so a style sheet hides theirs. It follows the graph that the canvas last drew. */
export function foldVueSockets() {
  const sheet = document.head.appendChild(element("style"));
  const rule = (node, socket) => {
    const key = CSS.escape(`${node.id}-in-${node.inputs.indexOf(socket)}`);
    return `.lg-slot:has([data-slot-key="${key}"]) { visibility: hidden; }`;
  };
  after(app.canvas, "onDrawForeground", () => {
    const folds = LiteGraph.vueNodesMode && !app.extensionManager.setting.get("Comfy.Node.AlwaysShowAdvancedWidgets");
    const nodes = folds ? app.canvas.graph.nodes : [];
    const rules = nodes.flatMap((node) => foldedSockets(node).map((socket) => rule(node, socket))).join("\n");
    if (sheet.textContent !== rules) sheet.textContent = rules;
  });
}
