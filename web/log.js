// A run's events, from its log and from live messages. Either may overtake the other, and the log may never come.
import { api } from "../../scripts/api.js";

export class RunLog {
  run = ""; // The folder that the events' files are in.
  title = "";
  error = "";
  busy = false;
  events = [];
  #meanwhile = null; // Messages that arrive while the log is being read.
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  async read(name) {
    const meanwhile = (this.#meanwhile = []);
    let reply = {};
    try {
      if (name) reply = await (await api.fetchApi(`/framekiln/run?${new URLSearchParams({ name })}`)).json();
    } catch {
      reply = null; // What is known stays, and reconnecting asks again.
    }
    if (meanwhile !== this.#meanwhile) return;
    this.#meanwhile = null;
    if (!reply) return;
    this.#become({ title: name, ...reply });
    meanwhile.forEach((message) => this.#add(message));
    this.#onChange();
  }

  /** A start takes back the steps that were never saved. The log is read again then, as for another folder. */
  receive(message) {
    const { name, run, event } = message;
    const starts = event.event === "start";
    if (starts) this.events = event.step ? this.events.filter(({ step }) => step <= event.step) : [];
    if (starts || (run !== this.run && !this.#meanwhile)) this.read(name);
    this.#meanwhile?.push(message);
    this.#add(message);
    this.#onChange();
  }

  of(...kinds) {
    return this.events.filter(({ event }) => kinds.includes(event));
  }

  #become({ run = "", title = "", error = "", busy = false, events = [] }) {
    Object.assign(this, { run, title, error, busy, events });
  }

  #add({ name, run, event }) {
    if (run !== this.run) this.#become({ run, title: name });
    if (this.#holds(event)) return;
    this.events.push(event);
    this.busy = true;
  }

  /** Since the last start. A long log comes thinned, so a later step stands for the earlier ones. */
  #holds({ event, step, number }) {
    const since = this.events.slice(Math.max(0, this.events.findLastIndex((known) => known.event === "start")));
    const covers = (known) => (event === "step" ? known.step >= step : known.step === step && known.number === number);
    return since.some((known) => known.event === event && covers(known));
  }
}
