"""The router's knowledge of its replicas, kept current between their reports."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field, replace
from functools import cache

from affix.policies.costs import Costs
from affix.policies.interface import Key, PolicyError
from affix.policies.routing.routers import (
    Choice,
    Demand,
    FleetView,
    LeastLoaded,
    NodeView,
    ReplicaView,
    Router,
    prompt_tokens,
)
from affix.policies.routing.shortlist import Holders, Shortlist

logger = logging.getLogger(__name__)

FALLBACK = "fallback"
"""The reason given for every decision once the policy has failed."""
# A replica's intake fades over about this many of its requests.
_INTAKE_MEMORY = 64
# In a fleet up to this size, every replica is weighed.
_SMALL_FLEET = 32


@dataclass(slots=True)
class _Incarnation:
    """One run of a replica. A restart starts another, which old tickets don't touch."""

    epoch: int
    view: ReplicaView
    node: str
    keys: set[Key] | None = None
    """Its device's, if it reports their changes."""
    seconds_per_token: float | None = None
    # Load that came by other routers.
    foreign_requests: int = 0
    foreign_tokens: float = 0.0


@dataclass(slots=True)
class Ticket:
    """A routed request. Hand it to `Fleet.started` and `Fleet.finished`."""

    replica: str
    reason: str
    _life: _Incarnation = field(repr=False)
    _keys: list[Key] = field(repr=False)
    _tokens: int
    work: float
    """What it adds to its replica's queue until its first token, as tokens to compute."""
    _started: bool = False
    _finished: bool = False


class _InTiers:
    """The keys in one of a node's tiers, or in any, as an index has them."""

    def __init__(self, holders: Holders, place: tuple[str, str] | None = None) -> None:
        self._holders, self._place = holders, place

    def __contains__(self, key: object) -> bool:
        places = self._holders(key)
        return self._place in places if self._place else bool(places)


class Fleet:
    """Applies a routing policy. Not thread-safe.

    A request's keys count as on its replica's device from when it is routed until `report_lag`
    seconds after its first token, by when a report shows them. A policy that fails is replaced
    by least-loaded, or with `strict` raises `PolicyError`. `holders` knows the lower tiers.
    """

    def __init__(
        self,
        router: Router,
        costs: Costs | None = None,
        *,
        report_lag: float = 2.0,
        clock: Callable[[], float] = time.monotonic,
        strict: bool = False,
        holders: Holders | None = None,
    ) -> None:
        self.decisions: Counter[str] = Counter()
        self._router = router
        self._failed = False
        self._costs = costs or Costs()
        self._report_lag = report_lag
        self._clock = clock
        self._strict = strict
        self._lives: dict[str, _Incarnation] = {}
        self._readers: dict[Key, int] = {}
        self._unreported: deque[tuple[float, Ticket]] = deque()
        self._until_fade = 0
        self._shortlist = Shortlist()
        self._holders = holders and cache(holders)
        """Its answers last for one decision."""
        self._rates = self._rated = 0.0

    @property
    def replicas(self) -> dict[str, ReplicaView]:
        return {name: life.view for name, life in self._lives.items()}

    def join(self, replica: str, epoch: int = 0, node: str = "") -> ReplicaView:
        """Adds a replica. A later epoch than the one known starts it afresh."""
        if replica not in self._lives or epoch > self._lives[replica].epoch:
            self.leave(replica)
            self._lives[replica] = _Incarnation(epoch, ReplicaView(replica, self._node(node)), node)
        return self._lives[replica].view

    def leave(self, replica: str) -> None:
        if life := self._lives.pop(replica, None):
            self._set_rate(life, None)
            if life.keys is not None:
                self._shortlist.leave(replica, life.node, life.keys)

    def report_changes(
        self,
        replica: str,
        epoch: int,
        added: Set[Key],
        removed: Set[Key],
        seconds_per_token: float | None = None,
    ) -> bool:
        """Returns False, and changes nothing, if it is from another life than the one that joined.

        If all report their keys, a decision needn't look at all.
        """
        life = self._lives.get(replica)
        if life is None or life.epoch != epoch:
            return False
        if life.keys is None:
            life.keys = life.view.device = set()
            self._shortlist.join(replica, life.node)
        added, removed = added - life.keys, removed & life.keys
        self._shortlist.change(replica, added, removed)
        life.keys -= removed
        life.keys |= added
        self._set_rate(life, seconds_per_token or life.seconds_per_token)
        return True

    def report_others(self, replica: str, requests: int, queued_tokens: float) -> None:
        """Takes the load that other routers have put on a replica."""
        life = self._lives[replica]
        life.view.requests += requests - life.foreign_requests
        life.view.queued_tokens += queued_tokens - life.foreign_tokens
        life.foreign_requests, life.foreign_tokens = requests, queued_tokens

    def route(
        self,
        request: Demand,
        among: Iterable[str] | None = None,
        eligible: Callable[[str], bool] | None = None,
    ) -> Ticket:
        """Picks a replica and charges the request to it. Raises `LookupError` if there is none."""

        def views_of(names: Iterable[str]) -> list[ReplicaView]:
            known = filter(self._lives.__contains__, names)
            return [self._lives[name].view for name in known if not eligible or eligible(name)]

        self._expire()
        if self._holders:
            self._holders.cache_clear()
        views = []
        indexed = _SMALL_FLEET < len(self._lives) == len(self._shortlist)
        if among is None and indexed and self._router.takes_shortlist:
            views = views_of(self._shortlist.candidates(request, self._holders))
        if not (views := views or views_of(self._lives if among is None else among)):
            raise LookupError("no replica to route to")
        view, reason = self._choose(request, FleetView(views, self._costs, self._readers))
        if indexed:
            self._shortlist.sent(request, view.id)
        self.decisions[reason] += 1
        return self._charge(request, self._lives[view.id], reason)

    def started(self, ticket: Ticket) -> None:
        """The request's first token has come."""
        if self._dequeue(ticket):
            self._unreported.append((self._clock() + self._report_lag, ticket))

    def finished(self, ticket: Ticket) -> None:
        """The request has ended, well or badly. A second call does nothing."""
        if ticket._finished:
            return
        ticket._finished = True
        view = ticket._life.view
        if self._dequeue(ticket):
            _count(view.sent, ticket._keys, -1)
        view.requests -= 1
        view.active_tokens -= ticket._tokens
        _count(self._readers, ticket._keys, -1)

    def _node(self, node: str) -> NodeView:
        if holders := self._holders:
            host, disk = (_InTiers(holders, (node, tier)) for tier in ("host", "disk"))
            return NodeView(host, disk, _InTiers(holders))
        return NodeView()

    def _set_rate(self, life: _Incarnation, rate: float | None) -> None:
        """One rate for all: a replica's own says more about its last prompts than about it."""
        if rate != (before := life.seconds_per_token):
            life.seconds_per_token = rate
            self._rated += bool(rate) - bool(before)
            self._rates = self._rated and self._rates + (rate or 0) - (before or 0)
            if self._rates > 0:
                mean = self._rates / self._rated
                self._costs = replace(self._costs, prefill_seconds_per_token=mean)

    def _choose(self, request: Demand, fleet: FleetView) -> Choice:
        try:
            replica, reason = self._router.choose(request, fleet)
            if replica not in fleet.replicas or self._lives[replica.id].view is not replica:
                raise LookupError(f"it returned {replica!r:.60}, which isn't a candidate")
            return Choice(replica, FALLBACK if self._failed else str(reason))
        except Exception as error:
            name = type(self._router).__name__
            fault = f"routing policy {name} failed in choose(): {type(error).__name__}: {error}"
            if self._strict:
                raise PolicyError(fault) from error
            logger.exception("%s; routing goes on with least-loaded", fault)
            self._router, self._failed = LeastLoaded(), True
            return Choice(self._router.choose(request, fleet).replica, FALLBACK)

    def _charge(self, request: Demand, life: _Incarnation, reason: str) -> Ticket:
        view = life.view
        tokens, found = prompt_tokens(request), view.found(request)
        rates = self._costs.seconds_per_token()
        loading = sum(count * rates[place] for place, count in found.items())
        # Whole tokens, so that the sums return to exactly zero.
        work = max(1, round(tokens - sum(found.values()) + loading / rates["computed"]))
        keys = [piece.key for piece in (*request.prefix, *request.spans)]
        _count(view.sent, keys, 1)
        _count(self._readers, keys, 1)
        view.requests += 1
        view.active_tokens += tokens
        view.queued_tokens += work
        view.intake += max(1, tokens - found.get("device", 0))
        self._fade()
        return Ticket(view.id, reason, life, keys, tokens, work)

    def _fade(self) -> None:
        self._until_fade -= 1
        if self._until_fade <= 0:
            self._until_fade = len(self._lives)
            for life in self._lives.values():
                life.view.intake *= 1 - 1 / _INTAKE_MEMORY

    def _dequeue(self, ticket: Ticket) -> bool:
        if ticket._started:
            return False
        ticket._started = True
        ticket._life.view.queued_tokens -= ticket.work
        return True

    def _expire(self) -> None:
        now = self._clock()
        while self._unreported and self._unreported[0][0] <= now:
            _, ticket = self._unreported.popleft()
            _count(ticket._life.view.sent, ticket._keys, -1)


def _count(counts: dict[Key, int], keys: Iterable[Key], step: int) -> None:
    for key in keys:
        if count := counts.get(key, 0) + step:
            counts[key] = count
        else:
            del counts[key]
