"""A parsed schema."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from affix.pml.errors import Location, Remark

ROLES = ("system", "user", "assistant")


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
