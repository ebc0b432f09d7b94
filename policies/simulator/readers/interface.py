"""What the readers of all formats share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from affix.policies.simulator.trace import BLOCK_TOKENS, Trace
from affix.utils.records import Record, column_name

TIME_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
"""How many make a second."""


class _Assumed(int):
    """A number that nobody asked for."""


ASSUMED_BLOCK_TOKENS: int = _Assumed(BLOCK_TOKENS)
"""The default, which gives way to what a file shows."""


@dataclass(slots=True)
class Reading:
    """What the user has settled about a file, and notes for them on all that was decided."""

    block_tokens: int
    trace_format: str | None
    key_column: str | None
    time_unit: str | None
    seed: int
    notes: list[str] = field(default_factory=list)
    block_tokens_given: bool = field(init=False)

    def __post_init__(self) -> None:
        if self.time_unit not in (None, *TIME_UNITS):
            raise ValueError(f"no time unit {self.time_unit!r}: there are {', '.join(TIME_UNITS)}")
        if self.key_column is not None:
            self.key_column = column_name(str(self.key_column))
            if self.key_column.strip("0") == "":
                raise ValueError("--key-column takes a column's name, or its number from 1")
        self.block_tokens_given = self.block_tokens is not ASSUMED_BLOCK_TOKENS
        self.block_tokens = int(self.block_tokens)

    def note(self, text: str) -> None:
        self.notes.append(text)

    def refuse_key_column(self, kind: str) -> None:
        if self.key_column:
            raise ValueError(f"--key-column doesn't apply to {kind}")


class Reader(ABC):
    """Takes a file's rows in order. A bad one raises `ValueError`."""

    description: str
    """The format, to follow "Read as"."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading

    @abstractmethod
    def add(self, row: Record) -> None: ...

    @abstractmethod
    def finish(self) -> Trace: ...
