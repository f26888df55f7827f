// Sending files, folders and zips to a dataset's folder. A file is a `name`, which may have folders, and a `blob`.
import { post, routeUrl } from "../server.js";
import { askToOverwrite, counted } from "./host.js";

const AT_ONCE = 3;
const NO_ANSWER = "ComfyUI did not answer, or something on the way refuses a file of this size.";
const HINT = "What is replaced is kept in the folder .previous. To train on both, add the new files inside a folder.";

const isZip = ({ name }) => /\.zip$/i.test(name);

export const pickedFiles = (input) => [...input.files].map((blob) => ({ name: blob.webkitRelativePath || blob.name, blob }));

/** Has to be called during the event, as the browser then forgets what was dropped. */
export async function droppedFiles({ items }) {
  const dropped = [...items].filter(({ kind }) => kind === "file").map((item) => item.webkitGetAsEntry() ?? item.getAsFile());
  const files = [];
  const result = (call) => new Promise(call);
  const visit = async (entry) => {
    if (entry instanceof File) return files.push({ name: entry.name, blob: entry });
    if (entry.isFile) return files.push({ name: entry.fullPath.slice(1), blob: await result(entry.file.bind(entry)) });
    const reader = entry.createReader();
    for (let entries; (entries = await result(reader.readEntries.bind(reader))).length; ) await Promise.all(entries.map(visit));
  };
  await Promise.all(dropped.map(visit));
  return files;
}

export class Upload {
  #folder;
  #progress;
  #sent = 0;
  #total = 0;
  #requests = new Set();
  #cancelled = false;
  #receipt = { added: [], same: [], clashes: [], not_taken: {} };

  constructor(folder, progress) {
    [this.#folder, this.#progress] = [folder, progress];
  }

  cancel() {
    this.#cancelled = true;
    for (const request of this.#requests) request.abort();
  }

  /** Returns a summary, and a line for each file that was not taken. */
  async run(files) {
    const loose = await this.#planned(files.filter((file) => !isZip(file)));
    const zips = files.filter(isZip);
    this.#total = [...loose, ...zips].reduce((sum, { blob }) => sum + blob.size, 0);
    const waiting = loose.values();
    const drain = async () => {
      for (const file of waiting) this.#note(file, await this.#send(file));
    };
    await Promise.all(Array.from({ length: AT_ONCE }, drain));
    for (const zip of zips) this.#note(zip, await this.#sendZip(zip));

    const { added, same, clashes, not_taken } = this.#receipt;
    const faults = Object.entries(not_taken).map(([name, why]) => (why.includes(name) ? why : `${name}: ${why}`));
    const others = { "already there": same.length, "not replaced": clashes.length, "not taken": faults.length };
    const counts = Object.entries(others).flatMap(([what, count]) => (count ? [`, ${count.toLocaleString("en")} ${what}`] : []));
    return [`${this.#cancelled ? "Stopped. " : ""}Added ${counted(added.length, "file")}${counts.join("")}.`, faults];
  }

  async #planned(files) {
    if (!files.length) return [];
    const plan = await post("dataset/plan", { folder: this.#folder, names: files.map(({ name }) => name) });
    const refusal = plan ? plan.error : NO_ANSWER;
    Object.assign(this.#receipt.not_taken, refusal ? Object.fromEntries(files.map(({ name }) => [name, refusal])) : plan.not_taken);
    if (refusal) return [];
    const overwrite = plan.present.length > 0 && (await this.#ask(plan.present));
    if (!overwrite) this.#receipt.clashes = plan.tied;
    const [spared, present] = [new Set(this.#receipt.clashes), new Set(plan.present)];
    const taken = files.filter(({ name }) => !Object.hasOwn(plan.not_taken, name) && !spared.has(name));
    return taken.map((file) => ({ ...file, overwrite: present.has(file.name) }));
  }

  /** Only the server can see into a zip, so one that clashes is sent twice. */
  async #sendZip(zip) {
    const reply = await this.#send(zip);
    if (!reply?.clashes?.length) return reply;
    this.#total += zip.blob.size;
    return this.#send({ ...zip, overwrite: await this.#ask(reply.clashes) });
  }

  async #ask(names) {
    const message = `${this.#folder} already has ${counted(names.length, "file")} of these names. Cancel adds only the others.`;
    return Boolean(await askToOverwrite(message, names, HINT));
  }

  /** With XMLHttpRequest, as fetch does not tell how much it has sent. */
  async #send({ name, blob, overwrite }) {
    if (this.#cancelled) return null;
    const form = new FormData();
    for (const [key, value] of Object.entries({ subfolder: this.#folder, name, overwrite: overwrite ?? "" })) form.append(key, value);
    form.append("image", blob, "file");
    const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    let counted = 0;
    request.upload.onprogress = ({ loaded, total }) => {
      const sent = (blob.size * loaded) / total;
      [this.#sent, counted] = [this.#sent + sent - counted, sent];
      this.#progress(loaded === total && isZip({ name }) ? { stage: `Unpacking ${name}` } : { stage: "Uploading", done: this.#sent, total: this.#total });
    };
    this.#requests.add(request);
    await new Promise((resolve) => {
      request.onloadend = resolve;
      request.open("POST", routeUrl("dataset/upload"));
      request.send(form);
    });
    this.#requests.delete(request);
    return request.response ?? (this.#cancelled ? null : { error: NO_ANSWER });
  }

  #note({ name }, reply) {
    if (!reply) return;
    Object.assign(this.#receipt.not_taken, reply.error ? { [name]: reply.error } : reply.not_taken);
    for (const list of reply.error ? [] : ["added", "same", "clashes"]) for (const each of reply[list]) this.#receipt[list].push(each);
  }
}
