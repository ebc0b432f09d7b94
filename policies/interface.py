"""What a cache holds, and what it asks of an eviction policy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

Key: TypeAlias = Any
"""Anything hashable: bytes in a server, integers in the simulator."""


class PolicyError(ValueError):
    """A policy can't be loaded, or broke its contract."""


class Entry(NamedTuple):
    """A span, or one block of an exact prefix."""

    key: Key
    size: int = 1
    """In the unit of the cache's capacity."""
    cost: float = 1.0
    """What computing it again would take, in any unit that the cache's entries share."""
    parent: Key | None = None
    """The prefix block before this one, without which it is useless."""
    group: Key | None = None
    """Its schema union: a request takes at most one entry of a group."""


@dataclass(frozen=True, slots=True)
class EvictionState:
    """Which policy orders a cache."""

    policy: str = ""
    configured: str = ""
    error: str | None = None
    """Why the configured policy was replaced by LRU."""


class EvictionPolicy(ABC):
    """Orders a cache's entries. Only `insert`, `hit`, `evict` and `remove` are required.

    A policy needn't track pins, entries in use or chains. If it gives up an entry that can't go
    yet, the cache sets that aside and asks for another.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    @abstractmethod
    def insert(self, entry: Entry) -> None:
        """Takes charge of an entry."""

    @abstractmethod
    def hit(self, entry: Entry) -> None:
        """One of its entries is used again."""

    @abstractmethod
    def evict(self) -> Key:
        """Gives up the entry that is worth least, and returns its key."""

    @abstractmethod
    def remove(self, entry: Entry) -> None:
        """One of its entries was deleted."""

    def observe(self, entries: Sequence[Entry]) -> None:  # noqa: B027
        """Sees all that a request asks for, in order, before any of it is looked up."""

    def miss(self, entry: Entry) -> None:  # noqa: B027
        """An entry is about to be inserted, and evictions may come first."""

    def release(self, entry: Entry) -> None:  # noqa: B027
        """The last request reading one of its entries has finished."""

    def restore(self, entry: Entry) -> None:
        """Takes back an entry that it gave up, and that the cache had to keep."""
        self.insert(entry)
