"""What the first rank and the others say to each other, pickled, over Unix sockets."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from affix.engine.execution.setup import Setup
from affix.kvstore.transfer.copier import Loads

Line = Literal["steps", "copies", "pulse"]
"""Each rank has one connection for each. It opens with its rank and its line."""
LINES: tuple[Line, ...] = ("steps", "copies", "pulse")
PULSE_SECONDS = 0.5


class Assignment(NamedTuple):
    """A rank answers with the pages that it has room for. The pool's size follows, then plans."""

    setup: Setup
    size: int
    threads: int
    meeting_port: int


class ReadPages(NamedTuple):
    pages: Sequence[int]
    tokens: int


class WritePages(NamedTuple):
    loads: Loads


class Failure(NamedTuple):
    """A rank's last words."""

    reason: str
