// Numbers and messages, as people read them.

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

/** As people sort names: 2 comes before 10. */
export const byName = new Intl.Collator("en", { numeric: true }).compare;

export const shortId = (id) => (id.length > 20 ? id.slice(0, 8) : id);

/** The API's messages are clauses. */
export const sentence = (text) =>
  text.charAt(0).toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");

export const goneNotice = (name) => `The collection ${name} was deleted, or has expired.`;

/** What keeps a declared span, schema or collection, or ends it. */
export const retention = ({ pinned, expires }) =>
  [pinned && "pinned", expires && `until ${new Date(expires * 1000).toLocaleString()}`].filter(Boolean);
