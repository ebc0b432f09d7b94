"""What an ingress and a replica say to each other, as MessagePack that is checked by its types.

`call` pairs answers with what was asked. Raise `PROTOCOL_VERSION` in a release that changes any of
these classes, or any class that they hold.
"""

from abc import ABCMeta
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import reduce
from operator import or_
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from msgspec import Raw, Struct, defstruct, msgpack

from affix.engine.requests.arrangement import PreparedRequest
from affix.engine.requests.layout import Shared
from affix.engine.requests.outputs import Output
from affix.engine.requests.request import Lora, Reuse
from affix.engine.status import EngineInfo, EngineStats

PROTOCOL_VERSION = 3


@dataclass(frozen=True, slots=True)
class GenerateCommand:
    requests: Sequence[PreparedRequest]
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
class AdapterCommand:
    adapter: Lora
    held: bool


@dataclass(frozen=True, slots=True)
class DescribeCommand:
    """Brings the report up to date, and returns the tokens of each span on the device."""


@dataclass(frozen=True, slots=True)
class PinOwnersCommand:
    """Returns those who have pins on the device."""


CacheCommand = (
    WarmCommand | PinCommand | DropCommand | AdapterCommand | DescribeCommand | PinOwnersCommand
)
Command = GenerateCommand | CacheCommand
Result = dict[str, int] | set[str] | None


class StartCall(Struct, tag=True):
    call: int
    command: bytes
    """From `encode_command`. It is read apart, so that a bad one fails no other call."""


class CancelCall(Struct, tag=True):
    call: int


class Hello(Struct, tag=True):
    """A replica's first message."""

    id: str
    epoch: int
    """Tells this life of the replica from any other."""
    pid: int
    node: str
    info: EngineInfo


class OutputBatch(Struct, tag=True):
    """The new outputs of every call that has some."""

    outputs: dict[int, list[Output]]


class CallResult(Struct, tag=True):
    call: int
    result: Result = None


class CallFailure(Struct, tag=True):
    call: int
    kind: Literal["context_length", "request", "internal"]
    message: str


class StatusReport(Struct, tag=True):
    """A replica's load, and how its device's keys have changed since its last report."""

    epoch: int
    stats: EngineStats
    added: frozenset[bytes] = frozenset()
    removed: frozenset[bytes] = frozenset()


class OthersLoad(Struct, tag=True):
    """What the other ingresses have under way at a replica. It is sent as it changes."""

    requests: dict[str, int]
    """Unfinished, by tenant."""
    work: float
    """Of those that have no first token yet."""


IngressMessage = StartCall | CancelCall
ReplicaMessage = Hello | OutputBatch | CallResult | CallFailure | StatusReport | OthersLoad

FROM_INGRESS = msgpack.Decoder(list[IngressMessage])
FROM_REPLICA = msgpack.Decoder(
    list[ReplicaMessage],
    dec_hook=lambda hint, value: Counter(value) if hint == Counter[str] else value,
)


def encode_command(command: Command) -> bytes:
    """A table with a row for each object, in which a row's number stands for that object.

    Slices share an encoding, spans a lead-in, and choices a layout. Written as a tree, a command
    would repeat their tokens for each, and the engine would take each choice for another prompt.
    """
    rows: list[object] = []
    numbers: dict[int, int] = {}

    def flat(value: Any) -> object:
        if isinstance(value, list | tuple):
            return [*map(flat, value)]
        if isinstance(value, Mapping):
            return {flat(key): flat(each) for key, each in value.items()}
        if not is_dataclass(value):
            return value
        if id(value) not in numbers:
            row, nested = _ROWS[type(value)]
            cells = {name: getattr(value, name) for name in row.__struct_fields__}
            cells |= {name: flat(cells[name]) for name in nested}
            numbers[id(value)] = len(rows)
            rows.append(row(**cells))
        return numbers[id(value)]

    flat(command)
    return msgpack.encode(rows)


def decode_command(table: bytes) -> Command:
    made: list[Any] = []
    decoder = msgpack.Decoder(_ANY_ROW, dec_hook=lambda _, number: made[number])
    for row in map(decoder.decode, msgpack.decode(table, type=list[Raw])):
        # Not through its constructor, which would hash every span's tokens again.
        value: object = object.__new__(_CLASSES[type(row)])
        made.append(value)
        for name in row.__struct_fields__:
            object.__setattr__(value, name, getattr(row, name))
    if not isinstance(command := made[-1], Command):
        raise ValueError(f"a {type(command).__name__} is not a command")
    return command


def _cell_type(hint: Any) -> Any:
    """The hint, with a reference to a row wherever it has a dataclass."""
    origin, args = get_origin(hint), get_args(hint)
    members = args if origin in (Union, UnionType) else (hint,)
    if classes := [each for each in members if isinstance(each, type) and is_dataclass(each)]:
        # msgspec checks that what a number stands for is an instance of this.
        reference = ABCMeta(" or ".join(cls.__name__ for cls in classes), (), {})
        for cls in classes:
            _define_row(reference.register(cls))
        return reduce(or_, (each for each in members if each not in classes), reference)
    if (cells := tuple(map(_cell_type, args))) == args:
        return hint
    return reduce(or_, cells) if members is args else origin[cells]


def _define_row(cls: Any) -> None:
    if cls not in _ROWS:
        _ROWS[cls] = Struct, ()  # An encoding's lead-in is an encoding.
        hints = get_type_hints(cls)
        cells = {field.name: _cell_type(hints[field.name]) for field in fields(cls)}
        row = defstruct(cls.__name__, cells.items(), tag_field="$", forbid_unknown_fields=True)
        _ROWS[cls] = row, tuple(name for name, cell in cells.items() if cell != hints[name])


_ROWS: dict[type, tuple[type[Struct], tuple[str, ...]]] = {}
"""Each dataclass that a command may hold: its row, and the fields that hold other dataclasses."""
_cell_type(Command)
_CLASSES = {row: cls for cls, (row, _) in _ROWS.items()}
_ANY_ROW: Any = reduce(or_, _CLASSES)
