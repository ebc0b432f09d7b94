"""The whitespace rules for a run of text."""

from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile

from affix.pml.markup import Verbatim
from affix.pml.tree import Param, Run

_OPAQUE = "\0"
"""Stands for what isn't whitespace whatever it holds. No source text has one."""


def tidy(pieces: Sequence[str | Param]) -> Run | None:
    """Drops the indentation common to all lines but the first, then the space around the run."""
    opaque = [piece for piece in pieces if isinstance(piece, Param | Verbatim)]
    text = "".join(_OPAQUE if isinstance(piece, Param | Verbatim) else piece for piece in pieces)
    first, *between = dedent(text).strip().split(_OPAQUE)
    return run_of([first, *(piece for pair in zip(opaque, between, strict=True) for piece in pair)])


def run_of(pieces: Iterable[str | Param]) -> Run | None:
    """Joins neighbouring strings."""
    joined: list[str | Param] = []
    for is_text, group in groupby(filter(None, pieces), key=lambda piece: isinstance(piece, str)):
        same = list(group)
        joined += ["".join(map(str, same))] if is_text else same
    return Run(tuple(joined)) if joined else None


def dedent(text: str) -> str:
    first, *lines = text.split("\n")
    indents = [line[: len(line) - len(line.lstrip())] for line in lines if line.strip()]
    # What the first and last in sorted order share, all share.
    pairs = zip(min(indents, default=""), max(indents, default=""), strict=False)
    margin = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    return "\n".join([first, *(line[margin:] for line in lines)])
