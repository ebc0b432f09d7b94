"""The index of one lower tier: what it holds, its byte budget and its counters."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from affix.kvstore.entries import CacheEntry, span_lengths
from affix.kvstore.status import TierName, TierState
from affix.kvstore.tiers.block import Block, Keys
from affix.kvstore.tiers.files import Stored
from affix.policies import make_policy
from affix.policies.cache import Cache, Entry

Listener = Callable[[TierName, bytes, bool], None]
"""Told a tier, a key, and whether the tier now holds it."""


@dataclass(slots=True)
class Held:
    item: CacheEntry
    size: int
    pages: Keys = ()
    """Those of a run, which come and go together."""
    handle: object = None
    """The host tier's reference to the data."""
    used_at: float = field(default_factory=time.time)
    audited_at: float = field(default_factory=time.time)
    """When a span's retention was last known to agree with the registry."""

    @classmethod
    def of(cls, block: Block, size: int) -> "Held":
        item = replace(block.item, used_at=0.0)
        return cls(item, size, block.pages, used_at=block.item.used_at or time.time())

    @property
    def keys(self) -> Keys:
        return self.pages or (self.item.key,)

    @property
    def stored(self) -> Stored:
        return Stored(self.item.key, self.size, self.item.retention)


class Tier:
    """Holds no data itself. Not thread-safe, except for look-ups in `held`."""

    def __init__(self, name: TierName, capacity: int, eviction: str, listener: Listener) -> None:
        self.name = name
        self.capacity = capacity
        self.held: dict[bytes, Held] = {}
        """By key, so a run is there under each of its pages."""
        self.errors = 0
        self.bytes_written = 0
        self._hits = 0
        self._evictions = 0
        self._bytes_read = 0
        self._listener = listener
        policy = make_policy(eviction, max(capacity, 1))
        self._cache = Cache(capacity, policy, self._evicted, name=eviction)
        self._victims: list[Held] = []
        self.spans: dict[bytes, Held] = {}
        self._by_id: defaultdict[tuple[str, str], set[bytes]] = defaultdict(set)
        """By tenant and id, the blocks that its deletion removes."""

    def make_room(self, held: Held) -> list[Held] | None:
        """Evicts for an item, and returns what went; None if it can't fit.

        `publish` or `remove` must follow, before room is made for another.
        """
        entry = self._entry(held)
        self._cache.observe([entry])
        admitted = self._cache.admit(entry)
        victims, self._victims = self._victims, []
        return victims if admitted else None

    def publish(self, held: Held) -> None:
        self.held.update(dict.fromkeys(held.keys, held))
        self.tag(held.item)
        if held.item.is_span:
            self.spans[held.item.key] = held
        for key in held.keys:
            self._listener(self.name, key, True)

    def tag(self, item: CacheEntry) -> None:
        """Notes the spans that read a held item. Different texts can have equal tokens."""
        held = self.held[item.key]
        span_ids = tuple(dict.fromkeys(held.item.span_ids + item.span_ids))
        held.item = replace(held.item, span_ids=span_ids)
        for id in held.item.ids:
            self._by_id[item.tenant, id].add(item.key)

    def remove(self, key: bytes) -> None:
        """Takes a block's own key."""
        self._cache.remove(key)
        if key in self.held:
            self._forget(key)

    def blocks_of(self, keys: Iterable[bytes]) -> list[Held]:
        return list({held.item.key: held for held in map(self.held.get, keys) if held}.values())

    def blocks(self) -> list[Held]:
        """Any thread may ask."""
        return [held for key, held in self.held.copy().items() if key == held.item.key]

    def hit(self, keys: Sequence[bytes]) -> None:
        if entries := [*map(self._entry, self.blocks_of(keys))]:
            self._cache.observe(entries)
        for entry in entries:
            self._cache.hit(entry)
            self.held[entry.key].used_at = time.time()
            self._bytes_read += entry.size
        self._hits += sum(key in self.held for key in keys)

    def set_pinned(self, key: bytes, pinned: bool) -> None:
        if key in self.held:
            (self._cache.pin if pinned else self._cache.unpin)(key)

    def named(self, ids: Iterable[str], tenant: str) -> list[Held]:
        """The blocks that have any of these among their item's `ids`."""
        return self.blocks_of(key for id in ids for key in self._by_id.get((tenant, id), ()))

    def state(self, node: str, epoch: str, failing: bool) -> TierState:
        return TierState(
            tier=self.name,
            node=node,
            capacity_bytes=self.capacity,
            used_bytes=self._cache.used,
            pinned_bytes=self._cache.pinned,
            entries=len(self.held),
            hits=self._hits,
            bytes_read=self._bytes_read,
            bytes_written=self.bytes_written,
            evictions=self._evictions,
            errors=self.errors,
            spans=span_lengths(held.item for held in self.spans.values()),
            epoch=epoch,
            failing=failing,
            eviction=self._cache.eviction,
        )

    def _entry(self, held: Held) -> Entry:
        item = held.item
        before = self.held.get(item.parent) if item.parent else None
        parent = before.item.key if before else item.parent
        return Entry(item.key, held.size, item.cost or item.tokens, parent, item.union)

    def _evicted(self, entry: Entry) -> None:
        self._victims.append(victim := self._forget(cast(bytes, entry.key)))
        self._evictions += len(victim.keys)

    def _forget(self, key: bytes) -> Held:
        held = self.held[key]
        self.spans.pop(key, None)
        for name in ((held.item.tenant, id) for id in held.item.ids):
            self._by_id[name].discard(key)
            if not self._by_id[name]:
                del self._by_id[name]
        for each in held.keys:
            del self.held[each]
            self._listener(self.name, each, False)
        return held
