"""A parsed schema, and the whitespace rules for its runs of text."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, takewhile

from affix.pml.errors import Location, Remark
from affix.pml.markup import Verbatim

ROLES = ("system", "user", "assistant")
_OPAQUE = "\0"
"""Stands for what isn't whitespace whatever it holds. No source text has one."""


@dataclass(frozen=True, slots=True)
class Param:
    name: str
    length: int
    """The tokens reserved for the argument."""
    scaffold: str = ""
    """Text that holds the room while the module is encoded."""


@dataclass(frozen=True, slots=True)
class DocumentsParam(Param):
    """Takes any number of texts, of any length, and places each as a span."""

    length: int = 1


@dataclass(frozen=True, slots=True)
class Run:
    """Text between tags, never empty, with its parameters."""

    pieces: tuple[str | Param, ...]


@dataclass(frozen=True, slots=True)
class Turn:
    role: str
    children: tuple["Node", ...]


@dataclass(frozen=True, slots=True)
class Module:
    name: str
    children: tuple["Node", ...]
    cache: bool = True
    place: Location | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Union:
    members: tuple[Module, ...]
    scaffold: str | None = None
    """The member that stands in while the surrounding text is encoded."""


@dataclass(frozen=True, slots=True)
class Scaffold:
    """Modules that are also encoded together."""

    name: str
    children: tuple["Node", ...]


Node = Run | Turn | Module | Union | Scaffold


@dataclass(frozen=True)
class Schema:
    name: str
    children: tuple[Node, ...]
    lead_in: str | None = field(default=None, repr=False)
    """Sample text that its modules are encoded behind."""
    place: Location | None = field(default=None, repr=False, compare=False)
    warnings: tuple[Remark, ...] = field(default=(), repr=False, compare=False)

    @cached_property
    def digest(self) -> bytes:
        """Equal for schemas that mean the same, however their files are laid out."""
        # Prompt functions are named by this, so it stays what it was for a schema without one.
        lead_in = "" if self.lead_in is None else repr(self.lead_in)
        return hashlib.sha256(f"{self!r}{lead_in}".encode()).digest()

    @cached_property
    def size(self) -> int:
        """Its characters and reserved tokens, and a little for each tag."""
        return sum(map(_size, self.children))


def in_scope(children: Iterable[Node]) -> Iterator[Node]:
    """Every node under a module or schema, but not those inside its modules."""
    for node in children:
        yield node
        if isinstance(node, Union):
            yield from node.members
        elif isinstance(node, Turn | Scaffold):
            yield from in_scope(node.children)


def modules(children: Iterable[Node], within: str = "") -> Iterator[tuple[str, Module]]:
    """Each module at any depth, with its path, such as `plan/days`."""
    for node in in_scope(children):
        if isinstance(node, Module):
            yield within + node.name, node
            yield from modules(node.children, f"{within}{node.name}/")


def _size(node: Node) -> int:
    if isinstance(node, Run):
        return sum(
            piece.length if isinstance(piece, Param) else len(piece) for piece in node.pieces
        )
    return 256 + sum(map(_size, node.members if isinstance(node, Union) else node.children))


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
