"""Runs a trace through one configuration of a cluster, or through many."""

import gc
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

from affix.policies.cache import Cache
from affix.policies.costs import Costs
from affix.policies.eviction import policy_class
from affix.policies.eviction.belady import Belady, Future
from affix.policies.interface import Entry, Key
from affix.policies.plugins import construct
from affix.policies.routing import DEFAULT_ROUTING, Fleet, Ticket, make_router
from affix.policies.simulator.paged_replica import PagedReplica
from affix.policies.simulator.replica import TIERS, Copies, SimulatedNode, SimulatedReplica, Tally
from affix.policies.simulator.trace import Trace, TraceRequest

Figures = dict[str, Any]
"""A case's settings and its figures, flat, as they are written to JSON, CSV and Parquet."""

RECORDED_ROUTING = "recorded"
"""Sends each request where the recording server did, and any other by the default policy."""


@dataclass(frozen=True, slots=True)
class Case:
    policy: str
    capacity: int
    """Of each replica's device."""
    host_capacity: int = 0
    """Of each node, like the disk's."""
    disk_capacity: int = 0
    replicas: int = 1
    routing: str = DEFAULT_ROUTING
    reuse: Literal["any", "prefix"] = "any"
    admission: Literal["classic", "engine"] = "classic"
    replicas_per_node: int = 8


def replay(trace: Trace, case: Case, costs: Costs | None = None) -> Figures:
    """Raises `PolicyError` if a policy can't be loaded or misbehaves."""
    if case.reuse == "prefix":
        trace = trace.prefix_only()
    placed_as_recorded = case.routing == RECORDED_ROUTING or case.replicas == trace.replicas == 1
    if trace.recording and case.admission == "engine" and placed_as_recorded:
        trace = trace.as_admitted()
    return asdict(case) | _Simulation(trace, case, costs).run()


Mapper = Callable[[Callable[[Case], Figures], Sequence[Case]], Iterable[Figures]]
"""Like `map`: results come in the order of the cases."""


def sweep(
    trace: Trace, cases: Sequence[Case], costs: Costs | None = None, mapper: Mapper = map
) -> Iterator[Figures]:
    # The trace outlives every replay, so the garbage collector needn't keep walking it.
    gc.freeze()
    try:
        yield from mapper(partial(replay, trace, costs=costs), cases)
    finally:
        gc.unfreeze()


def steps(trace: Trace, cases: Sequence[Case]) -> int:
    """A measure of a sweep's work, where a step is an access or a look at a replica."""
    accesses = trace.accesses
    return sum(accesses + len(trace.calls) * (case.replicas - 1) for case in cases)


class _TracePiece(NamedTuple):
    key: Key
    tokens: int


class _TraceDemand(NamedTuple):
    spans: list[_TracePiece]
    prefix: list[_TracePiece]
    private_tokens: int


class _Simulation:
    def __init__(self, trace: Trace, case: Case, costs: Costs | None) -> None:
        self._trace = trace
        self._case = case
        self._costs = costs or Costs()
        self._policy = policy_class(case.policy)
        offline = issubclass(self._policy, Belady)
        self._future = Future(call.entries for call in trace.calls) if offline else None
        self._tally = Tally()
        self._now = 0.0
        self._as_recorded = case.routing == RECORDED_ROUTING
        if self._as_recorded and not (trace.recording and case.replicas == trace.replicas):
            raise ValueError(
                "routing as recorded needs a recorded trace, and its count of replicas"
            )
        router = make_router(DEFAULT_ROUTING if self._as_recorded else case.routing)
        # The router sees the caches themselves, so it needs no allowance for late reports.
        self._fleet = Fleet(router, costs, report_lag=0, clock=lambda: self._now, strict=True)
        self._events: list[tuple[float, int, Callable[[Ticket], None], Ticket]] = []
        self._routed = 0
        self._replicas: dict[str, SimulatedReplica] = {}
        self._copies: Copies = {}
        for first in range(0, case.replicas, case.replicas_per_node):
            capacities = case.host_capacity, case.disk_capacity
            node = SimulatedNode(*capacities, self._cache, self._tally, self._copies)
            for index in range(first, min(first + case.replicas_per_node, case.replicas)):
                self._add_replica(str(index), node, str(first))

    def run(self) -> Figures:
        serve = self._route if self._case.replicas > 1 else self._replicas["0"].serve
        calls, future = self._trace.calls, self._future
        origin = next((call.time for call in calls if call.time is not None), 0.0)
        waits = []
        now = end = 0.0
        for index, call in enumerate(calls):
            now = end if call.time is None else max(now, call.time - origin)
            if future:
                future.begin(index)
            first_token, end = serve(call, now)
            if call.query:
                waits.append(first_token - now + call.queued)
        return self._figures(sorted(waits), now or end)

    def _cache(self, capacity: int, on_evict: Callable[[Entry], None] | None) -> Cache:
        arguments = (capacity, self._future) if self._future else (capacity,)
        policy = construct(self._case.policy, self._policy, *arguments)
        leaves_first = self._case.admission == "engine"
        return Cache(capacity, policy, on_evict, leaves_first=leaves_first, strict=True)

    def _add_replica(self, name: str, node: SimulatedNode, node_name: str) -> None:
        device = self._cache(self._case.capacity, node.spill if node.tiers else None)
        parts = device, node, self._costs, self._tally
        if self._case.admission == "engine":
            self._replicas[name] = PagedReplica(*parts, self._trace)
        else:
            self._replicas[name] = SimulatedReplica(*parts)
        view = self._fleet.join(name, node=node_name)
        view.device, view.node.remote = device.keys(), self._copies
        for tier, cache in node.tiers.items():
            setattr(view.node, tier, cache.keys())

    def _route(self, call: TraceRequest, now: float) -> tuple[float, float]:
        events, fleet = self._events, self._fleet
        self._now = now
        while events and events[0][0] <= now:
            _, _, tell, ticket = heapq.heappop(events)
            tell(ticket)
        pieces = [_TracePiece(entry.key, int(entry.cost)) for entry in call.entries]
        prefix, spans = pieces[: call.chain], pieces[call.chain :]
        private = call.other_tokens + sum(piece.tokens for piece in prefix)
        among = [str(call.replica)] if self._as_recorded and call.replica is not None else None
        ticket = fleet.route(_TraceDemand(spans, prefix, private), among)
        first_token, end = self._replicas[ticket.replica].serve(call, now)
        self._routed += 1
        heapq.heappush(events, (first_token, 2 * self._routed, fleet.started, ticket))
        heapq.heappush(events, (end, 2 * self._routed + 1, fleet.finished, ticket))
        return first_token, end

    def _figures(self, waits: list[float], seconds: float) -> Figures:
        hits = {place: int(count) for place, count in self._tally.hits.items()}
        tokens = {place: int(count) for place, count in self._tally.tokens.items()}
        accesses, prompt_tokens = sum(hits.values()), sum(tokens.values())
        all_hits, token_hits = accesses - hits["computed"], prompt_tokens - tokens["computed"]
        unit_bytes = self._trace.block_tokens * self._costs.kv_bytes_per_token
        busiest = max(replica.busy_seconds for replica in self._replicas.values())
        return {
            "requests": len(waits),
            "accesses": accesses,
            "hits": all_hits,
            "hit_rate": all_hits / (accesses or 1),
            **{f"{tier}_hits": hits[tier] for tier in TIERS},
            "tokens": prompt_tokens,
            "usable_token_hits": token_hits,
            "usable_token_hit_rate": token_hits / (prompt_tokens or 1),
            **{f"{tier}_token_hit_rate": tokens[tier] / (prompt_tokens or 1) for tier in TIERS},
            "evictions": sum(replica.device.evictions for replica in self._replicas.values()),
            "bytes_moved": int(self._tally.moved * unit_bytes),
            **{f"modelled_ttft_p{p}_ms": _percentile(waits, p) * 1000 for p in (50, 95, 99)},
            "modelled_peak_load": busiest / (seconds or 1),
            "cost_profile": self._costs.source,
        }


def _percentile(ordered: list[float], percent: int) -> float:
    return ordered[math.ceil(len(ordered) * percent / 100) - 1] if ordered else 0.0
