/** Hands the selection to Perfetto's UI. The trace goes from window to window, and is never uploaded. */

import { pageLink, param } from "./address.js";
import { request } from "./api.js";
import { dotted, el } from "./dom.js";
import { t } from "./words.js";

const ORIGIN = "https://ui.perfetto.dev";
const PING_EVERY_MS = 100;
const PATIENCE_MS = 20_000;

/**
 * Resolves once the window is ready for a trace.
 * @param {Window} viewer
 * @param {AbortSignal} signal
 */
async function handshake(viewer, signal) {
  const began = Date.now();
  let isReady = false;
  /** @param {MessageEvent} event */
  const listen = ({ origin, source, data }) => (isReady ||= origin === ORIGIN && source === viewer && data === "PONG");
  addEventListener("message", listen, { signal });
  while (!isReady && !signal.aborted) {
    if (viewer.closed) throw new Error(t("Perfetto's window was closed."));
    if (Date.now() - began > PATIENCE_MS) throw new Error(t("Perfetto did not answer. It needs the internet to load."));
    // The window is still blank at first, and naming an origin then is an error. PING tells nobody anything.
    viewer.postMessage("PING", "*");
    await new Promise((resolve) => setTimeout(resolve, PING_EVERY_MS));
  }
}

/** @param {Window} viewer */
async function handOver(viewer) {
  const abandon = new AbortController();
  const exported = async () =>
    (await request("api/perfetto", {}, abandon.signal)).arrayBuffer().catch(() => {
      throw new Error(t("The trace was cut off, or is too large for the browser. Choose one worker or fewer steps."));
    });
  try {
    const [buffer] = await Promise.all([exported(), handshake(viewer, abandon.signal)]);
    if (viewer.closed) throw new Error(t("Perfetto's window was closed."));
    const title = dotted("stepscope", param("run"), param("worker"));
    viewer.postMessage({ perfetto: { buffer, title } }, ORIGIN, [buffer]);
  } finally {
    abandon.abort();
  }
}

/** @returns {HTMLElement} */
export function perfettoButton() {
  const hint = t("Opens ui.perfetto.dev. The trace stays in your browser.");
  const button = el("button", { type: "button", title: hint, onclick: open }, t("Open in Perfetto"));
  const notice = el("div", { class: "card", role: "alert", hidden: true });

  /** @param {string} message */
  function explain(message) {
    const download = el("a", { href: pageLink("api/perfetto"), download: true }, t("Download the trace"));
    const close = el("button", { type: "button", onclick: () => (notice.hidden = true) }, t("Close"));
    const actions = el("div", { class: "toolbar" }, download, close);
    notice.replaceChildren(`${message} ${t("You can download the trace and open it in Perfetto yourself.")}`, actions);
    notice.hidden = false;
  }

  async function open() {
    notice.hidden = true;
    const viewer = window.open(ORIGIN);
    if (!viewer) return explain(t("The browser blocked Perfetto's window. Allow pop-ups for this page."));
    button.disabled = true;
    button.textContent = t("Opening Perfetto…");
    try {
      await handOver(viewer);
    } catch (error) {
      explain(error instanceof Error ? error.message : String(error));
    }
    button.disabled = false;
    button.textContent = t("Open in Perfetto");
  }

  return el("span", { class: "perfetto" }, button, notice);
}
