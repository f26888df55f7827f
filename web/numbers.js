// Number widgets that keep what is typed, and that say what a 0 stands for.
import { after } from "./hooks.js";

const MOST_DECIMALS = 15;

/** Without the noise that adding steps leaves, as in 0.30000000000000004. */
const tidy = (value) => Number(Number(value.toPrecision(12)).toFixed(MOST_DECIMALS));

function specOf(node, widget) {
  const { required, optional } = node.constructor.nodeData?.input ?? {};
  return required?.[widget.name] ?? optional?.[widget.name] ?? [];
}

/** The host rounds a float to the decimals of its step whatever the node asks for, so a rate of 4e-7 would become 0. */
export function keepDecimals(node) {
  for (const widget of node.widgets?.filter((each) => specOf(node, each)[0] === "FLOAT") ?? []) {
    const fewest = widget.options.precision;
    const showAll = () => {
      if (typeof widget.value !== "number") return;
      const decimals = widget.value.toLocaleString("en", { maximumFractionDigits: MOST_DECIMALS }).split(".")[1];
      widget.options.precision = Math.max(fewest, decimals?.length ?? 0);
    };
    widget.options.round = 0;
    after(widget, "callback", () => {
      if (typeof widget.value === "number") widget.value = tidy(widget.value);
      showAll();
    });
    after(node, "onConfigure", showAll);
  }
}

/** `defaults` holds what the blanks became when the node last ran. A label that the user gave stays. */
export function labelBlanks(node, defaults = {}) {
  for (const widget of node.widgets ?? []) {
    const blank = specOf(node, widget)[1]?.framekiln_blank ?? (widget.name in defaults ? 0 : undefined);
    const input = node.inputs.find(({ name }) => name === widget.name);
    if (typeof blank !== "number" || (input?.label ?? widget.name) !== widget.name) continue;
    const became = defaults[widget.name] ?? "auto";
    const meaning = typeof became === "number" ? Number(became.toPrecision(6)) : became;
    const label = widget.value === blank && input?.link == null ? `${widget.name} (${blank} = ${meaning})` : widget.name;
    if ((widget.label ?? widget.name) === label) continue;
    widget.label = label;
    node.setDirtyCanvas(true);
  }
}
