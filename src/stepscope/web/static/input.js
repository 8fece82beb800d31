/** Drags and typing, for every page. */

/** @typedef {{ move: (point: Point) => void, end?: (hasMoved: boolean) => void }} Gesture */

const STILL = 4; // pixels within which a drag is a click
const PAUSE_MS = 200;

/**
 * @param {Element} element
 * @param {MouseEvent} event
 */
export function pointOf(element, { clientX, clientY }) {
  const { left, top } = element.getBoundingClientRect();
  return { x: clientX - left, y: clientY - top };
}

/**
 * @param {HTMLElement} element
 * @param {(start: Point, event: PointerEvent) => Gesture} begin
 */
export function onDrag(element, begin) {
  element.addEventListener("pointerdown", (down) => {
    if (down.button > 1) return;
    const gesture = begin(pointOf(element, down), down);
    const listening = new AbortController();
    let hasMoved = false;
    element.setPointerCapture(down.pointerId);
    /** @param {PointerEvent} event */
    const move = (event) => {
      hasMoved ||= Math.hypot(event.clientX - down.clientX, event.clientY - down.clientY) > STILL;
      if (hasMoved) gesture.move(pointOf(element, event));
    };
    /** @param {PointerEvent} event */
    const end = ({ type }) => {
      listening.abort();
      gesture.end?.(hasMoved || type === "pointercancel");
    };
    element.addEventListener("pointermove", move, listening);
    element.addEventListener("pointerup", end, listening);
    element.addEventListener("pointercancel", end, listening);
  });
}

/** @param {(value?: any) => unknown} action runs for the last of a burst of calls, after a pause */
export function debounced(action) {
  let timer = 0;
  return (/** @type {unknown} */ value = null) => {
    clearTimeout(timer);
    timer = setTimeout(action, PAUSE_MS, value);
  };
}
