// Replicas, tiers, the hit rate, and which spans live where.

import { call } from "./api.js";
import { byId, bytes, chip, count, element, figure, meter, percent, plural, show, styled, sum, table } from "./dom.js";

const MAX_SPANS_SHOWN = 200;
const filter = byId("span-filter");
let spans = [];
let placesKnown = false;

const byName = new Intl.Collator("en", { numeric: true }).compare;
const short = (id) => (id.length > 20 ? id.slice(0, 8) : id);
const identifier = (id) => element("span", { className: "mono", title: id }, short(id));

export async function refresh() {
  const results = await Promise.allSettled(["v1/cluster", "v1/spans", "v1/schemas"].map((path) => call(path)));
  const [cluster, declared, schemas] = results.map((result) => result.value);
  const failure = results.find((result) => result.reason)?.reason;
  const notice = byId("cluster-notice");
  notice.hidden = !failure;
  notice.textContent =
    failure?.code === "admin_key_required" ? "Replicas and tiers are shown only with an admin key." : failure?.message;

  placesKnown = Boolean(cluster);
  byId("cluster-wide").hidden = !cluster;
  spans = gatherSpans(cluster, declared?.data ?? [], schemas?.data ?? []);
  if (cluster) {
    show(byId("figures"), ...figures(cluster).map((tile) => styled("div", "card", tile)));
    show(byId("replicas"), replicaTable(cluster));
    show(byId("tiers"), tierTable(cluster.tiers));
  }
  showSpans();
}

function figures({ cache, replicas, routing, model }) {
  const { hit_tokens: hits, queried_tokens: queried } = cache;
  const shares = Object.entries(hits).map(([tier, tokens]) => `${tier} ${percent(tokens, queried)}`);
  const reasons = Object.entries(routing).map(([reason, times]) => `${reason} ${count(times)}`);
  const detail = (text) => element("span", {}, text);
  return [
    figure("Token hit rate", percent(sum(Object.values(hits), Number), queried), meter(hits, queried, shares.join(" · "))),
    figure(
      "Running requests",
      count(sum(replicas, (replica) => replica.running)),
      detail(`${count(sum(replicas, (replica) => replica.waiting))} waiting`),
      detail(reasons.length ? `Routed by ${reasons.join(" · ")}` : ""),
    ),
    figure("Replicas", count(replicas.length), detail(`${model.device} · ${model.dtype} · context of ${count(model.max_model_len)}`)),
    figure("Cached spans", count(spans.filter((span) => span.places.length).length), detail(`${bytes(model.kv_bytes_per_token)} of KV a token`)),
  ];
}

function replicaTable({ replicas, model }) {
  const size = (pages) => bytes(pages * model.page_size * model.kv_bytes_per_token);
  const rows = replicas.map(({ pages, ...replica }) => [
    identifier(replica.id),
    identifier(replica.node),
    meter(
      { computed: pages.in_use, cached: pages.cached },
      pages.total,
      `${size(pages.in_use)} in use and ${size(pages.cached)} cached, of ${size(pages.total)}`,
    ),
    ...[replica.running, replica.waiting, replica.queued_tokens, Object.keys(replica.spans).length].map(count),
  ]);
  const headings = ["Replica", "Node", "Device cache", "Running", "Waiting", "Queued tokens", "Spans"];
  return table(headings, rows, "No replica is running.");
}

function tierTable(tiers) {
  const rows = tiers.map((tier) => [
    chip(tier.tier, tier.tier),
    identifier(tier.node),
    meter(
      { anchor: tier.pinned_bytes, [tier.tier]: tier.used_bytes - tier.pinned_bytes },
      tier.capacity_bytes,
      `${bytes(tier.used_bytes)} of ${bytes(tier.capacity_bytes)}` + (tier.pinned_bytes ? `, ${bytes(tier.pinned_bytes)} pinned` : ""),
    ),
    ...[tier.entries, tier.hits, tier.evictions].map(count),
    styled("span", tier.errors ? "failed" : "", count(tier.errors) + (tier.failing ? ", stalled" : "")),
  ]);
  const headings = ["Tier", "Node", "Occupancy", "Entries", "Hits", "Evictions", "Errors"];
  return table(headings, rows, "No host or disk tier is running.");
}

function gatherSpans(cluster, declared, schemas) {
  const found = new Map();
  const span = (id) => found.get(id) ?? found.set(id, { id, label: "", tags: [], places: [] }).get(id);
  const keeping = (row) => [row.pinned && "pinned", row.expires && `until ${new Date(row.expires * 1000).toLocaleString()}`];
  for (const row of declared) {
    Object.assign(span(row.id), { label: row.preview, tokens: row.tokens });
    span(row.id).tags.push(row.discovered ? "discovered" : "declared", ...keeping(row));
  }
  for (const row of schemas) {
    for (const [index, id] of row.spans.entries()) {
      span(id).label ||= `${row.name}, part ${index + 1}`;
      span(id).tags.push(`schema ${row.name}`, ...keeping(row));
    }
  }
  const holders = [
    ...(cluster?.replicas ?? []).map((replica) => ["device", replica.id, replica.spans]),
    ...(cluster?.tiers ?? []).map((tier) => [tier.tier, tier.node, tier.spans]),
  ];
  for (const [tier, where, held] of holders) {
    for (const [id, tokens] of Object.entries(held)) {
      span(id).tokens ??= tokens;
      span(id).places.push({ tier, where });
    }
  }
  // Labelled ones come first, and no row moves when its span changes tier.
  const order = (a, b) => !a.label - !b.label || byName(a.label, b.label) || byName(a.id, b.id);
  return [...found.values()].sort(order);
}

function showSpans() {
  const wanted = filter.value.trim().toLowerCase();
  const matching = spans.filter((span) => [span.id, span.label, ...span.tags.filter(Boolean)].join(" ").toLowerCase().includes(wanted));
  const rows = matching.slice(0, MAX_SPANS_SHOWN).map((span) => {
    const tags = [...new Set(span.tags.filter(Boolean))].map((tag) => chip("clip", tag));
    const places = span.places.map(({ tier, where }) => chip(tier, `${tier} · ${short(where)}`));
    return [
      identifier(span.id),
      styled("span", "clip", span.label),
      span.tokens === undefined ? "" : count(span.tokens),
      tags.length ? styled("div", "chips", tags) : styled("span", "muted", "inline"),
      places.length ? styled("div", "chips", places) : styled("span", "muted", placesKnown ? "not cached" : "–"),
    ];
  });
  const whenEmpty = wanted ? "No span matches." : "No spans yet. Run a prompt in the playground.";
  const hidden = matching.length - rows.length;
  const more = hidden ? [styled("p", "empty", `${plural(hidden, "more span")}: narrow the filter.`)] : [];
  show(byId("spans"), table(["Span", "Content", "Tokens", "Source", "Held in"], rows, whenEmpty), ...more);
}

filter.oninput = showSpans;
