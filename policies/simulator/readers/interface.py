"""What the readers of all formats share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from datetime import datetime

from affix.policies.simulator.readers import cells
from affix.policies.simulator.trace import BLOCK_TOKENS, Trace
from affix.utils.records import Record, column_name

TIME_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
"""How many make a second."""
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_UNIX_SECONDS = (1e9, 4e9)
# Fractions of a millisecond, and over 100 requests a second, are less likely than seconds.
_LEAST_GAP_MS = 10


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


class TraceReader(ABC):
    """Takes a file's rows in order. A bad one raises `ValueError`."""

    description: str
    """The format, to follow "Read as"."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading

    @abstractmethod
    def add(self, row: Record) -> None: ...

    @abstractmethod
    def finish(self) -> Trace: ...


class Clock:
    def __init__(self, reading: Reading, column: str, unit: str | None = None) -> None:
        """`unit` is the format's own, if it has one."""
        self._reading = reading
        self._column = column
        self._unit = unit
        self._times: list[float | datetime | None] = []

    def add(self, row: Record) -> None:
        time = cells.time(row, self._column)
        if self._times and type(time) is not type(self._times[0]):
            if time is None or self._times[0] is None:
                raise ValueError(
                    f"either every request has a {self._column} or none, and this one differs"
                )
            raise ValueError(f"{self._column} has both dates and plain numbers")
        self._times.append(time)

    def seconds(self) -> list[float | None]:
        """One for each row. Notes how they were read."""
        numbers = [time for time in self._times if isinstance(time, float)]
        if numbers:
            unit, reason = self._unit_of(numbers)
            seconds = [number / TIME_UNITS[unit] for number in numbers]
            how = f"in {_UNIT_NAMES[unit]} ({reason})"
        else:
            seconds = [time.timestamp() for time in self._times if isinstance(time, datetime)]
            how = "as dates"
        if not seconds:
            self._reading.note("no times, so each request waits for the one before")
            return [None] * len(self._times)
        self._reading.note(f"{self._column} {how}, over {max(seconds) - min(seconds):,.6g} s")
        return [*seconds]

    def _unit_of(self, numbers: list[float]) -> tuple[str, str]:
        if self._reading.time_unit:
            return self._reading.time_unit, "as asked"
        first, last = min(numbers), max(numbers)
        for unit, per_second in TIME_UNITS.items():
            if _UNIX_SECONDS[0] <= first / per_second <= last / per_second < _UNIX_SECONDS[1]:
                return unit, "they look like Unix times; --time-unit overrides"
        if self._unit:
            return self._unit, "as the format has it; --time-unit overrides"
        dense = last - first < _LEAST_GAP_MS * (len(numbers) - 1)
        if dense and not all(number.is_integer() for number in numbers):
            return "s", "guessed from their fractions and small gaps; --time-unit overrides"
        return "ms", "assumed; --time-unit overrides"
