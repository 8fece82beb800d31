const language = document.documentElement.dataset.language ?? "en";

/** @type {Map<string, string>} */
const catalogue = new Map(
  language === "en" ? [] : Object.entries(await (await fetch(`api/messages?lang=${language}`)).json()),
);

/**
 * A message in the page's language.
 * @param {string} text in English, with `{name}` for each value
 * @param {Record<string, string | number>} [values]
 */
export function t(text, values = {}) {
  return (catalogue.get(text) ?? text).replace(/\{(\w+)\}/g, (whole, name) => String(values[name] ?? whole));
}
