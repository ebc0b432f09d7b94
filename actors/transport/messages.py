"""What an ingress and a replica say to each other. `call` pairs answers with what was asked."""

from collections.abc import Sequence
from dataclasses import dataclass

from affix.engine.requests.layout import Shared
from affix.engine.requests.outputs import Output
from affix.engine.requests.request import Request, Reuse
from affix.engine.status import EngineInfo, EngineStats


@dataclass(frozen=True, slots=True)
class Generate:
    requests: Sequence[Request]


@dataclass(frozen=True, slots=True)
class Warm:
    spans: Sequence[Shared]
    reuse: Reuse


@dataclass(frozen=True, slots=True)
class Pin:
    owner: str
    spans: Sequence[Shared]
    reuse: Reuse


@dataclass(frozen=True, slots=True)
class Drop:
    span_ids: Sequence[str]
    tenant: str


@dataclass(frozen=True, slots=True)
class Describe:
    """Brings the report up to date, and returns the tokens of each span on the device."""


Command = Generate | Warm | Pin | Drop | Describe


@dataclass(frozen=True, slots=True)
class Start:
    call: int
    command: Command


@dataclass(frozen=True, slots=True)
class Cancel:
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
class Progress:
    """The new outputs of every call that has some."""

    outputs: dict[int, list[Output]]


@dataclass(frozen=True, slots=True)
class Done:
    call: int
    result: object = None
    error: Exception | None = None


@dataclass(frozen=True, slots=True)
class Report:
    """A replica's load, and how its device's keys have changed since its last report."""

    epoch: int
    stats: EngineStats
    added: frozenset[bytes] = frozenset()
    removed: frozenset[bytes] = frozenset()
