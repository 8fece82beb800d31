import { pageLink } from "./address.js";
import { errorBox } from "./dom.js";
import { t } from "./words.js";

/** @type {WeakMap<Element, AbortController>} */
const pending = new WeakMap();

/**
 * Throws the server's own words if it refuses.
 * @param {string} address
 * @param {RequestInit} [init]
 */
export async function fetched(address, init) {
  const response = await fetch(address, init).catch((error) => {
    throw error.name === "AbortError" ? error : new Error(t("The server does not answer. Is stepscope serve running?"));
  });
  if (response.ok) return response;
  const isJson = response.headers.get("content-type")?.startsWith("application/json");
  throw new Error(isJson ? (await response.json()).error : await response.text());
}

/**
 * Asks about the selection in the page's address.
 * @param {string} path
 * @param {import("./address.js").Params} [params]
 * @param {AbortSignal} [signal]
 */
export function request(path, params = {}, signal) {
  return fetched(pageLink(path, params), { signal });
}

/**
 * @param {string} path
 * @param {import("./address.js").Params} [params]
 * @param {AbortSignal} [signal]
 * @returns {Promise<any>}
 */
export async function getJson(path, params, signal) {
  return (await request(path, params, signal)).json();
}

/**
 * Marks an element as busy while its new content loads. A later load for it cancels this one.
 * @template Value
 * @param {Element} element
 * @param {(signal: AbortSignal) => Promise<Value>} load
 * @returns {Promise<Value | HTMLElement | null>} an error box if it failed, and null if it was cancelled
 */
export async function loadFor(element, load) {
  pending.get(element)?.abort();
  const controller = new AbortController();
  pending.set(element, controller);
  element.classList.add("busy");
  const outcome = await load(controller.signal).catch(errorBox);
  if (controller.signal.aborted) return null;
  element.classList.remove("busy");
  return outcome;
}
