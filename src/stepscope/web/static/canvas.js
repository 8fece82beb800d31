/** Drawing on a canvas, for the timeline and the flame graph. */

import { themed } from "./colours.js";

export const ON_SLICE = "#11161f"; // every slice's colour is light enough for it, in both themes

/**
 * A cleared context that counts in CSS pixels, whatever the screen's density.
 * @param {HTMLCanvasElement} canvas
 */
export function cleared(canvas, fontSize = 11) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight];
  const pixels = [width, height].map((length) => Math.round(length * devicePixelRatio));
  if (canvas.width !== pixels[0] || canvas.height !== pixels[1]) [canvas.width, canvas.height] = pixels;
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  pen.clearRect(0, 0, width, height);
  pen.font = `${fontSize}px ${themed("--font")}`;
  pen.textBaseline = "middle";
  return { pen, width, height };
}

/** @param {number} x on the screen's own pixels, so that edges are sharp */
export function snapped(x) {
  return Math.round(x * devicePixelRatio) / devicePixelRatio;
}

/**
 * @param {CanvasRenderingContext2D} pen
 * @param {string} fill
 * @param {number} alpha
 * @param {[number, number, number, number]} box
 */
export function fillBox(pen, fill, alpha, ...box) {
  pen.fillStyle = fill;
  pen.globalAlpha = alpha;
  pen.fillRect(...box);
  pen.globalAlpha = 1;
}

/**
 * Writes as much of a text as fits.
 * @param {CanvasRenderingContext2D} pen
 * @param {string} text
 * @param {number} x
 * @param {number} y
 * @param {number} room
 */
export function write(pen, text, x, y, room) {
  if (room < 16) return;
  let kept = text.slice(0, Math.floor(room / 4));
  let width = pen.measureText(kept).width;
  if (width <= room && kept.length === text.length) return pen.fillText(text, x, y);
  for (; kept && width > room - 8; width = pen.measureText(kept).width) {
    kept = kept.slice(0, Math.min(kept.length - 1, (kept.length * (room - 8)) / width));
  }
  if (kept.length > 1) pen.fillText(`${kept}…`, x, y);
}

/**
 * The first place whose value is above `wanted`.
 * @param {number} size
 * @param {(place: number) => number} valueAt which never falls
 * @param {number} wanted
 */
export function firstAbove(size, valueAt, wanted) {
  let [low, high] = [0, size];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (valueAt(middle) > wanted) high = middle;
    else low = middle + 1;
  }
  return low;
}
