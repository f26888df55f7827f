// What a run's events say, in words: its state, its figures, and what the user should know of it.
import { server } from "./server.js";

const TO_CONTINUE = "queue again to continue";

function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${Math.round(seconds)} s`;
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

const rate = (pace) => (pace >= 1 ? `${pace.toFixed(1)} steps/s` : `${(1 / pace).toFixed(1)} s/step`);
const gigabytes = (bytes) => `${(bytes / 1e9).toFixed(1)} GB`;

export const isTraining = (log) => server.reachable && log?.training && log.of("start", "end").at(-1)?.event === "start";

/** The node's own state comes before that of the run that it last led to. */
export function statusOf(log, { result, waiting, stage, steps }) {
  const running = result?.status === "running";
  if (!server.reachable && (running || waiting || log?.training)) return "no connection to ComfyUI";
  if (running && stage) return `preparing: ${stage.stage}${stage.total > 1 ? `, ${stage.done} of ${stage.total}` : ""}`;
  if (isTraining(log)) return "training";
  if (running) return "working";
  if (waiting) return "queued";
  if (result?.status === "failed") return "failed";
  if (log?.error) return "not a usable run name";
  if (log?.gone) return "its folder is gone: queue to start anew";
  const turn = log?.of("start", "end").at(-1);
  // A run that is queued again with just the steps that it has logs nothing more.
  if (result?.status === "done" && turn && !turn.early && log.events.at(-1).step === steps) return "finished";
  if (result?.status === "cancelled" || turn?.outcome === "cancelled") return `cancelled: ${TO_CONTINUE}`;
  if (result?.status === "stopped" || turn?.event === "start") return `stopped: ${TO_CONTINUE}`;
  if (!turn) return "not started";
  return turn.early ? "finished early" : turn.outcome;
}

export function figuresOf(log) {
  const [start, last, validation] = ["start", "step", "validation"].map((kind) => log.of(kind).at(-1));
  const training = isTraining(log) && last;
  const figures = {
    step: start && `${log.events.at(-1).step} of ${start.steps}`,
    loss: last?.loss.toFixed(4),
    validation: validation?.validation_loss.toFixed(4),
    "learning rate": last?.learning_rate?.toExponential(2),
    speed: last?.steps_per_second && rate(last.steps_per_second),
    left: training && duration(last.seconds_left),
    RAM: training && gigabytes(last.ram_bytes),
    VRAM: last?.vram_bytes && gigabytes(last.vram_bytes),
  };
  return Object.entries(figures).filter(([, value]) => value);
}

/** Each as [kind, heading, text], the most pressing first. */
export function notesOf(log, { found, hasPrompts }) {
  const [skipped, change] = ["skipped", "change"].map((kind) => log.of(kind).at(-1));
  const started = log.of("start").length > 0;
  const noPreviews = started && !hasPrompts && !log.of("preview", "preview_failed").length;
  return [
    log.error && ["warning", "", log.error],
    found && started && ["found", "", "This node has not trained this run. It is shown because it has the node's run name."],
    skipped && ["warning", "", `Step ${skipped.step} was not finite: ${skipped.items.join(", ")}`],
    change && ["change", change.how === "fork" ? "Forked:" : "Changed:", change.message ?? change.summary],
    ...log.highLosses.map(({ name, reason }) => ["suspect", `High loss on ${name}:`, reason]),
    log.best && log.of("step").length > 0 && ["verdict", log.best.file ? `Best: ${log.best.file}.` : "", log.best.reason],
    noPreviews && ["hint", "No previews:", "the node has no preview prompt."],
  ].filter(Boolean);
}
