"""What is wrong with some PML, and where."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple

_LONGEST_QUOTE = 80
_NAMES_LISTED = 8
_NAMES_COMPARED = 2_000


class Location(NamedTuple):
    line: int
    column: int


class Remark(NamedTuple):
    """About something that is valid, but probably not what was meant."""

    reason: str
    place: Location

    def __str__(self) -> str:
        return str(PMLError(self.reason, self.place))


class PMLError(ValueError):
    """`line` and `column` count from 1, and are None where the cause has no one place."""

    def __init__(self, reason: str, place: Location | None = None) -> None:
        super().__init__(reason, place)
        self.reason = reason
        self.line = place.line if place else None
        self.column = place.column if place else None

    def __str__(self) -> str:
        where = "" if self.line is None else f"line {self.line}, column {self.column}: "
        return where + self.reason


def brief(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "…"


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = list(known)
    if close := difflib.get_close_matches(brief(name), names[:_NAMES_COMPARED], n=1, cutoff=0.5):
        return f"; did you mean {close[0]!r}?"
    more = ", …" if len(names) > _NAMES_LISTED else ""
    return f"; expected one of: {', '.join(names[:_NAMES_LISTED])}{more}" if names else ""
