/** What lies under the pointer: its tooltip, and what a click on it does. */

import { getJson } from "../api.js";
import { el } from "../dom.js";
import { count, duration } from "../units.js";
import { t } from "../words.js";
import { lineOfCurve } from "./data.js";
import { firstAbove } from "./paint.js";
import { level, named, stepTitle } from "./text.js";
import { PADDING, ROW, rowAt } from "./tracks.js";

/**
 * @import { Data } from "./data.js"
 * @import { Timeline } from "./model.js"
 * @import { Item, Span } from "./types.js"
 * @typedef {{ title: string, detail: string, span?: Span, choose?: () => void }} Target
 */

const REACH = 4; // pixels

/**
 * @param {Timeline} timeline
 * @param {Data} data
 * @param {{ x: number, y: number }} point
 * @returns {Target | undefined}
 */
export function targetAt(timeline, data, { x, y }) {
  const item = timeline.itemAt(y);
  const time = timeline.time(x);
  if (item?.type === "trace") return stepAt(timeline, item, time);
  if (item?.type === "path") return segmentAt(timeline, time);
  if (!item?.band) return;
  const { band, trace } = item;
  const depth = Math.min(Math.max(Math.floor((y - timeline.y(item) - PADDING) / ROW), 0), item.levels - 1);
  const row = band.curve ? lineOfCurve(band.first) : rowAt(band, depth);
  const line = data.get(trace, row);
  if (!line) return;
  const { chunk, first, end } = line;
  const within = time - trace.shift - chunk.from;
  if (band.curve) {
    const bucket = Math.floor(within / chunk.bucket);
    const value = bucket >= 0 && bucket < chunk.buckets ? chunk.levels[first + bucket] : NaN;
    return Number.isNaN(value) ? undefined : { title: band.title, detail: level(band.curve, value) };
  }
  const next = first + firstAbove(end - first, (place) => chunk.start[first + place], within);
  const before = next > first ? within - chunk.start[next - 1] - (chunk.duration[next - 1] || 0) : Infinity;
  const after = next < end ? chunk.start[next] - within : Infinity;
  if (Math.min(before, after) * timeline.scale > REACH) return;
  const at = before <= after ? next - 1 : next;
  const slice = {
    id: chunk.id[at],
    name: chunk.names[chunk.name[at]],
    label: chunk.labels[chunk.label[at]],
    row,
    start: chunk.from + chunk.start[at],
    duration: Number.isNaN(chunk.duration[at]) ? null : chunk.duration[at],
  };
  const length = slice.label === "instant" ? t("Instant") : duration(slice.duration);
  const among = chunk.count[at] > 1 ? t("the longest of {count} here", { count: count(chunk.count[at]) }) : "";
  return {
    title: named(slice.name),
    detail: among ? `${length} · ${among}` : length,
    span: [slice.start + trace.shift, slice.start + trace.shift + (slice.duration ?? 0)],
    choose: () => timeline.select({ trace, slice }),
  };
}

/**
 * @param {Timeline} timeline
 * @param {Item} item
 * @param {number} time
 * @returns {Target | undefined}
 */
function stepAt(timeline, { trace }, time) {
  const steps = trace.layout?.steps;
  const place = steps ? firstAbove(steps.end.length, (place) => steps.end[place], time - trace.shift) : 0;
  if (!steps || !(steps.start[place] <= time - trace.shift)) return;
  /** @type {Span} */
  const span = [steps.start[place] + trace.shift, steps.end[place] + trace.shift];
  const choose = () => timeline.select(null, { span, bands: new Map([[trace, []]]) });
  return { title: stepTitle(steps, place), detail: duration(span[1] - span[0]), span, choose };
}

/**
 * @param {Timeline} timeline
 * @param {number} time
 * @returns {Target | undefined}
 */
function segmentAt(timeline, time) {
  if (!timeline.path) return;
  const { segments, causes } = timeline.path;
  const segment = segments[firstAbove(segments.length, (place) => segments[place].start, time) - 1];
  if (!segment || time > segment.start + segment.duration) return;
  const { trace, event } = segment;
  /** @type {Span} */
  const span = [segment.start, segment.start + segment.duration];
  const choose = () => {
    if (event === null) return timeline.select(null, { span, bands: new Map([[trace, []]]) });
    getJson("api/timeline/slices", { trace: trace.key, ids: event }).then(
      ([slice]) => timeline.goTo(trace, slice),
      timeline.fail,
    );
  };
  return { title: causes[segment.cause], detail: `${duration(segment.duration)} · ${trace.title}`, span, choose };
}

/**
 * @param {HTMLElement} tip
 * @param {HTMLCanvasElement} canvas
 * @param {Timeline} timeline
 * @param {Data} data
 */
export function showTip(tip, canvas, timeline, data) {
  const { pointer } = timeline;
  const target = pointer && targetAt(timeline, data, pointer);
  tip.hidden = !target;
  canvas.style.cursor = target?.choose ? "pointer" : "";
  if (!pointer || !target) return;
  tip.replaceChildren(el("b", null, target.title), el("span", null, target.detail));
  const box = canvas.getBoundingClientRect();
  const [x, y] = [box.left + pointer.x, box.top + pointer.y];
  tip.style.left = `${Math.max(Math.min(x + 12, innerWidth - tip.offsetWidth - 8), 0)}px`;
  tip.style.top = `${y + 18 + tip.offsetHeight > innerHeight ? y - 10 - tip.offsetHeight : y + 18}px`;
}
