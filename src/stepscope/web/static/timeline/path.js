/** The critical path, as an overlay. */

import { getJson } from "../api.js";
import { axisTime } from "./model.js";

/** @import { Segment } from "./types.js" */

/**
 * @param {import("./model.js").Timeline} timeline
 * @param {boolean} goesThere
 */
export async function showPath(timeline, goesThere) {
  const { traces, causes, notes } = await getJson("api/timeline/path");
  const involved = timeline.traces.filter((trace) => trace.key in traces);
  await Promise.all(involved.map((trace) => timeline.load(trace)));
  /** @type {Segment[]} */
  const segments = involved.flatMap((trace) => {
    /** @type {{ zero: string, segments: [number, number, string, number | null][] }} */
    const part = traces[trace.key];
    const zero = axisTime(trace, part.zero);
    trace.onPath = new Set(part.segments.map(([, , , event]) => event ?? -1));
    return part.segments.map(([start, duration, cause, event]) => ({
      trace,
      start: zero + start,
      duration,
      cause,
      event,
    }));
  });
  timeline.path = { segments: segments.sort((a, b) => a.start - b.start), causes, notes };
  const last = segments.at(-1);
  timeline.relist();
  if (!last || !goesThere) return;
  const busiest = involved.reduce((most, trace) => (trace.onPath.size > most.onPath.size ? trace : most));
  timeline.show([segments[0].start, last.start + last.duration], 0.02);
  timeline.openAndScrollTo(busiest);
}
