/** The search box. It looks in the traces that are open, one after the other. */

import { getJson } from "../api.js";
import { el, iconButton } from "../dom.js";
import { debounced } from "../input.js";
import { count } from "../units.js";
import { t } from "../words.js";

/** @typedef {{ trace: Trace, count: number, at: number, slice: Place }} Found */

const MOST_TRACES = 64;

export class Search {
  #input = el("input", {
    type: "search",
    maxlength: 2000,
    placeholder: t("Search events ( / )"),
    "aria-label": t("Search events"),
  });
  #tally = el("output", { class: "muted" });
  /** @type {Found[]} */
  #found = [];
  /** The place among all matches, or -1 before the first step. */
  #at = -1;
  #searched = "";
  /** One thing at a time, so that quick presses all count. */
  #queue = Promise.resolve();

  /** @param {Timeline} timeline */
  constructor(timeline) {
    this.timeline = timeline;
    this.#input.oninput = debounced(() => this.#enqueue(() => this.#look()));
    this.#input.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && !event.isComposing) this.step(event.shiftKey ? -1 : 1);
      if (event.key !== "Escape") return;
      event.preventDefault();
      this.#input.blur();
    });
    const previous = iconButton("‹", t("Previous match"), () => this.step(-1));
    const next = iconButton("›", t("Next match"), () => this.step(1));
    this.element = el("div", { class: "tl-search" }, this.#input, previous, next, this.#tally);
  }

  focus() {
    this.#input.focus();
    this.#input.select();
  }

  clear() {
    this.start("", false);
  }

  /**
   * @param {string} text
   * @param {boolean} goesToLongest
   */
  start(text, goesToLongest) {
    this.#input.value = text;
    return this.#enqueue(async () => {
      await this.#look();
      if (!goesToLongest || !this.#found.length) return;
      const own = this.#found.filter((each) => each.trace === this.timeline.reference);
      const [best] = own.length ? own : this.#found;
      this.#arrive(best, true);
    });
  }

  /** @param {number} by */
  step(by) {
    this.#enqueue(async () => {
      await this.#look();
      const [{ timeline }, total] = [this, this.#before(undefined)];
      if (!total) return;
      const at = (this.#at + by + total) % total;
      const owner = this.#at < 0 ? undefined : this.#found.findLast((each) => this.#before(each.trace) <= at);
      const { trace } = owner ?? this.#found[0];
      const place =
        this.#at < 0 ? { from: Math.round(timeline.view[0] - trace.shift) } : { at: at - this.#before(trace) };
      this.#arrive(await this.#ask(trace, timeline.find, place), false);
    });
  }

  /** @param {() => Promise<void>} work */
  #enqueue(work) {
    return (this.#queue = this.#queue.then(work).catch(this.timeline.fail));
  }

  /**
   * @param {Trace} trace
   * @param {string} find
   * @returns {Promise<Found>}
   */
  async #ask(trace, find, place = {}) {
    await this.timeline.load(trace);
    return { trace, ...(await getJson("api/timeline/search", { trace: trace.key, find, ...place })) };
  }

  async #look() {
    const [{ timeline }, text] = [this, this.#input.value];
    const traces = text
      ? timeline.traces.filter((trace) => trace.isOpen && !trace.hasFailed).slice(0, MOST_TRACES)
      : [];
    const searched = [text, ...traces.map((trace) => trace.key)].join();
    if (searched === this.#searched) return;
    const found = await Promise.all(traces.map((trace) => this.#ask(trace, text)));
    [this.#found, this.#at, this.#searched] = [found.filter((each) => each.count), -1, searched];
    timeline.find = text;
    timeline.changed();
    const values = { count: count(this.#before(undefined)), traces: traces.length, all: timeline.traces.length };
    const words =
      values.traces < values.all ? t("{count} found in {traces} of {all} traces", values) : t("{count} found", values);
    this.#tally.value = text ? words : "";
  }

  /** @param {Trace | undefined} trace how many matches come before its own */
  #before(trace) {
    const place = this.#found.findIndex((each) => each.trace === trace);
    return this.#found.slice(0, place < 0 ? undefined : place).reduce((sum, each) => sum + each.count, 0);
  }

  /**
   * @param {Found} found
   * @param {boolean} fits
   */
  #arrive({ trace, at, slice }, fits) {
    this.#at = this.#before(trace) + at;
    this.#tally.value = t("{place} of {count}", { place: count(this.#at + 1), count: count(this.#before(undefined)) });
    this.timeline.goTo(trace, slice, fits);
  }
}
