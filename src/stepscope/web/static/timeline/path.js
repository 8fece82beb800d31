/** The critical path, as an overlay. */

import { getJson } from "../api.js";
import { axisTime } from "./model.js";

/**
 * @param {Timeline} timeline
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
    return part.segments.map(([start, length, cause, event]) => {
      return { trace, span: [zero + start, zero + start + length], cause, event };
    });
  });
  timeline.path = { segments: segments.sort((a, b) => a.span[0] - b.span[0]), causes, notes };
  const last = segments.at(-1);
  timeline.relist();
  if (!last || !goesThere) return;
  const busiest = involved.reduce((most, trace) => (trace.onPath.size > most.onPath.size ? trace : most));
  timeline.show([segments[0].span[0], last.span[1]], 0.02);
  timeline.openAndScrollTo(busiest);
}
