"""What an ingress and a replica say to each other. `call` pairs answers with what was asked.

They are pickled. Raise `channel.PROTOCOL_VERSION` in a release that changes, moves or renames any
of these classes, or any class that they hold.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from affix.engine.requests.layout import Shared
from affix.engine.requests.outputs import Output
from affix.engine.requests.request import Request, Reuse
from affix.engine.status import EngineInfo, EngineStats


@dataclass(frozen=True, slots=True)
class GenerateCommand:
    requests: Sequence[Request]
    work: float = 0.0
    """The router's estimate of the tokens to compute first, for other routers to hear."""


@dataclass(frozen=True, slots=True)
class WarmCommand:
    spans: Sequence[Shared]
    reuse: Reuse
    background: bool = False


@dataclass(frozen=True, slots=True)
class PinCommand:
    owner: str
    spans: Sequence[Shared]
    reuse: Reuse


@dataclass(frozen=True, slots=True)
class DropCommand:
    span_ids: Sequence[str]
    tenant: str


@dataclass(frozen=True, slots=True)
class DescribeCommand:
    """Brings the report up to date, and returns the tokens of each span on the device."""


@dataclass(frozen=True, slots=True)
class PinOwnersCommand:
    """Returns those who have pins on the device."""


CacheCommand = WarmCommand | PinCommand | DropCommand | DescribeCommand | PinOwnersCommand
Command = GenerateCommand | CacheCommand


@dataclass(frozen=True, slots=True)
class StartCall:
    call: int
    command: Command


@dataclass(frozen=True, slots=True)
class CancelCall:
    call: int


@dataclass(frozen=True, slots=True)
class Hello:
    """A replica's first message."""

    id: str
    epoch: int
    """Tells this life of the replica from any other."""
    pid: int
    node: str
    info: EngineInfo


@dataclass(frozen=True, slots=True)
class OutputBatch:
    """The new outputs of every call that has some."""

    outputs: dict[int, list[Output]]


@dataclass(frozen=True, slots=True)
class CallResult:
    call: int
    result: object = None
    error: Exception | None = None


@dataclass(frozen=True, slots=True)
class StatusReport:
    """A replica's load, and how its device's keys have changed since its last report."""

    epoch: int
    stats: EngineStats
    added: frozenset[bytes] = frozenset()
    removed: frozenset[bytes] = frozenset()


@dataclass(frozen=True, slots=True)
class OthersLoad:
    """What the other ingresses have under way at a replica. It is sent as it changes."""

    requests: Mapping[str, int]
    """Unfinished, by tenant."""
    work: float
    """Of those that have no first token yet."""
