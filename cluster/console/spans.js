// "Where spans live": what the key's tenant has declared, joined with what the tiers hold.

import { call, listCollections } from "./api.js";
import { byId, element, show } from "./dom.js";
import { byName, count, plural, retention, shortId, sum } from "./format.js";
import { chip, chips, empty, identifier, muted, table, tagChip } from "./widgets.js";

const MAX_SHOWN = 200;
const IDS_AT_ONCE = 10_000;
const filter = byId("span-filter");
let known = null;

export const holders = ({ replicas, tiers }) => [
  ...replicas.map(({ id, spans }) => ({ tier: "device", where: id, spans })),
  ...tiers.map(({ tier, node, spans }) => ({ tier, where: node, spans })),
];

/** Without `cluster`, which takes an admin key, it knows tiers but not replicas or nodes. */
export async function loadSpans(cluster, signal) {
  const held = cluster ? holders(cluster) : [];
  const [declared, schemas, collections, documents] = await Promise.all([
    call("v1/spans", { signal }),
    call("v1/schemas?modules=true", { signal }),
    listCollections(signal),
    documentsAmong([...new Set(held.flatMap((holder) => Object.keys(holder.spans)))], signal),
  ]);
  const spans = new Map();
  const span = (id, tokens) =>
    spans.get(id) ?? spans.set(id, { id, tokens, names: [], tags: [], places: [] }).get(id);
  const declare = ({ id, tokens, resident }, name, ...tags) => {
    const found = span(id, tokens);
    found.names.push(name);
    found.tags = [...new Set([...found.tags, ...tags])];
    if (!cluster) found.places = resident.map((tier) => ({ tier, label: tier }));
  };
  for (const row of declared.data)
    declare(row, row.preview, "declared", ...retention(row));
  for (const row of documents) declare(row, `${row.collection}: ${row.name}`, "collection");
  for (const row of schemas.data) {
    for (const module of row.modules.filter(({ id }) => id))
      declare(module, `${row.name}: ${module.name}`, "schema", ...retention(row));
  }
  for (const { tier, where, spans: lengths } of held) {
    for (const [id, tokens] of Object.entries(lengths))
      span(id, tokens).places.push({ tier, label: `${tier} · ${shortId(where)}` });
  }
  // A collection may have 100,000 documents, so those that no row names share one.
  const named = Map.groupBy(documents, (row) => row.collection);
  const rest = collections.flatMap(({ name, documents: size, tokens }) => {
    const own = named.get(name) ?? [];
    if (size <= own.length) return [];
    return {
      id: "",
      tokens: tokens - sum(own, (row) => row.tokens),
      names: [`${name}: ${plural(size - own.length, own.length ? "other document" : "document")}`],
      tags: ["collection"],
      places: cluster ? [] : [{ tier: "", label: "see Collections" }],
    };
  });
  // Named ones come first, and no row moves when its span changes tier.
  const order = (a, b) =>
    !a.names.length - !b.names.length || byName(a.names[0] ?? "", b.names[0] ?? "") || byName(a.id, b.id);
  return [...rest, ...[...spans.values()].sort(order)];
}

export function showSpans(spans) {
  known = spans;
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  const matching = spans.filter((span) => words.every((word) => searchable(span).includes(word)));
  const placeChip = ({ tier, label }) => chip(tier, label);
  const rows = matching.slice(0, MAX_SHOWN).map((span) => [
    span.id ? identifier(span.id) : muted("–"),
    span.names.length
      ? span.names.map((name) => element("span", { className: "clip", title: name }, name))
      : muted("unnamed"),
    count(span.tokens),
    chips(span.tags.map(tagChip), "inline"),
    chips(span.places.map(placeChip), "not cached"),
  ]);
  const noMatch = spans.some(({ id }) => !id)
    ? "No row matches. Some documents have no row of their own: search for them under Collections."
    : "No span matches.";
  const whenEmpty = words.length ? noMatch : "No spans yet. Run a prompt in the playground.";
  const hidden = matching.length - rows.length;
  show(
    byId("spans"),
    table(["Span", "Content", "Tokens", "Source", "Held in"], rows, whenEmpty),
    hidden > 0 && empty(`${plural(hidden, "more span")}: narrow the filter.`),
  );
}

export function forgetSpans() {
  known = null;
  filter.value = "";
}

async function documentsAmong(ids, signal) {
  const found = [];
  for (let start = 0; start < ids.length; start += IDS_AT_ONCE) {
    const json = { ids: ids.slice(start, start + IDS_AT_ONCE) };
    found.push((await call("v1/documents/lookup", { method: "POST", json, signal })).data);
  }
  return found.flat();
}

/** All that its row says, and its whole id. */
const searchable = ({ id, names, tags, places }) =>
  [
    id,
    names.join(" ") || "unnamed",
    tags.join(" ") || "inline",
    places.map(({ label }) => label).join(" ") || "not cached",
  ]
    .join(" ")
    .toLowerCase();

filter.oninput = () => known && showSpans(known);
