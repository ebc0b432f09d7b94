"""Simple routing rules, and those that other serving systems publish."""

from abc import abstractmethod
from collections import OrderedDict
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


class _PrefixRouter(Router):
    """Sees a prompt as one string: a span matches only behind the spans it followed before."""

    _REMEMBERED = 1 << 16

    def __init__(self) -> None:
        # For the hash of each run of spans that has opened a prompt: where it was sent.
        self._sent_to: OrderedDict[int, set[str]] = OrderedDict()

    @abstractmethod
    def _pick(self, request: Demand, fleet: FleetView, matches: list[dict[str, int]]) -> Choice:
        """`matches` has each replica's matching tokens by place."""

    def choose(self, request: Demand, fleet: FleetView) -> Choice:
        holders, opening = [], 0
        for span in request.spans:
            opening = hash((opening, span.key))
            holders.append(self._sent_to.setdefault(opening, set()))
            self._sent_to.move_to_end(opening)
        while len(self._sent_to) > self._REMEMBERED:
            self._sent_to.popitem(last=False)
        matches = [replica.leading(request.prefix) for replica in fleet.replicas]
        if holders:
            for replica, match in zip(fleet.replicas, matches, strict=True):
                # The first span needs no history: any copy of it is a prefix.
                seen = max(1, sum([replica.id in ids for ids in holders]))
                for place, tokens in replica.leading(request.spans[:seen]).items():
                    match[place] = match.get(place, 0) + tokens
        choice = self._pick(request, fleet, matches)
        for ids in holders:
            ids.add(choice.replica.id)
        return choice


class PrefixAffinity(_PrefixRouter):
    """The device that holds the longest opening of the prompt, whatever its load."""

    # An opening that every prompt shares would otherwise send all of them to one replica.
    threshold = 0.1

    def _pick(self, request: Demand, fleet: FleetView, matches: list[dict[str, int]]) -> Choice:
        lengths = [match.get("device", 0) for match in matches]
        longest = max(lengths)
        if longest <= self.threshold * prompt_tokens(request):
            return Choice(_least_loaded(fleet.replicas), "least-loaded")
        holders = [
            r for r, length in zip(fleet.replicas, lengths, strict=True) if length == longest
        ]
        return Choice(_least_loaded(holders), "prefix")


class SGLang(PrefixAffinity):
    """The longest prefix if over 30% matches, unless loads differ by over 64 requests and 1.5x."""

    threshold = 0.3

    def _pick(self, request: Demand, fleet: FleetView, matches: list[dict[str, int]]) -> Choice:
        loads = [replica.requests for replica in fleet.replicas]
        if max(loads) - min(loads) > 64 and max(loads) > 1.5 * min(loads):
            return Choice(_least_loaded(fleet.replicas), "imbalance")
        return super()._pick(request, fleet, matches)


class Dynamo(_PrefixRouter):
    """The lowest sum of uncached prefill and active blocks, here counted in tokens."""

    credits: ClassVar = {"device": 1.0, "host": 0.75, "disk": 0.25, "remote": 0.0}

    def _pick(self, request: Demand, fleet: FleetView, matches: list[dict[str, int]]) -> Choice:
        def cost(candidate: tuple[ReplicaView, dict[str, int]]) -> tuple[float, float]:
            replica, match = candidate
            credit = sum([self.credits[place] * tokens for place, tokens in match.items()])
            return replica.queued_tokens - credit + replica.active_tokens, replica.intake

        return Choice(min(zip(fleet.replicas, matches, strict=True), key=cost)[0], "lowest-cost")


def _least_loaded(replicas: Sequence[ReplicaView]) -> ReplicaView:
    """Among equals, the one that has taken in least, so that an idle fleet fills evenly."""
    return min(replicas, key=lambda replica: (replica.requests, replica.intake))
