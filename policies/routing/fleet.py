"""The router's knowledge of its replicas, kept current between their reports."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import dataclass, field, replace
from statistics import fmean

from affix.policies.costs import Costs
from affix.policies.interface import Key, PolicyError
from affix.policies.routing.rules import LeastLoaded
from affix.policies.routing.views import (
    Choice,
    Demand,
    FleetView,
    NodeView,
    ReplicaView,
    Router,
    prompt_tokens,
)

logger = logging.getLogger(__name__)

# A replica's intake fades over about this many of its requests.
_INTAKE_MEMORY = 64


@dataclass(slots=True)
class _Incarnation:
    """One run of a replica. A restart starts another, which old tickets don't touch."""

    epoch: int
    view: ReplicaView
    seconds_per_token: float | None = None
    # Load that came by other routers: what a report shows beyond our own peak since the last.
    foreign_requests: int = 0
    foreign_tokens: float = 0.0
    peak_requests: int = 0
    peak_tokens: float = 0.0


@dataclass(slots=True)
class Ticket:
    """A routed request. Hand it to `Fleet.started` and `Fleet.finished`."""

    replica: str
    reason: str
    _life: _Incarnation = field(repr=False)
    _keys: list[Key] = field(repr=False)
    _tokens: int
    _work: float
    _started: bool = False
    _finished: bool = False


class Fleet:
    """Applies a routing policy. Not thread-safe.

    A request's keys count as on its replica's device from when it is routed until `report_lag`
    seconds after its first token, by when a report shows them. A policy that fails is replaced
    by least-loaded, or with `strict` raises `PolicyError`.
    """

    def __init__(
        self,
        router: Router,
        costs: Costs | None = None,
        *,
        report_lag: float = 2.0,
        clock: Callable[[], float] = time.monotonic,
        strict: bool = False,
    ) -> None:
        self.decisions: Counter[str] = Counter()
        self._router = router
        self._costs = costs or Costs()
        self._report_lag = report_lag
        self._clock = clock
        self._strict = strict
        self._lives: dict[str, _Incarnation] = {}
        self._nodes: dict[str, NodeView] = {}
        self._stored: dict[str, set[Key]] = {}
        self._copies: dict[Key, int] = {}
        self._readers: dict[Key, int] = {}
        self._unreported: deque[tuple[float, Ticket]] = deque()
        self._until_fade = 0

    @property
    def replicas(self) -> dict[str, ReplicaView]:
        return {name: life.view for name, life in self._lives.items()}

    def join(self, replica: str, epoch: int = 0, node: str = "") -> ReplicaView:
        """Adds a replica. A later epoch than the one known starts it afresh."""
        if replica not in self._lives or epoch > self._lives[replica].epoch:
            self._lives[replica] = _Incarnation(epoch, ReplicaView(replica, self._node(node)))
        return self._lives[replica].view

    def leave(self, replica: str) -> None:
        self._lives.pop(replica, None)

    def report(
        self,
        replica: str,
        epoch: int,
        device: Container[Key] | None = None,
        *,
        requests: int = 0,
        queued_tokens: int = 0,
        seconds_per_token: float | None = None,
    ) -> bool:
        """Takes a replica's own account; `device` None means unchanged.

        Returns False, and changes nothing, if it is from another life than the one that joined.
        """
        life = self._lives.get(replica)
        if life is None or life.epoch != epoch:
            return False
        view = life.view
        if device is not None:
            view.device = device
        own_requests = view.requests - life.foreign_requests
        own_tokens = view.queued_tokens - life.foreign_tokens
        life.foreign_requests = max(0, requests - life.peak_requests)
        life.foreign_tokens = max(0.0, queued_tokens - life.peak_tokens) * (own_requests < requests)
        life.peak_requests, life.peak_tokens = own_requests, own_tokens
        view.requests = own_requests + life.foreign_requests
        view.queued_tokens = own_tokens + life.foreign_tokens
        if seconds_per_token and seconds_per_token != life.seconds_per_token:
            life.seconds_per_token = seconds_per_token
            # One rate for all: a replica's own says more about its last prompts than about it.
            rates = [life.seconds_per_token for life in self._lives.values()]
            self._costs = replace(self._costs, prefill_seconds_per_token=fmean(filter(None, rates)))
        return True

    def report_node(self, node: str, host: Collection[Key], disk: Collection[Key]) -> None:
        """Takes the contents of a node's lower tiers. Report them empty when its store dies."""
        view = self._node(node)
        view.host, view.disk = frozenset(host), frozenset(disk)
        before, self._stored[node] = self._stored.get(node, set()), {*host, *disk}
        _count(self._copies, before - self._stored[node], -1)
        _count(self._copies, self._stored[node] - before, 1)

    def route(self, request: Demand, among: Iterable[str] | None = None) -> Ticket:
        """Picks a replica and charges the request to it. Raises `LookupError` if there is none."""
        self._expire()
        if among is None:
            views = [life.view for life in self._lives.values()]
        else:
            views = [self._lives[name].view for name in among if name in self._lives]
        if not views:
            raise LookupError("no replica to route to")
        view, reason = self._choose(request, FleetView(views, self._costs, self._readers))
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
        return self._nodes.setdefault(node, NodeView(remote=self._copies))

    def _choose(self, request: Demand, fleet: FleetView) -> Choice:
        try:
            replica, reason = self._router.choose(request, fleet)
            if replica not in fleet.replicas or self._lives[replica.id].view is not replica:
                raise LookupError(f"it returned {replica!r:.60}, which isn't a candidate")
            return Choice(replica, str(reason))
        except Exception as error:
            name = type(self._router).__name__
            fault = f"routing policy {name} failed in choose(): {type(error).__name__}: {error}"
            if self._strict:
                raise PolicyError(fault) from error
            logger.exception("%s; routing goes on with least-loaded", fault)
            self._router = LeastLoaded()
            return self._router.choose(request, fleet)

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
        life.peak_requests = max(life.peak_requests, view.requests - life.foreign_requests)
        life.peak_tokens = max(life.peak_tokens, view.queued_tokens - life.foreign_tokens)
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
        ticket._life.view.queued_tokens -= ticket._work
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
