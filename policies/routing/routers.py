"""Routing policies: what one sees and answers, the default, and other systems' rules."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice, takewhile
from typing import ClassVar, NamedTuple, Protocol, cast

from affix.policies.costs import Costs
from affix.policies.interface import Key

# A running request takes about this many tokens' worth of each prefill step.
_TOKENS_PER_REQUEST = 8
# Bringing a token onto a device pushes out another, which later requests may compute several
# times. Without the charge, every replica comes to hold the same spans. Simulated p95s fall with it
# up to about this multiple of computing the token.
_DISPLACEMENT = 2
# But where a token comes from a lower tier, so will the one that it pushes out. The charge is then
# at most this many such loads, or a request would queue for a device hit that saves little.
_RELOADS = 3
# Popularity is counted over about this many uses of spans.
_POPULARITY_WINDOW = 1 << 14
_Weighed = list[tuple[Key, float, float]]


class Piece(Protocol):
    """A span, or a block of an exact prefix."""

    @property
    def key(self) -> Key: ...

    @property
    def tokens(self) -> int: ...


class StatefulPiece(NamedTuple):
    """A block of the prefix of a model with recurrent layers."""

    key: Key
    tokens: int
    state: Key
    """A prompt goes on from this block only where this is held too."""


class Demand(Protocol):
    """What a request needs."""

    @property
    def spans(self) -> Sequence[Piece]:
        """In prompt order. Each is of use wherever it sits."""

    @property
    def prefix(self) -> Sequence[Piece]:
        """A chain: a block is of use only with all those before it."""

    @property
    def private_tokens(self) -> int:
        """The tokens outside spans, those of the prefix included."""


def prompt_tokens(request: Demand) -> int:
    return request.private_tokens + sum(span.tokens for span in request.spans)


@dataclass(slots=True)
class NodeView:
    """The tiers that a node's replicas share."""

    host: Container[Key] = frozenset()
    disk: Container[Key] = frozenset()
    remote: Container[Key] = frozenset()
    """What can be fetched from other nodes."""


@dataclass(slots=True, eq=False)
class ReplicaView:
    id: str
    node: NodeView = field(default_factory=NodeView)
    device: Container[Key] = frozenset()
    sent: dict[Key, int] = field(default_factory=dict)
    """Keys of requests sent here too lately to have been reported, with their counts."""
    requests: int = 0
    """Requests accepted and not finished."""
    active_tokens: int = 0
    """The prompt tokens of those requests."""
    queued_tokens: float = 0.0
    """The work ahead of a new request, as tokens to compute."""
    intake: float = 0.0
    """Tokens lately brought onto its device, each of which pushes another out."""

    def locate(self, key: Key) -> str:
        """The nearest place that has the key: device, host, disk, remote, or else computed."""
        if key in self.device or key in self.sent:
            return "device"
        node = self.node
        if key in node.host:
            return "host"
        if key in node.disk:
            return "disk"
        return "remote" if key in node.remote else "computed"

    def found(self, request: Demand) -> dict[str, int]:
        """The request's reusable tokens by place."""
        found = self.leading(request.prefix)
        for span in request.spans:
            if (place := self.locate(span.key)) != "computed":
                found[place] = found.get(place, 0) + span.tokens
        return found

    def leading(self, pieces: Sequence[Piece]) -> dict[str, int]:
        """The tokens by place, up to the first piece that is nowhere."""
        found: dict[str, int] = {}
        for piece in islice(pieces, self.resumable(pieces)):
            if (place := self.locate(piece.key)) == "computed":
                break
            found[place] = found.get(place, 0) + piece.tokens
        return found

    def resumable(self, pieces: Sequence[Piece]) -> int:
        """How many of them could be of use: for a recurrent model, those before its last state."""
        if not (pieces and isinstance(pieces[0], StatefulPiece)):
            return len(pieces)
        held = [*takewhile(lambda piece: self.locate(piece.key) != "computed", pieces)]
        for count in range(len(held), 0, -1):
            key, _, state = cast(StatefulPiece, held[count - 1])
            # A request that is under way keeps a state for those that follow it.
            if key in self.sent or self.locate(state) != "computed":
                return count
        return 0


@dataclass(slots=True)
class FleetView:
    replicas: Sequence[ReplicaView]
    """The candidates: at least one, in a steady order."""
    costs: Costs = field(default_factory=Costs)
    readers: Mapping[Key, int] = field(default_factory=dict)
    """How many unfinished requests use each key."""


class Choice(NamedTuple):
    replica: ReplicaView
    reason: str
    """A label for metrics, from a small fixed set."""


class Router(ABC):
    takes_shortlist: ClassVar[bool] = False
    """In a large fleet, it gets only some holders of the request's keys, and a few others."""

    @abstractmethod
    def choose(self, request: Demand, fleet: FleetView) -> Choice:
        """Picks one of `fleet.replicas`."""


class TtftRouter(Router):
    """The lowest predicted time to first token.

    It adds queued work, tokens to compute, loads from other tiers, and what those displace.
    Requests in flight on a span share the cost of another copy, so a hot span spreads. A copy of
    a rare span is the most wasteful, so a request tends to go where its rarest span is.
    """

    takes_shortlist = True

    def __init__(self) -> None:
        self._uses: dict[Key, int] = {}
        self._total_uses = 0

    def choose(self, request: Demand, fleet: FleetView) -> Choice:
        self._count(request)
        prefix = [self._weigh(page, fleet) for page in request.prefix]
        spans = [self._weigh(span, fleet) for span in request.spans]
        wants = _Wants(prefix, spans, fleet.costs)
        mean_intake = sum([replica.intake for replica in fleet.replicas]) / len(fleet.replicas)
        best, lowest, saved_by_best, most_saved = fleet.replicas[0], float("inf"), 0.0, 0.0
        for replica in fleet.replicas:
            saved, spared = wants.benefit(replica, replica.resumable(request.prefix))
            # From 0.5 to 1.5: new text goes where least has been coming in.
            pressure = 0.5 + replica.intake / (replica.intake + mean_intake + 1)
            queued = replica.queued_tokens + _TOKENS_PER_REQUEST * replica.requests
            cost = queued - saved + pressure * (wants.displaced - spared)
            if cost < lowest or (cost == lowest and replica.intake < best.intake):
                best, lowest, saved_by_best = replica, cost, saved + spared
            if saved + spared > most_saved:
                most_saved = saved + spared
        if most_saved - saved_by_best > 0.25 * wants.displaced:
            return Choice(best, "spread")
        found = best.found(request)
        if sum(found.values()) <= 0.1 * prompt_tokens(request):
            return Choice(best, "load")
        return Choice(best, max(found, key=found.__getitem__))

    def _count(self, request: Demand) -> None:
        for span in request.spans:
            self._uses[span.key] = self._uses.get(span.key, 0) + 1
        self._total_uses += len(request.spans)
        if self._total_uses > _POPULARITY_WINDOW:
            self._uses = {key: uses // 2 for key, uses in self._uses.items() if uses > 1}
            self._total_uses = sum(self._uses.values())

    def _weigh(self, piece: Piece, fleet: FleetView) -> tuple[Key, float, float]:
        tokens = piece.tokens / max(1, fleet.readers.get(piece.key, 0))
        popularity = self._uses.get(piece.key, 0) * len(self._uses) / (self._total_uses or 1)
        return piece.key, tokens, _DISPLACEMENT * tokens * 2 / (1 + popularity)


class _Wants:
    """A request's pieces: each one's key, tokens to get, and tokens' worth of displacement."""

    def __init__(self, prefix: _Weighed, spans: _Weighed, costs: Costs) -> None:
        rates = costs.seconds_per_token()
        self.displaced = sum(charge for _, _, charge in prefix + spans)
        self._savings = {place: 1 - rate / rates["computed"] for place, rate in rates.items()}
        self._spared = {
            place: max(0.0, 1 - _RELOADS * (1 - saving) / _DISPLACEMENT)
            for place, saving in self._savings.items()
        }
        self._prefix = prefix
        self._spans = spans
        self._keys = [key for key, _, _ in prefix]
        self._tokens_before = [0.0, *accumulate(tokens for _, tokens, _ in prefix)]
        self._charge_before = [0.0, *accumulate(charge for _, _, charge in prefix)]

    def benefit(self, replica: ReplicaView, resumable: int) -> tuple[float, float]:
        """In tokens: the computing that its tiers save, and the displacement that they spare."""
        # Every replica may hold a long opening, so that much is matched without a Python loop.
        held = min(resumable, len([*takewhile(replica.device.__contains__, self._keys)]))
        saved, spared = self._tokens_before[held], self._charge_before[held]
        for pieces in islice(self._prefix, held, resumable), self._spans:
            for key, tokens, charge in pieces:
                place = replica.locate(key)
                if place == "computed" and pieces is not self._spans:
                    break
                spared += charge * self._spared[place]
                saved += tokens * self._savings[place]
        return saved, spared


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
