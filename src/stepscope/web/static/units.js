/** Numbers as `model/units.py` writes them. */

import { t } from "./words.js";

/**
 * @param {number} value
 * @param {string[]} units
 * @param {number} base
 */
function scaled(value, units, base) {
  let index = 0;
  for (; Math.abs(value) >= 999.5 && index < units.length - 1; index++) value /= base;
  const digits = index === 0 || Math.abs(value) >= 99.95 ? 0 : Math.abs(value) >= 9.995 ? 1 : 2;
  return `${value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })} ${units[index]}`;
}

/** @param {number | null | undefined} ns */
export function duration(ns) {
  return ns == null ? t("unknown") : ns ? scaled(ns, ["ns", "us", "ms", "s"], 1000) : "0";
}

/** @param {number | null | undefined} bytes */
export function size(bytes) {
  return bytes == null ? t("unknown") : scaled(bytes, ["B", "KiB", "MiB", "GiB", "TiB"], 1024);
}

/** @param {number | null | undefined} share */
export function percent(share) {
  return share == null ? t("unknown") : share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

/** @param {number | null | undefined} number */
export function count(number) {
  return number == null ? t("unknown") : number.toLocaleString("en");
}
