"""Simple routing rules, and those that other serving systems publish."""

from collections.abc import Sequence
from typing import ClassVar

from affix.policies.routing.views import (
    Choice,
    Demand,
    FleetView,
    ReplicaView,
    Router,
    prompt_tokens,
)


class RoundRobin(Router):
    def __init__(self) -> None:
        self._turn = -1

    def choose(self, request: Demand, fleet: FleetView) -> Choice:
        self._turn += 1
        return Choice(fleet.replicas[self._turn % len(fleet.replicas)], "round-robin")


class LeastLoaded(Router):
    """The fewest unfinished requests."""

    def choose(self, request: Demand, fleet: FleetView) -> Choice:
        return Choice(_least_loaded(fleet.replicas), "least-loaded")


class PrefixAffinity(Router):
    """The device that holds the longest opening of the prompt, whatever its load."""

    # An opening that every prompt shares would otherwise send all of them to one replica.
    threshold = 0.1

    def choose(self, request: Demand, fleet: FleetView) -> Choice:
        matches = [r.found(request, any_position=False).get("device", 0) for r in fleet.replicas]
        longest = max(matches)
        if longest <= self.threshold * prompt_tokens(request):
            return self._unmatched(fleet)
        holders = [r for r, match in zip(fleet.replicas, matches, strict=True) if match == longest]
        return Choice(_least_loaded(holders), "prefix")

    def _unmatched(self, fleet: FleetView) -> Choice:
        return Choice(_least_loaded(fleet.replicas), "least-loaded")


class SGLang(PrefixAffinity):
    """The longest prefix if over 30% matches, unless loads differ by over 64 requests and 1.5x."""

    threshold = 0.3

    def choose(self, request: Demand, fleet: FleetView) -> Choice:
        loads = [replica.requests for replica in fleet.replicas]
        if max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads):
            return Choice(_least_loaded(fleet.replicas), "imbalance")
        return super().choose(request, fleet)


class Dynamo(Router):
    """The lowest sum of uncached prefill and active blocks, here counted in tokens."""

    credits: ClassVar = {"device": 1.0, "host": 0.75, "disk": 0.25, "remote": 0.0}

    def choose(self, request: Demand, fleet: FleetView) -> Choice:
        def cost(replica: ReplicaView) -> tuple[float, float]:
            found = replica.found(request, any_position=False)
            credit = sum([self.credits[place] * tokens for place, tokens in found.items()])
            return replica.queued_tokens - credit + replica.active_tokens, replica.intake

        return Choice(min(fleet.replicas, key=cost), "lowest-cost")


def _least_loaded(replicas: Sequence[ReplicaView]) -> ReplicaView:
    """Among equals, the one that has taken in least, so that an idle fleet fills evenly."""
    return min(replicas, key=lambda replica: (replica.requests, replica.intake))
