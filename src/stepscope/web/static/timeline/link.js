/** The timeline in the page's address: following a link into it, and keeping the address current. */

import { param, setParams } from "../address.js";
import { getJson } from "../api.js";
import { debounced } from "../input.js";
import { t } from "../words.js";
import { axisTime, ownTime } from "./model.js";
import { showPath } from "./path.js";

/** @param {string | null | undefined} text */
function numbers(text, separator = ",") {
  return (text ?? "")
    .split(separator)
    .filter((part) => /^\d{1,9}$/.test(part))
    .map(Number);
}

/**
 * @param {Trace} trace
 * @param {(string | null)[]} texts
 * @returns {Span | undefined}
 */
function spanFrom(trace, texts) {
  if (texts.length !== 2 || !texts.every((text) => /^-?\d{1,19}$/.test(text ?? ""))) return;
  const [from, to] = texts.map((text) => axisTime(trace, text ?? ""));
  return from <= to ? [from, to] : undefined;
}

/**
 * Sets the view at once, and then does whatever else the address asks. A view that it gives is never moved.
 * @param {Timeline} timeline whose reference is loaded
 * @param {import("./search.js").Search} search
 */
export async function followLink(timeline, search) {
  const trace = timeline.reference;
  const { steps, focus } = await timeline.load(trace);
  // Ids and times mean nothing in another trace.
  const isLost = !!param("trace") && param("trace") !== trace.key;
  const step = steps.number.indexOf(Number(param("step") ?? NaN));
  /** @type {Span | undefined} */
  const stepSpan = step < 0 ? undefined : [steps.start[step], steps.end[step]];
  const given = isLost ? undefined : spanFrom(trace, [param("from"), param("to")]);
  const [view, ids] = [given ?? stepSpan, isLost ? [] : numbers(param("events"))];
  const [find, range] = [param("find"), isLost ? undefined : spanFrom(trace, param("range")?.split(",") ?? [])];
  timeline.show(view ?? focus, given ? 0 : 0.015);
  timeline.openAndScrollTo(trace);

  if (ids.length) {
    trace.highlighted = new Set(ids.length > 1 ? ids : []);
    const [slice] = await getJson("api/timeline/slices", { trace: trace.key, ids: ids.slice(0, 20).join() });
    if (slice) timeline.goTo(trace, slice, true);
    else timeline.say(t("The linked event is not in this trace, or has no place in time."));
    if (given) timeline.show(given);
  } else if (range) {
    const bands = new Map();
    for (const [key, list] of (param("tracks") ?? trace.key).split(",").map((part) => part.split("-"))) {
      const owner = timeline.trace(key);
      if (owner && (await timeline.load(owner))) bands.set(owner, numbers(list, "."));
    }
    timeline.select(null, { span: range, bands });
  }
  if (find) await search.start(find, !view && !ids.length);
  if (param("critical")) await showPath(timeline, !view && !timeline.selectedSpan);
  if (isLost) timeline.say(t("The linked trace is not among those selected."));
  else if (param("step") && step < 0)
    timeline.say(t("This trace has no step {number}.", { number: param("step") ?? "" }));
}

/** @param {Timeline} timeline */
export function keepAddress(timeline) {
  function write() {
    const { selected, range, view, find, path } = timeline;
    const trace = selected?.trace ?? timeline.reference;
    const others = selected && trace.highlighted.has(selected.slice.id) ? trace.highlighted : [];
    setParams({
      trace: trace.key,
      from: ownTime(trace, view[0]),
      to: ownTime(trace, view[1]),
      events: selected && [...new Set([selected.slice.id, ...others])].join(),
      range: range?.span.map((time) => ownTime(trace, time)).join(),
      tracks: range && [...range.bands].map(([{ key }, ids]) => `${key}-${ids.join(".")}`).join(),
      find,
      critical: path && 1,
      step: null,
    });
  }
  timeline.addEventListener("frame", debounced(write)); // browsers limit how often an address may change
  timeline.changed();
}
