// The loss curve, as SVG so that it stays sharp at any zoom and size.
import { shape } from "./dom.js";

const MOST_POINTS = 400;
const MARGIN = { left: 40, right: 10, top: 18, bottom: 16 };

/** Means of neighbouring points, so that a long run draws as fast as a short one. */
function thinned(points) {
  const size = Math.ceil(points.length / MOST_POINTS);
  const means = [];
  for (let start = 0; start < points.length; start += size) {
    const group = points.slice(start, start + size);
    means.push([group.at(-1)[0], group.reduce((sum, [, loss]) => sum + loss, 0) / group.length]);
  }
  return means;
}

function smoothed(points) {
  const window = Math.max(1, Math.floor(points.length / 15));
  let total = 0;
  return points.map(([step, loss], place) => {
    total += loss - (place >= window ? points[place - window][1] : 0);
    return [step, total / Math.min(place + 1, window)];
  });
}

/** Losses on other held-out data do not compare, so no line joins them. */
function stretches(validations, changes) {
  const cuts = [-1, ...changes.filter((change) => change.new_validation).map(({ step }) => step), Infinity];
  return cuts.slice(1).map((cut, place) => validations.filter(([step]) => step > cuts[place] && step <= cut));
}

/** `losses` and `validations` hold [step, loss], `best` is one of the validations, and `changes` are events. */
export function drawCurve(svg, { losses, validations, best, changes, steps }) {
  const [width, height] = [svg.clientWidth || 380, svg.clientHeight || 130];
  const training = thinned(losses);
  const values = [...training, ...validations].map(([, loss]) => loss);
  if (!values.length) return svg.replaceChildren();
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const x = (step) => MARGIN.left + (step / steps) * (width - MARGIN.left - MARGIN.right);
  const y = (loss) => MARGIN.top + ((high - loss) / (high - low || 1)) * (height - MARGIN.top - MARGIN.bottom);
  const line = (name, points) =>
    shape("polyline", { class: name, points: points.map(([step, loss]) => `${x(step)},${y(loss)}`).join(" ") });
  const dot = (name, [step, loss], r) => shape("circle", { class: name, cx: x(step), cy: y(loss), r });
  const label = (text, left, top, anchor, name = "") =>
    shape("text", { class: name, x: left, y: top, "text-anchor": anchor }, text);
  const mark = ({ step, summary }) => {
    const group = shape("g", { class: "change" });
    const flag = label("changed", x(step) + (step > steps / 2 ? -4 : 4), y(high) + 10, step > steps / 2 ? "end" : "start");
    group.append(shape("title", {}, `Step ${step}: ${summary}`), line("", [low, high].map((loss) => [step, loss])), flag);
    return group;
  };

  svg.replaceChildren(
    ...[low, (low + high) / 2, high].flatMap((loss) => [
      line("grid", [0, steps].map((step) => [step, loss])),
      label(loss.toPrecision(3), MARGIN.left - 5, y(loss) + 3, "end"),
    ]),
    label("0", x(0), height - 3, "start"),
    label(`step ${steps}`, x(steps), height - 3, "end"),
    label("training loss", x(0), 11, "start", "mean"),
    ...(validations.length ? [label("validation loss", x(0) + 75, 11, "start", "validation")] : []),
    line("loss", training),
    line("mean", smoothed(training)),
    ...stretches(validations, changes).map((points) => line("validation", points)),
    ...validations.map((point) => dot("validation", point, 2)),
    ...changes.map(mark),
    ...(best ? [dot("best", best, 5)] : []),
  );
}
