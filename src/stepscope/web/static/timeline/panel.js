/** The panel under the tracks: the details of a slice, or the totals of a range. */

import { getJson } from "../api.js";
import { el, errorBox } from "../dom.js";
import { count, duration, percent } from "../units.js";
import { t } from "../words.js";
import { addressOf } from "./link.js";
import { ownTime } from "./model.js";
import { sliceColour } from "./paint.js";
import { brief, exactly, named } from "./text.js";
import { homeOf } from "./tracks.js";

/**
 * @import { Timeline } from "./model.js"
 * @import { Place, Range, Selected, Trace } from "./types.js"
 * @typedef {Node | string | null | undefined | false} Content
 * @typedef {{ trace: Trace, longest: Place, calls: number, total: number, self: number, device: boolean }} Total
 */

const MOST_TOTALS = 200;

/** @param {Timeline} timeline */
export function panel(timeline) {
  const element = el("section", { class: "tl-panel", hidden: true, "aria-label": t("Selection") });
  let controller = new AbortController();
  timeline.addEventListener("selection", async () => {
    controller.abort();
    const { signal } = (controller = new AbortController());
    const { selected, range } = timeline;
    element.hidden = !selected && !range;
    element.classList.add("busy");
    try {
      const parts = selected
        ? await detailsOf(timeline, selected, signal)
        : range
          ? await totalsOf(timeline, range, signal)
          : [];
      if (!signal.aborted) element.replaceChildren(...parts);
    } catch (error) {
      if (!signal.aborted) element.replaceChildren(errorBox(error));
    }
    if (!signal.aborted) element.classList.remove("busy");
  });
  return element;
}

/**
 * @param {Trace} trace
 * @param {Place} place
 */
function swatch(trace, { label, name }) {
  const element = el("i", { class: "tl-swatch" });
  element.style.background = sliceColour(trace, label, name);
  return element;
}

/**
 * @param {Timeline} timeline
 * @param {Content[]} title
 */
function header(timeline, ...title) {
  const zoom = el(
    "button",
    { onclick: () => timeline.selectedSpan && timeline.show(timeline.selectedSpan, 0.1) },
    t("Zoom to it"),
  );
  const close = el(
    "button",
    { onclick: () => timeline.select(null), "aria-label": t("Close"), title: t("Close") },
    "×",
  );
  return el("header", null, ...title, zoom, close);
}

/**
 * @param {Timeline} timeline
 * @param {Trace} trace
 * @param {Place} place
 */
function linkTo(timeline, trace, place) {
  /** @param {MouseEvent} event */
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    timeline.goTo(trace, place);
  };
  const attributes = { class: "tl-event", href: addressOf(trace, place), title: place.name, onclick };
  return el("a", attributes, swatch(trace, place), el("span", null, named(brief(place.name))));
}

/** @param {[string, Content][]} pairs those without a value are left out */
function facts(pairs) {
  return el(
    "dl",
    null,
    ...pairs.flatMap(([name, value]) => (value ? [el("dt", null, name), el("dd", null, value)] : [])),
  );
}

/**
 * @param {Timeline} timeline
 * @param {Selected} selected
 * @param {AbortSignal} signal
 */
async function detailsOf(timeline, selected, signal) {
  const { trace } = selected;
  const details = await getJson("api/timeline/details", { trace: trace.key, id: selected.slice.id }, signal);
  /** @type {Place} */
  const slice = details.slice;
  Object.assign(selected, { details, slice });
  if (details.launch && !timeline.filter) timeline.uncover(trace, details.launch.row);
  timeline.changed();

  /** @param {Place | null | undefined} place */
  const link = (place) => place && linkTo(timeline, trace, place);
  /** @param {Place} place */
  const entry = (place) => el("li", null, link(place), el("small", null, duration(place.duration)));
  /** @type {(title: string, entries: Node[]) => Content[]} */
  const list = (title, entries) => (entries.length ? [el("h3", null, title), el("ol", null, ...entries)] : []);
  const [isEvent, home] = [!!details.kind, homeOf(trace, slice.row)];
  const { launch, launched } = details;
  const times = facts([
    [t("Duration"), isEvent && (slice.duration === null ? t("unknown") : exactly(slice.duration))],
    [t("Self time"), details.self != null && exactly(details.self)],
    [t("Start"), exactly(slice.start + trace.shift)],
    [t("Step"), details.step != null && String(details.step)],
    [t("Launched by"), launched === null && (link(launch) ?? t("unknown"))],
    [t("After launch"), launch && exactly(slice.start - launch.start)],
    [t("Device time"), launched?.count && exactly(launched.time)],
    [t("Backward of"), link(details.forward)],
    [t("Its backward"), link(details.backward)],
    [
      t("Track"),
      [timeline.traces.length > 1 && trace.title, home?.group.title, home?.band.whole].filter(Boolean).join(" · "),
    ],
    [
      t("Category"),
      [
        ...new Set([
          details.category,
          details.category.toLowerCase() !== details.kind && details.kind,
          slice.label !== details.kind && slice.label,
        ]),
      ]
        .filter(Boolean)
        .join(" · "),
    ],
    [t("In SQL"), isEvent && `id ${slice.id}, start_ns ${ownTime(trace, slice.start + trace.shift)}`],
  ]);
  const work = launched?.count ? /** @type {[Place, Place][]} */ (details.arrows).map(([, place]) => entry(place)) : [];
  if (launched?.count > work.length)
    work.push(el("li", { class: "muted" }, t("and {count} more", { count: count(launched.count - work.length) })));
  // Calls and Python frames are two trees. Each caller contains the slice, so their lengths interleave them.
  const stack = [
    ...[...(details.callers ?? []), ...(details.frames ?? [])].sort((a, b) => a.duration - b.duration).map(entry),
    .../** @type {string[]} */ (details.stack ?? []).map((line) => el("li", null, line)),
  ];
  const columns = [
    [times],
    list(t("Launched work ({count})", { count: count(launched?.count ?? 0) }), work),
    list(launch ? t("Call stack of the launch") : t("Call stack"), stack),
    details.arguments.length
      ? [
          el("h3", null, t("Arguments")),
          facts(details.arguments.map((/** @type {string[]} */ [name, value]) => [name, value || '""'])),
        ]
      : [],
  ];
  return [
    header(timeline, swatch(trace, slice), el("h2", { title: slice.name }, named(slice.name))),
    el(
      "div",
      { class: "tl-columns" },
      ...columns.filter((parts) => parts.length).map((parts) => el("div", null, ...parts)),
    ),
  ];
}

/**
 * @param {Timeline} timeline
 * @param {Range} range
 * @param {AbortSignal} signal
 */
async function totalsOf(timeline, { span: [from, to], bands }, signal) {
  const answers = await Promise.all(
    [...bands].map(async ([trace, ids]) => {
      const times = { from: Math.round(from - trace.shift), to: Math.round(to - trace.shift) };
      return {
        trace,
        ...(await getJson("api/timeline/totals", { trace: trace.key, ...times, bands: ids.join() }, signal)),
      };
    }),
  );
  /** @type {Total[]} */
  const rows = answers.flatMap(({ trace, rows }) => rows.map((/** @type {Total} */ row) => ({ ...row, trace })));
  const [calls, names] = ["calls", "names"].map((key) => answers.reduce((sum, answer) => sum + answer[key], 0));
  const holder = el("div", { class: "tl-totals" });

  /** @param {"total" | "self"} by */
  function fill(by) {
    /** @type {(text: string, key: "total" | "self", title: string) => HTMLElement} */
    const sorter = (text, key, title) =>
      el("th", { title, "aria-sort": key === by && "descending" }, el("button", { onclick: () => fill(key) }, text));
    const head = [
      ...[t("Name"), t("Where"), t("Calls")].map((text) => el("th", null, text)),
      sorter(t("Total"), "total", t("Time within the range. A call inside another of its name counts once.")),
      sorter(t("Self"), "self", t("Time within the range, less that of the calls inside.")),
      el("th", null, t("Of the range")),
    ];
    const body = rows
      .sort((a, b) => b[by] - a[by])
      .slice(0, MOST_TOTALS)
      .map((row) => {
        const where = [
          bands.size > 1 && row.trace.title,
          !row.trace.layout?.kindless && (row.device ? t("Device") : t("Host")),
        ]
          .filter(Boolean)
          .join(" · ");
        const cells = [
          where,
          count(row.calls),
          duration(row.total),
          duration(row.self),
          percent(row[by] / (to - from || 1)),
        ];
        return el(
          "tr",
          null,
          ...[linkTo(timeline, row.trace, row.longest), ...cells].map((cell) => el("td", null, cell)),
        );
      });
    const cut =
      names > body.length && t("The first {count} of {names} names.", { count: body.length, names: count(names) });
    const table = el("table", null, el("thead", null, el("tr", null, ...head)), el("tbody", null, ...body));
    holder.replaceChildren(
      body.length ? table : "",
      el("p", { class: "muted" }, body.length ? cut : t("No slices lie in this range.")),
    );
  }
  fill("self");
  const title = el(
    "h2",
    null,
    t("{duration} selected", { duration: duration(to - from) }),
    " ",
    el("small", null, t("Slices: {count}, cut to the range", { count: count(calls) })),
  );
  return [header(timeline, title), holder];
}
