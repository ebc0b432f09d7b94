// Building blocks. Text only ever enters the page as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) node.append(child);
  return node;
}

export const styled = (tag, className, ...children) => element(tag, { className }, ...children);

/** Leaves an unchanged part of the page alone, so that a selection in it survives. */
export function show(parent, ...children) {
  const same = (child, index) => child.isEqualNode(parent.childNodes[index]);
  if (children.length !== parent.childNodes.length || !children.every(same)) {
    parent.replaceChildren(...children);
  }
}

export function table(headings, rows, whenEmpty) {
  if (!rows.length) return styled("p", "empty", whenEmpty);
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  const body = element("tbody", {}, rows.map((cells) => row("td", cells)));
  return element("table", {}, element("thead", {}, row("th", headings)), body);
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

export const figure = (label, value, ...details) =>
  styled("div", "figure", element("span", {}, label), element("strong", {}, value), ...details);

export const chip = (kind, text) => styled("span", `chip ${kind}`, text);

export function submitOnControlEnter(form, button) {
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) button.click();
  });
}

export const count = (number) => number.toLocaleString("en-US");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const percent = (part, whole) => (whole ? `${((100 * part) / whole).toFixed(1)}%` : "–");

export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

export function bytes(size) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), units.length - 1);
  return `${Number((size / 1024 ** power).toFixed(1))} ${units[power]}`;
}

export const sum = (list, amount) => list.reduce((total, item) => total + amount(item), 0);
