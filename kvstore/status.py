"""What the lower tiers tell about themselves. All of it pickles, without torch or Arrow."""

from collections.abc import Container
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from affix.policies.interface import EvictionState

TierName = Literal["host", "disk"]


class PinError(ValueError):
    """A pin doesn't fit its tier."""


class StoreError(OSError):
    """A store can't be started or reached."""


class Place(NamedTuple):
    """Where a copy of some KV is."""

    tier: TierName
    node: str | None = None
    """None for the asker's own node."""

    @property
    def route(self) -> tuple[TierName, bool]:
        """The tier, and whether it is on another node: what the cost of a load depends on."""
        return self.tier, self.node is not None


class TierContents(NamedTuple):
    """One replica's device or one node's lower tier, as last heard. Any thread may read it."""

    tier: str
    node: str
    capacity_bytes: int
    keys: Container[bytes]


@dataclass(frozen=True, slots=True)
class TierState:
    """One node's host or disk tier."""

    tier: str
    node: str
    capacity_bytes: int
    used_bytes: int
    pinned_bytes: int
    entries: int
    hits: int
    bytes_read: int
    bytes_written: int
    evictions: int
    errors: int
    spans: dict[str, int]
    """The tokens of each span that it holds, by public id."""
    epoch: str = ""
    """New each time the store starts, which it does without pins."""
    failing: bool = False
    """A read or write has stalled, and none has worked since."""
    eviction: EvictionState = field(default_factory=EvictionState)
