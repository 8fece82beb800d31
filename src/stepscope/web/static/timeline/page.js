/** The timeline page: puts its parts together. */

import { param } from "../address.js";
import { getJson } from "../api.js";
import { el, iconButton } from "../dom.js";
import { perfettoButton } from "../perfetto.js";
import { count, duration } from "../units.js";
import { t } from "../words.js";
import { drawTracks } from "./draw.js";
import { showTip } from "./hover.js";
import { helpDialog, listenToKeys } from "./keys.js";
import { labels } from "./labels.js";
import { followLink, keepAddress } from "./link.js";
import { Timeline } from "./model.js";
import { drawRuler } from "./overlays.js";
import { overview } from "./overview.js";
import { panel } from "./panel.js";
import { showPath } from "./path.js";
import { listenToPointer } from "./pointer.js";
import { Search } from "./search.js";

/** @param {HTMLElement} element gets `data-drawn` after the first draw, and `aria-busy` while data is awaited */
export async function mount(element) {
  element.replaceChildren(el("p", { class: "loading" }, t("Preparing the timeline…")));
  const timeline = new Timeline(await getJson("api/timeline/traces"), param("trace"));
  const { groups, curves } = await timeline.load(timeline.reference);
  if (timeline.traces.length === 1 && !groups.length && !curves.length) {
    element.replaceChildren(el("p", { class: "loading" }, t("Nothing in this trace has a place in time.")));
    return;
  }
  const [search, help] = [new Search(timeline), helpDialog()];
  const [strip, ruler, canvas] = ["tl-overview", "tl-ruler", "tl-canvas"].map((name) => el("canvas", { class: name }));
  const filter = el("input", { type: "search", placeholder: t("Filter tracks"), "aria-label": t("Filter tracks") });
  const [names, base, spacer] = [el("div", { class: "tl-labels" }), el("div", { class: "tl-base" }), el("div")];
  const sight = el("div", { class: "tl-sight" }, names, canvas);
  const scroller = el("div", { class: "tl-scroller" }, sight, spacer);
  const head = el("div", { class: "tl-head" }, el("div", null, filter), strip, base, ruler);
  const stage = el("div", { class: "tl-stage" }, head, scroller);
  const [tip, status] = [el("div", { class: "tl-tip", hidden: true }), el("footer", { role: "status" })];
  const bar = toolbar(timeline, search, help);
  element.replaceChildren(el("div", { class: "tl" }, bar, stage, panel(timeline), status, tip, help));

  const [drawOverview, placeLabels] = [overview(strip, timeline), labels(names, timeline)];
  const hover = () => showTip(tip, canvas, timeline);
  let isFollowing = true;
  function draw() {
    const waiting = timeline.data.refresh();
    spacer.style.height = `${Math.max(timeline.listHeight - timeline.height, 0)}px`;
    if (Math.round(scroller.scrollTop) !== timeline.scroll) scroller.scrollTop = timeline.scroll;
    if (filter.value !== timeline.filter) filter.value = timeline.filter;
    drawTracks(canvas, timeline);
    base.textContent = drawRuler(ruler, timeline);
    placeLabels();
    hover();
    const notes = timeline.message || notesOf(timeline).join(" ");
    if (status.title !== notes) status.textContent = status.title = notes;
    status.classList.toggle("tl-warning", !!timeline.message);
    element.setAttribute("aria-busy", String(waiting.size > 0 || isFollowing));
    if (!waiting.has(timeline.reference)) element.dataset.drawn = "true";
    if (element.dataset.drawn) drawOverview();
  }

  function measure() {
    sight.style.height = `${scroller.clientHeight}px`;
    head.style.width = `${scroller.clientWidth}px`;
    const hasShrunk = scroller.clientHeight < timeline.height;
    Object.assign(timeline, { width: Math.max(canvas.clientWidth, 1), height: scroller.clientHeight });
    timeline.relist();
    if (hasShrunk) timeline.scrollToSelected();
  }
  measure();
  new ResizeObserver(measure).observe(scroller);
  timeline.addEventListener("frame", draw);
  timeline.addEventListener("hover", hover);
  for (const name of ["themechange", "resize"]) addEventListener(name, () => timeline.changed());
  scroller.addEventListener("scroll", () => timeline.scrollTo(scroller.scrollTop));
  filter.addEventListener("input", () => {
    Object.assign(timeline, { filter: filter.value, scroll: 0 });
    timeline.relist();
  });
  listenToPointer(timeline, { stage, canvas, ruler });
  listenToKeys(timeline, search, help);

  await followLink(timeline, search).catch(timeline.fail);
  isFollowing = false;
  keepAddress(timeline);
}

/**
 * @param {Timeline} timeline
 * @param {Search} search
 * @param {HTMLDialogElement} help
 */
function toolbar(timeline, search, help) {
  const path = el("button", { class: "tl-toggle" }, t("Critical path"));
  path.addEventListener("click", async () => {
    path.disabled = true;
    if (timeline.path) timeline.path = null;
    else await showPath(timeline, true).catch(timeline.fail);
    path.disabled = false;
    timeline.relist();
  });
  timeline.addEventListener("frame", () => path.setAttribute("aria-pressed", String(!!timeline.path)));
  const isAllOpen = () => timeline.traces.every((trace) => trace.isOpen);
  const ranks = el("button", null);
  ranks.addEventListener("click", () => {
    const opens = !isAllOpen();
    for (const trace of timeline.traces) trace.isOpen = opens;
    timeline.relist();
  });
  timeline.addEventListener("frame", () => {
    const text = isAllOpen() ? t("Collapse all") : t("Open all");
    if (ranks.textContent !== text) ranks.textContent = text;
  });
  const zoomOut = iconButton("−", t("Zoom out (S)"), () => timeline.zoom(2, timeline.width / 2));
  const zoomIn = iconButton("+", t("Zoom in (W)"), () => timeline.zoom(0.5, timeline.width / 2));
  const whole = el("button", { onclick: () => timeline.show(timeline.span("body"), 0.015) }, t("Whole trace"));
  const zoom = el("div", { class: "tl-zoom" }, zoomOut, zoomIn, whole);
  const keys = iconButton("?", t("Keys and mouse"), () => help.showModal());
  const hasRanks = timeline.traces.length > 1;
  return el("div", { class: "toolbar" }, search.element, hasRanks && ranks, zoom, path, perfettoButton(), keys);
}

/** @param {Timeline} timeline */
function notesOf({ traces, reference, path }) {
  const others = traces.filter((trace) => trace.layout && trace !== reference);
  /** @param {string} basis */
  const having = (basis) => others.filter((trace) => trace.basis === basis);
  const errors = having("collectives").map((trace) => trace.error ?? NaN);
  const aligned = errors.some(Number.isNaN)
    ? t("Clocks are aligned by a single collective, so their error is unknown.")
    : t("Clocks are aligned by the ends of collectives, to about {error}.", {
        error: duration(Math.max(...errors, 1)),
      });
  const unplaced = traces.reduce((sum, trace) => sum + (trace.layout?.unplaced ?? 0), 0);
  const notes = [
    having("start").length && t("Some clocks cannot be aligned: those traces are drawn from their own start."),
    having("own").length && t("Clocks cannot be aligned: times are as recorded, and agree only within one machine."),
    having("wall").length && t("No collective ties these traces: they follow their wall clocks, and any skew remains."),
    errors.length && aligned,
    ...(path?.notes ?? []),
    ...new Set(traces.flatMap((trace) => trace.layout?.notes ?? [])),
    unplaced && t("Events not drawn for want of a start time: {count}.", { count: count(unplaced) }),
  ].filter(Boolean);
  return notes.length
    ? notes
    : [t("W and S zoom, A and D pan. Click a slice for details, or drag for totals. Press ? for all keys.")];
}
