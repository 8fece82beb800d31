/** The colours of `theme.css`, for a canvas. */

const PALETTE_SIZE = 10;

/** @type {Map<string, string>} */
const known = new Map();
addEventListener("themechange", () => known.clear());

/** @param {string} name a variable, such as `--text` */
export function themed(name) {
  let value = known.get(name);
  if (value === undefined) {
    value = getComputedStyle(document.documentElement).getPropertyValue(name).trim();
    known.set(name, value);
  }
  return value;
}

/** @param {string | null | undefined} label of a kind, a family, a phase or a part of a step */
export function colour(label) {
  return themed(`--c-${label}`) || themed("--c-other");
}

/** @param {string} name */
export function hashOf(name) {
  let hash = 0;
  for (let index = 0; index < Math.min(name.length, 200); index++) hash = (hash * 31 + name.charCodeAt(index)) >>> 0;
  return hash;
}

/**
 * By its label, or by its name where the trace knows no kinds.
 * @param {Trace} trace
 * @param {string} label
 * @param {string} name
 */
export function sliceColour(trace, label, name) {
  return trace.layout?.kindless ? themed(`--c-${hashOf(name) % PALETTE_SIZE}`) : colour(label);
}
