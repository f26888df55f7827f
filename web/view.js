// An element inside a node, which makes the node tall enough for it in the classic and the Vue mode.
import { app } from "../../scripts/app.js";

const MARGIN = 20; // What the classic canvas takes from a widget's height.
const SETTLING_MS = 1000; // Vue measures a node some frames after it has grown.

export class View {
  #node;
  #element;
  #limits;
  #height;
  #grewAt = -Infinity;

  /** Between `least` and `most` pixels high, as its content needs. The rest scrolls. */
  constructor(node, name, element, limits) {
    [this.#node, this.#element, this.#limits] = [node, element, limits];
    element.tabIndex = -1;
    element.dataset.captureWheel = "true";
    this.#setHeight(limits.least);
    const options = { serialize: false, hideOnZoom: false, getMinHeight: () => this.#height + MARGIN };
    node.addDOMWidget(name, name, element, options).serialize = false; // In neither the workflow nor the prompt.
    const observer = new ResizeObserver(() => requestAnimationFrame(() => this.#measure()));
    for (const part of element.children) observer.observe(part);
  }

  /** Vue keeps a node's elements through an undo, although the node is a new one. */
  attach() {
    const [node, element] = [this.#node, this.#element];
    if (performance.now() < this.#grewAt + SETTLING_MS) hideFromUndo(node);
    if (!LiteGraph.vueNodesMode || element.isConnected || node.graph !== app.canvas.graph) return;
    const selector = `.lg-node[data-node-id="${CSS.escape(node.id)}"] .${element.classList[0]}`;
    document.querySelector(selector)?.replaceWith(element);
  }

  makeRoom() {
    const node = this.#node;
    const height = node.computeSize()[1];
    if (!LiteGraph.vueNodesMode && height > node.size[1]) node.setSize([node.size[0], height]);
    node.setDirtyCanvas(true, true);
    this.#grewAt = performance.now();
    hideFromUndo(node);
  }

  #measure() {
    const parts = [...this.#element.children].filter((part) => part.offsetHeight);
    if (!parts.length || !this.#node.graph) return;
    const style = getComputedStyle(this.#element);
    const spacing = 2 * parseFloat(style.paddingTop) + (parts.length - 1) * parseFloat(style.rowGap);
    const needs = (part) => parseFloat(getComputedStyle(part).minHeight) || part.offsetHeight + 1;
    const needed = parts.reduce((sum, part) => sum + needs(part), spacing);
    const height = Math.min(Math.max(needed, this.#limits.least), this.#limits.most);
    if (height === this.#height) return;
    this.#setHeight(height);
    this.makeRoom();
  }

  #setHeight(height) {
    this.#height = height;
    this.#element.style.minHeight = `${height}px`;
  }
}

/** Otherwise growing is a step of its own, which comes back after every undo and so blocks the steps before it. */
function hideFromUndo(node) {
  const state = app.extensionManager.workflow.activeWorkflow?.activeState;
  if (state?.id !== node.graph?.rootGraph.id) return;
  const graph = node.graph.isRootGraph ? state : state.definitions?.subgraphs?.find(({ id }) => id === node.graph.id);
  const saved = graph?.nodes.find(({ id }) => String(id) === String(node.id));
  if (saved) saved.size = [saved.size[0], node.size[1]];
}
