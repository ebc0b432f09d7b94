"""Prometheus metrics for the whole cluster. Where vLLM has the name, it has vLLM's meaning."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from affix.cluster.catalog.peers import Peers
from affix.cluster.catalog.residency import TIERS
from affix.cluster.routing.interface import ClusterState, ReplicaState
from affix.engine.status import EngineInfo, EngineStats, Savings
from affix.kvstore.status import TierState
from affix.policies.routing.fleet import FALLBACK

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75)
_SECONDS_BUCKETS = (*_SECONDS, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640)

_Family = type[GaugeMetricFamily] | type[CounterMetricFamily]
_GAUGE, _COUNTER = GaugeMetricFamily, CounterMetricFamily

_BY_REPLICA: list[tuple[_Family, str, str, Callable[[EngineStats], float]]] = [
    (_GAUGE, "num_requests_running", "Requests in the batch.", lambda s: s.running),
    (_GAUGE, "num_requests_waiting", "Requests waiting to start.", lambda s: s.waiting),
    (_GAUGE, "queued_tokens", "Accepted prompt tokens not computed.", lambda s: s.queued_tokens),
    (
        _GAUGE,
        "kv_cache_usage_perc",
        "Share of the fullest device pool that can't be evicted; 1 is all.",
        lambda s: max(pool.in_use / pool.total for pool in s.pools.values()),
    ),
    (_COUNTER, "prompt_tokens", "Prompt tokens processed.", lambda s: s.counters.prompt_tokens),
    (_COUNTER, "generation_tokens", "Tokens generated.", lambda s: s.counters.generated_tokens),
    (
        _COUNTER,
        "prefix_cache_queries",
        "Prompt tokens looked up in the cache.",
        lambda s: s.counters.queried_tokens,
    ),
    (
        _COUNTER,
        "prefix_cache_hits",
        "Prompt tokens found in any tier, as spans or as exact prefixes.",
        lambda s: s.counters.hit_tokens.total(),
    ),
    (_COUNTER, "anchor_tokens", "Span tokens recomputed.", lambda s: s.counters.anchor_tokens),
    (_COUNTER, "encoded_spans", "Spans encoded.", lambda s: s.counters.encoded_spans),
    (
        _COUNTER,
        "spec_decode_num_draft_tokens",
        "Tokens guessed ahead.",
        lambda s: s.counters.drafted_tokens,
    ),
    (
        _COUNTER,
        "spec_decode_num_accepted_tokens",
        "Tokens guessed ahead that were right.",
        lambda s: s.counters.accepted_tokens,
    ),
    (_COUNTER, "num_preemptions", "Requests preempted.", lambda s: s.counters.preemptions),
]

_BY_POOL = {
    "pages": ("kv_pages", "Device pages."),
    "thin_pages": ("kv_thin_pages", "Device pages that lack the windowed layers."),
    "state_slots": ("recurrent_state_slots", "Slots for the states that are being computed on."),
}

_BY_TENANT: list[tuple[str, str, Callable[[Savings], float]]] = [
    ("tenant_prompt_tokens", "A tenant's prompt tokens.", lambda s: s.prompt_tokens),
    ("span_hit_tokens", "Prompt tokens read from cached spans.", lambda s: s.span_tokens),
    ("exact_prefix_hit_tokens", "Prompt tokens in a cached prefix.", lambda s: s.prefix_tokens),
    ("discoverable_tokens", "Tokens that --discover would save.", lambda s: s.discoverable_tokens),
    ("prefill_saved_seconds", "Cached tokens, at the measured prefill cost.", lambda s: s.seconds),
]

_BY_TIER: list[tuple[_Family, str, str, str]] = [
    (_GAUGE, "tier_capacity_bytes", "A tier's budget.", "capacity_bytes"),
    (_GAUGE, "tier_used_bytes", "KV that a tier holds.", "used_bytes"),
    (_GAUGE, "tier_pinned_bytes", "KV that a tier must keep.", "pinned_bytes"),
    (_GAUGE, "tier_entries", "Spans and prefix pages in a tier.", "entries"),
    (_COUNTER, "tier_hits", "Entries read from a tier.", "hits"),
    (_COUNTER, "tier_read_bytes", "KV read from a tier.", "bytes_read"),
    (_COUNTER, "tier_written_bytes", "KV written to a tier.", "bytes_written"),
    (_COUNTER, "tier_evictions", "Entries evicted from a tier.", "evictions"),
    (_COUNTER, "tier_errors", "Entries lost, damaged or not written.", "errors"),
    (_GAUGE, "tier_failing", "1 if a read or write stalled, and none has worked since.", "failing"),
]

_OF_REGISTRY = {
    "used_bytes": "What the registry's database holds.",
    "capacity_bytes": "What it may hold.",
    "full": "1 if it has next to no room for more declared text.",
}


class Metrics(Collector):
    """What the ingress observes itself, joined at each scrape with the cluster's state.

    With `peers`, what each ingress has observed is labelled with its id. A sum would seem to be
    reset whenever one of them left.
    """

    def __init__(
        self,
        model_name: str,
        info: EngineInfo,
        decisions: Callable[[], Mapping[str, int]],
        peers: Peers | None = None,
    ) -> None:
        self._decisions, self._peers = decisions, peers
        if peers:
            peers.offer("metrics", self._own_samples)
            peers.offer("decisions", lambda: dict(decisions()))
        self._model = model_name
        self._unit_bytes = info.unit_bytes
        self._state = ClusterState([], [])
        self._storage: Mapping[str, int] = {}
        self._registry = CollectorRegistry()
        self.first_token = self._histogram("time_to_first_token", "Arrival to the first token.")
        self.inter_token = self._histogram("inter_token_latency", "One token to the next.")
        self.end_to_end = self._histogram("e2e_request_latency", "Arrival to the last token.")
        self._finished = self._counter("request_success", "Choices finished.", "finished_reason")
        self._pooled = self._counter("pooled_tokens", "Tokens embedded or reranked.")
        self._responses = self._counter(
            "http_requests", "HTTP requests.", "method", "route", "status"
        )

    def _histogram(self, name: str, meaning: str) -> Histogram:
        family = Histogram(
            f"affix:{name}_seconds",
            meaning,
            ["model_name"],
            buckets=_SECONDS_BUCKETS,
            registry=self._registry,
        )
        return family.labels(self._model)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"affix:{name}", meaning, ["model_name", *labels], registry=self._registry)

    def count_finish(self, reason: str) -> None:
        self._finished.labels(self._model, reason).inc()

    def count_pooled(self, model: str, tokens: int) -> None:
        self._pooled.labels(model).inc(tokens)

    def count_response(self, method: str, route: str, status: int) -> None:
        self._responses.labels(self._model, method, route, status).inc()

    async def render(self, state: ClusterState, registry: Mapping[str, int]) -> bytes:
        if self._peers:
            await self._peers.heartbeat()  # So a later scrape of another ingress shows no less.
        self._state, self._storage = state, registry
        return generate_latest(self)

    def decisions(self) -> dict[str, int]:
        """Of all ingresses, by reason."""
        heard = self._peers.heard("decisions") if self._peers else {}
        own = {self._peers.id if self._peers else "": self._decisions()}
        return dict(sum(map(collections.Counter, (heard | own).values()), collections.Counter()))

    def collect(self) -> Iterator[Metric]:
        state = self._state
        yield self._family(_GAUGE, "replicas", "Live replicas.", (), {(): len(state.replicas)})
        for name, value in self._storage.items():
            yield self._family(_GAUGE, f"registry_{name}", _OF_REGISTRY[name], (), {(): value})
        yield from self._replicas(state.replicas)
        yield from self._tenants(state.replicas)
        yield from self._tiers(state.replicas, state.tiers)
        yield from self._policies(state.replicas, state.tiers)
        for family in self._observed():
            if self._peers:
                family.samples = [
                    Sample(name, labels | {"ingress": id}, value)
                    for id, families in self._peers.heard("metrics").items()
                    for name, labels, value in families.get(family.name, ())
                ]
            yield family

    def _observed(self) -> Iterator[Metric]:
        yield from self._registry.collect()
        decisions = {(reason,): count for reason, count in self._decisions().items()}
        yield self._family(
            _COUNTER, "routing_decisions", "Requests routed.", ("reason",), decisions
        )
        meaning = "1 if the routing policy failed, and least-loaded took over."
        failed = {(): (FALLBACK,) in decisions}
        yield self._family(_GAUGE, "routing_policy_fallback", meaning, (), failed)

    def _own_samples(self) -> dict[str, object]:
        return {each.name: [sample[:3] for sample in each.samples] for each in self._observed()}

    def _replicas(self, replicas: list[ReplicaState]) -> Iterator[Metric]:
        for kind, name, meaning, read in _BY_REPLICA:
            values = {(replica.id,): read(replica.stats) for replica in replicas}
            yield self._family(kind, name, meaning, ("replica",), values)
        for pool, (name, meaning) in _BY_POOL.items():
            counts = {
                (replica.id, use): getattr(replica.stats.pools[pool], use)
                for replica in replicas
                if pool in replica.stats.pools
                for use in ("free", "cached", "in_use")
            }
            yield self._family(_GAUGE, name, meaning, ("replica", "state"), counts)
        hits = {(r.id, tier): r.stats.counters.hit_tokens[tier] for r in replicas for tier in TIERS}
        meaning = "Prompt tokens found, by the tier that held them."
        yield self._family(_COUNTER, "cache_hit_tokens", meaning, ("replica", "tier"), hits)

    def _tenants(self, replicas: list[ReplicaState]) -> Iterator[Metric]:
        for name, meaning, read in _BY_TENANT:
            values = {
                (replica.id, tenant): read(savings)
                for replica in replicas
                for tenant, savings in replica.stats.counters.savings.items()
            }
            yield self._family(_COUNTER, name, meaning, ("replica", "tenant"), values)

    def _tiers(self, replicas: list[ReplicaState], tiers: list[TierState]) -> Iterator[Metric]:
        devices = [(replica, self._device_tier(replica.stats)) for replica in replicas]
        for kind, name, meaning, attribute in _BY_TIER:
            values = {(tier.tier, tier.node, ""): getattr(tier, attribute) for tier in tiers}
            for replica, device in devices:
                if attribute in device:
                    values["device", replica.node, replica.id] = device[attribute]
            yield self._family(kind, name, meaning, ("tier", "node", "replica"), values)

    def _policies(self, replicas: list[ReplicaState], tiers: list[TierState]) -> Iterator[Metric]:
        states = {("device", r.node, r.id): r.stats.eviction for r in replicas}
        states |= {(tier.tier, tier.node, ""): tier.eviction for tier in tiers}
        labels = ("tier", "node", "replica")
        active = {(*tier, state.policy, state.configured): 1 for tier, state in states.items()}
        meaning = "Always 1. The labels name the eviction policy in force, and the one asked for."
        yield self._family(
            _GAUGE, "tier_policy", meaning, (*labels, "policy", "configured"), active
        )
        failed = {tier: state.error is not None for tier, state in states.items()}
        meaning = "1 if the eviction policy failed, and LRU took over."
        yield self._family(_GAUGE, "tier_policy_fallback", meaning, labels, failed)

    def _device_tier(self, stats: EngineStats) -> dict[str, int]:
        sized = [(pool, self._unit_bytes[name]) for name, pool in stats.pools.items()]
        return {
            "capacity_bytes": sum(pool.total * size for pool, size in sized),
            "used_bytes": sum((pool.total - pool.free) * size for pool, size in sized),
            "evictions": stats.counters.evictions,
        }

    def _family(
        self,
        kind: _Family,
        name: str,
        meaning: str,
        labels: tuple[str, ...],
        values: Mapping[Any, float],
    ) -> Metric:
        family = kind(f"affix:{name}", meaning, labels=("model_name", *labels))
        for label_values, value in values.items():
            family.add_metric((self._model, *label_values), value)
        return family
