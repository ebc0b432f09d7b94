"""What a routing policy sees of a request and of the replicas, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

from affix.policies.costs import Costs
from affix.policies.interface import Key


class Piece(Protocol):
    """A span, or a block of an exact prefix."""

    @property
    def key(self) -> Key: ...

    @property
    def tokens(self) -> int: ...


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
        for piece in pieces:
            if (place := self.locate(piece.key)) == "computed":
                break
            found[place] = found.get(place, 0) + piece.tokens
        return found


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
