// Which workflow is open, and which workflow a job belongs to. Node ids repeat in every one.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { after } from "./hooks.js";

const NO_ID = "00000000-0000-0000-0000-000000000000";
const NO_NODE = "-2";
const workflowOfJob = new Map();

export const isOurs = (kind) => Boolean(kind?.startsWith("Framekiln"));
export const openWorkflow = () => app.rootGraph.id;

/** Each node with its ids in a job: one for every instance of the subgraph that holds it. */
export function executionIds(graph = app.rootGraph, prefix = "", found = new Map()) {
  for (const node of graph.nodes) {
    found.set(node, [...(found.get(node) ?? []), `${prefix}${node.id}`]);
    if (node.subgraph) executionIds(node.subgraph, `${prefix}${node.id}:`, found);
  }
  return found;
}

/** The host leaves an imported API graph without an id, and gives a second tab of one file the id of the first. */
export function keepIdsApart() {
  after(app.rootGraph, "clear", () => {
    if (app.rootGraph.id === NO_ID) app.rootGraph.id = LiteGraph.uuidv4();
  });
  const load = app.loadGraphData;
  app.loadGraphData = (data, clean, restoreView, tab, ...rest) => {
    const copy = opensASecondTab(data, tab) ? { ...data, id: LiteGraph.uuidv4() } : data;
    return load.call(app, copy, clean, restoreView, tab, ...rest);
  };
}

/** `tab` is an open workflow when the user switches or undoes, and otherwise a file's name or nothing. */
function opensASecondTab(data, tab) {
  if (!data?.id || (tab && typeof tab === "object") || !JSON.stringify(data).includes('"Framekiln')) return false;
  const { openWorkflows, activeWorkflow } = app.extensionManager.workflow;
  const reloads = (open) => open.path === activeWorkflow?.path && open.filename === tab?.replace(/\.json$/, "");
  return openWorkflows.some((open) => open.activeState?.id === data.id && !reloads(open));
}

/**
 * The host draws a job's pictures on whichever node of the open tab has the id. It keeps them for the job's own tab by
 * `node`, and draws by `display_node`. This has to listen before the host does.
 */
export function keepPicturesInTheirTab() {
  api.addEventListener("executed", ({ detail }) => {
    const workflow = workflowOfJob.get(detail.prompt_id);
    if (workflow && workflow !== openWorkflow()) detail.display_node = NO_NODE;
  });
  api.addEventListener("framekiln.node", ({ detail }) => workflowOfJob.set(detail.prompt_id, detail.workflow));
  const queue = api.queuePrompt;
  api.queuePrompt = async (number, job, ...rest) => {
    const reply = await queue.call(api, number, job, ...rest);
    const usesOurs = Object.values(job.output).some((node) => isOurs(node.class_type));
    if (usesOurs) workflowOfJob.set(reply.prompt_id, job.workflow?.id);
    return reply;
  };
}

/** Gives a node the pictures of its last result, which the host forgets on a reload. */
export function restorePictures(id, images) {
  api.dispatchCustomEvent("executed", { node: id, display_node: id, output: { images } });
}
