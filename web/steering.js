// The buttons that act on the run in progress.
import { button, element, setText } from "./dom.js";
import { post } from "./server.js";

const ACTIONS = {
  save: { text: "Save now", waiting: "Saving…", title: "Writes a checkpoint after this step, and trains on." },
  preview: { text: "Preview now", waiting: "Sampling…", title: "Samples the preview prompts after this step." },
  finish: { text: "Finish here", waiting: "Finishing…", title: "Ends at this step, and the rest of the graph runs." },
};
const ANSWERS = {
  save: ({ event, checkpoint }) => event === "saved" && checkpoint,
  preview: ({ event }) => event === "preview" || event === "preview_failed",
  finish: ({ event }) => event === "end",
};

export class Steering {
  view = element("div", "framekiln-steering");
  #buttons = {};
  #answer = element("span", "framekiln-answer");
  #asked = new Map(); // Each action that waits, with the number of answers that the log held before it.
  #refusal = "";
  #log = null;
  #training = false;

  constructor() {
    for (const [action, { text, title }] of Object.entries(ACTIONS)) {
      this.#buttons[action] = button(text, title, () => this.#ask(action));
    }
    this.view.append(...Object.values(this.#buttons), this.#answer);
  }

  draw(log, training) {
    if (log !== this.#log || !training) [this.#asked, this.#refusal] = [new Map(), ""];
    [this.#log, this.#training] = [log, training];
    this.view.hidden = !training;
    if (!training) return;
    for (const [action, control] of Object.entries(this.#buttons)) {
      if (this.#answers(action) > this.#asked.get(action)) this.#asked.delete(action);
      control.disabled = this.#asked.has(action) || this.#asked.has("finish");
      setText(control, ACTIONS[action][this.#asked.has(action) ? "waiting" : "text"]);
    }
    const saved = log.events.findLast(ANSWERS.save);
    setText(this.#answer, this.#refusal || (saved ? `saved step ${saved.step}` : ""));
    this.#answer.title = saved && !this.#refusal ? `${log.run}/${saved.file}` : "";
    this.#answer.classList.toggle("framekiln-warning", Boolean(this.#refusal));
  }

  #answers(action) {
    return this.#log.events.filter(ANSWERS[action]).length;
  }

  async #ask(action) {
    this.#asked.set(action, this.#answers(action));
    this.#refusal = "";
    this.draw(this.#log, this.#training);
    const reply = await post(`run/${action}`, { id: this.#log.id });
    if (reply && !reply.error) return;
    this.#asked.delete(action);
    this.#refusal = reply?.error ?? "ComfyUI did not answer: try again.";
    this.draw(this.#log, this.#training);
  }
}
