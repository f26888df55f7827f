// One run's events, from its log and from live messages. Either may overtake the other, and the log may never come.
import { api } from "../../scripts/api.js";
import { get } from "./server.js";

const MOST_LOGS = 16;
const logs = new Map(); // By what was asked for. They outlive their nodes, which an undo or a tab switch replaces.

/** `wanted` is a folder's name as `run`, and the run's `id` if that is known. */
export function logOf(wanted) {
  const key = JSON.stringify(wanted);
  const log = logs.get(key) ?? new RunLog(wanted);
  logs.delete(key);
  logs.set(key, log);
  if (logs.size > MOST_LOGS) logs.delete(logs.keys().next().value);
  return log;
}

api.addEventListener("framekiln.train", ({ detail }) => logs.forEach((log) => log.receive(detail)));
api.addEventListener("reconnected", () => logs.forEach((log) => log.outdate({ pictures: true })));
api.addEventListener("status", () => logs.forEach((log) => log.outdate()));

class RunLog {
  id = null;
  run = ""; // The folder that the events' files are in.
  error = "";
  gone = false;
  training = false;
  best = null;
  highLosses = [];
  events = [];
  loaded = false;
  revision = 0;
  #wanted;
  #outdated = true;
  #meanwhile = null; // Messages that arrive while the log is being read.
  #picturesSince = Date.now();
  #remade = new Map();

  constructor(wanted) {
    this.#wanted = wanted;
    [this.id, this.run] = [wanted.id ?? null, wanted.run];
  }

  outdate({ pictures = false } = {}) {
    this.#outdated = true;
    if (pictures) this.#picturesSince = Date.now();
  }

  /** Reads the log again if there is a reason to. Without a reply, what is known stays. */
  async follow() {
    if (!this.#outdated || this.#meanwhile) return;
    [this.#outdated, this.#meanwhile] = [false, []];
    const reply = await get("run", this.#wanted);
    const meanwhile = this.#meanwhile;
    this.#meanwhile = null;
    if (!reply) return;
    this.#become(reply);
    meanwhile.forEach((message) => this.#add(message));
    this.loaded = true;
  }

  receive(message) {
    const { id, run, name, event } = message;
    const byName = this.#wanted.run === run || this.run === run || (this.#wanted.run === name && !this.id);
    if (this.#wanted.id ? id !== this.id : !byName) return;
    if (!this.#wanted.id && run !== this.run) return this.outdate(); // The server knows which folder the name means.
    if (event.event === "start") this.#rewind(event.step);
    if (["start", "saved", "validation", "captions", "end"].includes(event.event)) this.outdate();
    if (event.event === "preview") this.#remade.set(event.file, Date.now());
    this.#meanwhile?.push(message);
    this.#add(message);
  }

  of(...kinds) {
    return this.events.filter(({ event }) => kinds.includes(event));
  }

  /** A preview that is made again keeps its file's name, so this keeps the browser from showing the earlier one. */
  versionOf(file) {
    return Math.max(this.#picturesSince, this.#remade.get(file) ?? 0);
  }

  /** A start takes back the steps that were never saved. */
  #rewind(first) {
    this.events = this.events.filter(({ event, step }) => step <= first && (first || event === "change"));
  }

  #become({ id = null, run = this.run, error = "", gone = false, training = false, events = [], ...verdicts }) {
    if (id !== this.id) this.#picturesSince = Date.now();
    Object.assign(this, { id, run, error, gone, training, events });
    [this.best, this.highLosses] = [verdicts.best ?? null, verdicts.high_losses ?? []];
    this.revision++;
  }

  #add({ id, run, event }) {
    if (id !== this.id || this.gone) this.#become({ id, run });
    this.training = event.event !== "end";
    if (!this.#holds(event)) this.events.push(event);
    this.revision++;
  }

  /** Since the last start, which a change comes before. A long log is thinned, so a later step stands for earlier ones. */
  #holds({ event, step, number, asked }) {
    const start = event === "change" ? 0 : this.events.findLastIndex((known) => known.event === "start");
    const same = (known) => known.step === step && known.number === number && known.asked === asked;
    const covers = (known) => known.event === event && (event === "step" ? known.step >= step : same(known));
    return this.events.findLastIndex(covers) >= Math.max(0, start);
  }
}
