// The Cluster screen: the hit rate, ingresses, replicas and tiers.

import { call } from "./api.js";
import { byId, show, styled } from "./dom.js";
import { Feed } from "./feed.js";
import { bytes, count, percent, sum } from "./format.js";
import { forgetSpans, holders, loadSpans, showSpans } from "./spans.js";
import { detail, figure, identifier, meter, table, tierChip } from "./widgets.js";

const panes = ["figures", "replicas", "tiers", "spans"].map(byId);
const feed = new Feed({ load, draw, panes, notice: byId("cluster-notice") });

export const refresh = () => feed.refresh();

export function reset() {
  feed.reset();
  forgetSpans();
  showClusterWide(true);
}

async function load(signal) {
  const cluster = await call("v1/cluster", { signal }).catch((error) => {
    if (error.code !== "admin_key_required") throw error;
  });
  return { cluster, spans: await loadSpans(cluster, signal) };
}

function draw({ cluster, spans }) {
  showClusterWide(Boolean(cluster));
  showSpans(spans);
  if (!cluster) return;
  const cards = figures(cluster).map((tile) => styled("div", "card", tile));
  show(byId("figures"), cards);
  show(byId("replicas"), replicaTable(cluster));
  show(byId("tiers"), tierTable(cluster.tiers));
}

function showClusterWide(allowed) {
  byId("cluster-wide").hidden = !allowed;
  byId("cluster-limited").hidden = allowed;
}

function figures(cluster) {
  const { cache, ingresses, replicas, routing, model } = cluster;
  const { hit_tokens: hits, queried_tokens: queried } = cache;
  const shares = Object.entries(hits).map(([tier, tokens]) => `${tier} ${percent(tokens, queried)}`);
  const reasons = Object.entries(routing).map(([reason, times]) => `${reason} ${count(times)}`);
  const held = new Set(holders(cluster).flatMap((holder) => Object.keys(holder.spans)));
  const hitRate = percent(sum(Object.values(hits), Number), queried);
  const setup = `${model.device} · ${model.dtype} · context of ${count(model.max_model_len)}`;
  return [
    figure("Token hit rate", hitRate, meter(hits, queried, shares.join(" · "))),
    figure(
      "Running requests",
      count(sum(replicas, (replica) => replica.running)),
      detail(`${count(sum(replicas, (replica) => replica.waiting))} waiting`),
      detail(reasons.length ? `Routed by ${reasons.join(" · ")}` : ""),
      routing.fallback ? styled("span", "failed", "The routing policy failed: see the log") : "",
    ),
    figure("Ingresses", count(ingresses.length), ...ingresses.map(ingressLine)),
    figure("Replicas", count(replicas.length), detail(setup)),
    figure("Cached spans", count(held.size), detail(`${bytes(model.kv_bytes_per_token)} of KV a token`)),
  ];
}

const ingressLine = ({ host, pid, reconciler, answering }) =>
  detail([host, `pid ${pid}`, reconciler && "reconciler", answering && "this one"].filter(Boolean).join(" · "));

const POOLS = { pages: "", thin_pages: "Thin pages: ", state_slots: "Running states: " };

function poolMeter([name, unit], replica) {
  const { in_use: used, cached, total } = replica[name];
  const size = (units) => bytes(units * unit);
  const held = name === "state_slots" ? "" : ` and ${size(cached)} cached,`;
  const caption = `${POOLS[name]}${size(used)} in use${held} of ${size(total)}`;
  return meter({ computed: used, cached }, total, caption);
}

function replicaTable({ replicas, model }) {
  const rows = replicas.map((replica) => [
    identifier(replica.id),
    identifier(replica.node),
    styled("div", "", Object.entries(model.unit_bytes).map((pool) => poolMeter(pool, replica))),
    eviction(replica.eviction),
    ...[replica.running, replica.waiting, replica.queued_tokens].map(count),
    count(Object.keys(replica.spans).length),
  ]);
  const counts = ["Running", "Waiting", "Queued tokens", "Spans"];
  const headings = ["Replica", "Node", "Device cache", "Policy", ...counts];
  return table(headings, rows, "No replica is running.");
}

function tierTable(tiers) {
  const rows = tiers.map((tier) => [
    tierChip(tier.tier),
    identifier(tier.node),
    meter(
      { anchor: tier.pinned_bytes, [tier.tier]: tier.used_bytes - tier.pinned_bytes },
      tier.capacity_bytes,
      `${bytes(tier.used_bytes)} of ${bytes(tier.capacity_bytes)}` +
        (tier.pinned_bytes ? `, ${bytes(tier.pinned_bytes)} pinned` : ""),
    ),
    eviction(tier.eviction),
    ...[tier.entries, tier.hits, tier.evictions].map(count),
    styled("span", tier.errors ? "failed" : "", count(tier.errors) + (tier.failing ? ", stalled" : "")),
  ]);
  const headings = ["Tier", "Node", "Occupancy", "Policy", "Entries", "Hits", "Evictions", "Errors"];
  return table(headings, rows, "No host or disk tier is running.");
}

const eviction = ({ policy, configured, error }) =>
  error ? styled("span", "failed", `${policy}, in place of ${configured}: ${error}`) : policy;
