// The parts that the page's tables are made of.

import { element } from "./dom.js";
import { age, clock, count } from "./format.js";

export const note = (...text) => element("p", { class: "muted" }, text);
export const small = (...text) => element("small", {}, text);
export const styled = (kind, ...text) => element("span", { class: kind }, text);
export const tag = (text, kind) => styled(`tag ${kind ?? "muted"}`, text);
export const when = (time, now) => [clock(time), small(`${age(now - time)} ago`)];
export const transportTag = (name) => tag(name, ["local", "rdma", "tcp"].find((it) => it === name));

// It is not a <button>, whose text could not be selected.
export const aliasButton = (alias) =>
  element("span", { class: "alias", role: "button", tabindex: 0, "data-alias": alias }, alias);

/** Shows the first line of a text, such as a traceback, and the whole text on a click. */
export function folded(text) {
  const line = text.trim().split("\n")[0].slice(0, 160);
  if (line === text.trim()) return line;
  return element("details", {}, element("summary", {}, line), element("pre", {}, text));
}

/**
 * Returns a heading and a table of `listing`, which has `rows`, `matching` and `total`.
 *
 * Each of `columns` has a heading, a class, and a function from a row to its cell. `key` gives what
 * identifies a row, and `name` is what "Show more" asks for.
 */
export function titledTable({ name, title, level = "h2", extra, empty = "None.", key, columns }, listing) {
  const { rows, matching, total } = listing;
  const counted = matching < total ? `${count(matching)} of ${count(total)}` : count(total);
  const heading = element(level, {}, title, " ", total > 0 && styled("muted", counted), total > 0 && extra);
  if (!total) return [heading, note(empty)];
  if (!matching) return [heading, note(`The filter hides ${total > 1 ? `all ${count(total)}` : "the only one"}.`)];
  const head = columns.map(([text, kind]) => element("th", { class: kind }, text));
  const body = rows.map((row) =>
    element(
      "tr",
      { "data-key": JSON.stringify(key(row)) },
      columns.map(([, kind, cell]) => element("td", { class: kind }, cell(row))),
    ),
  );
  const table = element("table", {}, element("thead", {}, element("tr", {}, head)), element("tbody", {}, body));
  const more = { class: "more", "data-action": "more", "data-name": name, "data-shown": rows.length };
  return [
    heading,
    element("div", { class: "scroll" }, table),
    rows.length < matching &&
      note(`${count(rows.length)} of ${count(matching)} are listed.`, element("button", more, "Show more")),
  ];
}
