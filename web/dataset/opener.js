// The button that opens the dataset view, and what the view needs to know of its node.
import { DatasetView } from "./view.js";

const FOLDER_INPUTS = { FramekilnDataset: "source", FramekilnLoraFromFolder: "folder", FramekilnCaption: "folder" };

export function addDatasetButton(node) {
  if (!(node.comfyClass in FOLDER_INPUTS)) return;
  const open = () => new DatasetView(folderWidget(node), widgetValues(node)).open();
  const button = node.addWidget("button", "framekiln_dataset", null, open, { serialize: false });
  Object.assign(button, { serialize: false, label: "open dataset" });
}

/** Over a link, that of Caption Folder or of a text node. Null if the folder is worked out when the graph runs. */
function folderWidget(node) {
  const name = FOLDER_INPUTS[node.comfyClass];
  if (!name) return node.widgets?.length === 1 && node.inputs.every(isUnlinked) ? node.widgets[0] : null;
  const slot = node.findInputSlot(name);
  if (slot < 0 || isUnlinked(node.inputs[slot])) return node.widgets.find((widget) => widget.name === name);
  const above = node.getInputNode(slot);
  return above && above !== node ? folderWidget(above) : null;
}

const isUnlinked = (input) => input.link == null;

/** Texts for other purposes may be too long for a URL. */
function widgetValues(node) {
  const wanted = node.widgets.filter(({ name, serialize }) => serialize !== false && !/prompt|instruction/.test(name));
  return node.comfyClass === "FramekilnCaption" ? {} : Object.fromEntries(wanted.map(({ name, value }) => [name, value]));
}
