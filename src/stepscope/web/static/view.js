/** Pages that the server draws: their forms, tables and charts ask it to draw them again. */

import { merged, pageLink, setParams } from "./address.js";
import { fetched } from "./api.js";
import { el, errorBox } from "./dom.js";

const TYPING_PAUSE_MS = 200;
const LEAST_DRAG_PX = 5;

/** @type {WeakMap<Element, AbortController>} */
const pending = new WeakMap();

/**
 * The server escapes all text, and the content security policy stands behind it.
 * @param {Element} element the one being replaced; a later request for it cancels this one
 * @param {import("./address.js").Params} params
 * @returns {Promise<DocumentFragment | HTMLElement | null>} null if it was cancelled
 */
async function drawn(element, params) {
  pending.get(element)?.abort();
  const controller = new AbortController();
  pending.set(element, controller);
  element.classList.add("busy");
  try {
    const address = `api/view?${merged(new URLSearchParams(location.search), params)}`;
    const template = el("template");
    template.innerHTML = await (await fetched(address, { signal: controller.signal })).text();
    return template.content;
  } catch (error) {
    return controller.signal.aborted ? null : errorBox(error);
  } finally {
    if (!controller.signal.aborted) element.classList.remove("busy");
  }
}

/**
 * @param {HTMLElement} view
 * @param {string} page
 */
export async function showView(view, page) {
  const content = await drawn(view, { page });
  if (!content) return;
  view.replaceChildren(content);
  view.dataset.shown = page;
}

/**
 * Changes the state of one table or chart, and draws it again.
 * @param {Element} inside
 * @param {import("./address.js").Params} state
 */
async function changePart(inside, state) {
  const part = /** @type {HTMLElement} */ (inside.closest("[data-part]"));
  const name = part.dataset.part;
  setParams(Object.fromEntries(Object.entries(state).map(([key, value]) => [`${name}.${key}`, value])));
  const content = await drawn(part, { page: document.getElementById("view")?.dataset.page, part: name });
  if (!content) return;
  const fresh = content instanceof HTMLElement ? null : content.firstElementChild;
  // The search box stays, with its focus and whatever has been typed since.
  const [old, replacement] = [part, fresh].map((each) => [...(each?.querySelectorAll("[data-redrawn]") ?? [])]);
  if (fresh) old.forEach((each, index) => each.replaceWith(replacement[index]));
  else old.at(-1)?.replaceChildren(content);
}

/**
 * @param {PointerEvent} down
 * @param {HTMLElement} plot
 */
function dragToZoom(down, plot) {
  const area = /** @type {Element} */ (plot.querySelector("svg")).getBoundingClientRect();
  const band = el("div", { class: "band" });
  /** @param {PointerEvent} event */
  const edges = (event) =>
    [down.clientX, event.clientX].map((x) => Math.min(Math.max(x, area.left), area.right)).sort((a, b) => a - b);
  const drag = new AbortController();
  const { signal } = drag;
  /** @param {PointerEvent} event */
  const move = (event) => {
    const [left, right] = edges(event);
    band.style.left = `${left - plot.getBoundingClientRect().left}px`;
    band.style.width = `${right - left}px`;
    plot.append(band);
  };
  /** @param {PointerEvent} event */
  const release = (event) => {
    drag.abort();
    band.remove();
    const [left, right] = edges(event);
    const length = Number(plot.dataset.length);
    // Times may be wall clocks, which a double would round.
    const [from, to] = [left, right].map(
      (x) => `${BigInt(plot.dataset.from ?? 0) + BigInt(Math.round(((x - area.left) / area.width) * length))}`,
    );
    if (right - left >= LEAST_DRAG_PX) changePart(plot, { from, to });
  };
  addEventListener("pointermove", move, { signal });
  addEventListener("pointerup", release, { signal });
}

/** @param {HTMLFormElement} form */
function submit(form) {
  const search = new URLSearchParams(pageLink("").slice(1));
  for (const [name, value] of new FormData(form)) if (value) search.append(name, String(value));
  location.assign(`?${search}`);
}

/** @param {HTMLElement} view */
export function setUpView(view) {
  view.addEventListener("click", async ({ target }) => {
    const button = target instanceof Element ? target.closest("button") : null;
    if (button?.dataset.set) changePart(button, JSON.parse(button.dataset.set));
    if (button?.id === "look") {
      await fetched("api/look", { method: "POST" }).catch((error) => view.prepend(errorBox(error)));
    }
  });
  let typing = 0;
  view.addEventListener("input", ({ target }) => {
    if (!(target instanceof HTMLInputElement && target.type === "search")) return;
    clearTimeout(typing);
    typing = setTimeout(() => changePart(target, { search: target.value, page: null }), TYPING_PAUSE_MS);
  });
  view.addEventListener("change", ({ target }) => {
    const form = target instanceof Element ? target.closest("form.options") : null;
    if (form instanceof HTMLFormElement) form.requestSubmit();
  });
  view.addEventListener("submit", (event) => {
    event.preventDefault();
    submit(/** @type {HTMLFormElement} */ (event.target));
  });
  view.addEventListener("keydown", ({ target, key, ctrlKey, metaKey }) => {
    if (target instanceof HTMLTextAreaElement && key === "Enter" && (ctrlKey || metaKey)) target.form?.requestSubmit();
  });
  view.addEventListener("pointerdown", (event) => {
    const plot = event.target instanceof Element ? event.target.closest(".zoomable") : null;
    if (plot instanceof HTMLElement && event.button === 0) dragToZoom(event, plot);
  });
}
