// Every Framekiln node shows its report and folds its advanced inputs away. The training nodes have a panel too.
import { app } from "../../scripts/app.js";
import { foldAdvanced, foldVueSockets } from "./advanced.js";
import { addDatasetButton } from "./dataset/opener.js";
import { element } from "./dom.js";
import { keepDecimals, labelBlanks } from "./numbers.js";
import { Panel } from "./panel.js";
import { Report } from "./report.js";
import { Results } from "./results.js";
import { executionIds, isOurs, keepIdsApart, keepPicturesInTheirTab, openWorkflow, restorePictures } from "./workflow.js";

const TRAINERS = ["FramekilnLoraFromFolder", "FramekilnTrainLora"];
const SELF_TEST = { kind: "FramekilnSelfTest", size: [720, 560] };
const REFRESH_MS = 200;

const results = new Results();
const parts = new WeakMap();

/** The host has no one event for a renamed run, a bypass, an undo and a tab switch, so the nodes are looked at in turn. */
function refresh() {
  const ours = [...executionIds()].filter(([node]) => parts.has(node));
  if (!ours.length) return;
  results.follow(openWorkflow());
  for (const [node, ids] of ours) {
    const own = parts.get(node);
    const state = results.of(node.comfyClass, ids);
    const result = own.panel ? own.panel.own(state.result) : state.result;
    own.panel?.show(state, results);
    own.report.show(result);
    labelBlanks(node, result?.defaults);
    const pictures = JSON.stringify(result?.images ?? []);
    if (result?.images.length && pictures !== own.pictures) restorePictures(state.id, result.images);
    own.pictures = pictures;
  }
}

keepPicturesInTheirTab();

app.registerExtension({
  name: "framekiln",
  init() {
    for (const sheet of ["framekiln.css", "dataset/dataset.css"]) {
      document.head.append(Object.assign(element("link"), { rel: "stylesheet", href: new URL(sheet, import.meta.url).href }));
    }
  },
  setup() {
    keepIdsApart();
    foldVueSockets();
    setInterval(refresh, REFRESH_MS);
  },
  nodeCreated(node) {
    if (!isOurs(node.comfyClass)) return;
    addDatasetButton(node);
    foldAdvanced(node);
    keepDecimals(node);
    if (node.comfyClass === SELF_TEST.kind) node.setSize([...SELF_TEST.size]);
    parts.set(node, { report: new Report(node), panel: TRAINERS.includes(node.comfyClass) ? new Panel(node) : null });
  },
});
