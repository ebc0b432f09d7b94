// The tables, meters and labels that the screens share.

import { button, element, styled } from "./dom.js";
import { sentence, shortId } from "./format.js";

export const empty = (...message) => styled("p", "empty", message);

export const muted = (text) => styled("span", "muted", text);

export const chip = (kind, text) => styled("span", `chip ${kind}`, text);

export const chips = (list, whenEmpty = "") =>
  list.length ? styled("div", "chips", list) : muted(whenEmpty);

export const tagChip = (text) => chip("", text);

export const tierChip = (tier) => chip(tier, tier);

export const detail = (text) => element("span", {}, text);

export const failure = ({ message }) => styled("span", "failed", sentence(message));

export const identifier = (id) => element("span", { className: "mono", title: id }, shortId(id));

export const figure = (label, value, ...details) =>
  styled("div", "figure", detail(label), element("strong", {}, value), details);

export function table(headings, rows, whenEmpty) {
  if (!rows.length) return empty(whenEmpty);
  const cell = (content, column) => {
    const node = element("td", {}, content);
    // In a narrow window, a row is stacked and each cell shows its own heading.
    node.dataset.heading = headings[column];
    return node;
  };
  const line = (cells) => element("tr", {}, cells);
  const head = line(headings.map((text) => element("th", {}, text)));
  const body = rows.map((cells) => line(cells.map(cell)));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, body));
}

/** `parts` maps a colour's class to an amount out of `total`. */
export function meter(parts, total, caption) {
  const segments = Object.entries(parts).map(([kind, amount]) => {
    const segment = styled("span", kind);
    segment.style.width = `${total ? (100 * amount) / total : 0}%`;
    return segment;
  });
  return styled("div", "meter", styled("div", "bar", segments), caption);
}

/** An entry of the list at a screen's side. `name` must tell it from the others. */
export const listEntry = ({ name, title, note, current, onclick }) =>
  button([styled("span", "clip", title), muted(note)], onclick, {
    name,
    title,
    ariaCurrent: String(current),
  });
