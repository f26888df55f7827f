// What the server keeps of the open workflow's nodes. The page holds nothing that a tab switch or an undo could lose.
import { api } from "../../scripts/api.js";
import { get } from "./server.js";

const RETRY_MS = 2000;

export class Results {
  workflow = null;
  loaded = false;
  #nodes = {};
  #waiting = [];
  #stage = null;
  #outdated = false;
  #reading = false;

  constructor() {
    const ifOpen = (action) => (message) => message.detail.workflow === this.workflow && action(message.detail);
    const outdate = () => (this.#outdated = true);
    api.addEventListener("framekiln.node", ifOpen(outdate));
    api.addEventListener("framekiln.stage", ifOpen((stage) => (this.#stage = stage)));
    api.addEventListener("framekiln.train", ifOpen(({ event }) => event.event === "start" && this.#endStage()));
    for (const kind of ["status", "execution_cached", "reconnected"]) api.addEventListener(kind, outdate);
  }

  /** Asks the server again if anything has happened. */
  async follow(workflow) {
    if (workflow !== this.workflow) {
      this.workflow = workflow;
      this.#become({}, false);
      this.#outdated = true;
    }
    if (!this.#outdated || this.#reading) return;
    [this.#outdated, this.#reading] = [false, true];
    const reply = await get("workflow", { id: workflow });
    this.#reading = false;
    if (!reply?.nodes) setTimeout(() => (this.#outdated = true), RETRY_MS);
    else if (workflow === this.workflow) this.#become(reply, true);
  }

  /** Of a node with these execution ids. A deleted node's id may have gone to one of another kind. */
  of(kind, ids) {
    const known = ids.filter((id) => this.#nodes[id]?.kind === kind);
    const id = known.find((each) => this.#nodes[each].status === "running") ?? known.at(-1);
    return {
      id,
      result: this.#nodes[id],
      waiting: ids.some((each) => this.#waiting.includes(each)),
      stage: this.#stage && this.#stage.node === id ? this.#stage : null,
    };
  }

  /** Whether some node of the workflow has led to the run with this id. */
  claims(runId) {
    return Object.values(this.#nodes).some(({ runs }) => Object.values(runs).some(({ id }) => id === runId));
  }

  /** A reply that is on its way may still hold it. */
  #endStage() {
    [this.#stage, this.#outdated] = [null, true];
  }

  #become({ nodes = {}, waiting = [], stage = null }, loaded) {
    [this.#nodes, this.#waiting, this.#stage, this.loaded] = [nodes, waiting, stage, loaded];
  }
}
