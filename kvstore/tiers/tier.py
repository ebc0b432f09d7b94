"""The index of one lower tier: what it holds, its byte budget and its counters."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from affix.kvstore.items import Item, span_length
from affix.kvstore.status import TierName, TierState
from affix.kvstore.tiers.block import Keys
from affix.kvstore.tiers.files import Stored
from affix.policies import make_policy
from affix.policies.cache import Cache, Entry

Listener = Callable[[TierName, bytes, bool], None]
"""Told a tier, a key, and whether the tier now holds it."""


@dataclass(slots=True)
class Held:
    item: Item
    size: int
    pages: Keys = ()
    """Those of a run, which come and go together."""
    handle: object = None
    """The host tier's reference to the data."""

    @property
    def keys(self) -> Keys:
        return self.pages or (self.item.key,)

    @property
    def stored(self) -> Stored:
        return Stored(self.item.key, self.size)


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
        self._span_keys: defaultdict[tuple[str, str], set[bytes]] = defaultdict(set)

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
        for key in held.keys:
            self._listener(self.name, key, True)

    def tag(self, item: Item) -> None:
        """Notes the spans that read a held item. Different texts can have equal tokens."""
        held = self.held[item.key]
        span_ids = tuple(dict.fromkeys(held.item.span_ids + item.span_ids))
        held.item = replace(held.item, span_ids=span_ids)
        for span_id in item.span_ids:
            self._span_keys[item.tenant, span_id].add(item.key)

    def remove(self, key: bytes) -> None:
        """Takes a block's own key."""
        self._cache.remove(key)
        if key in self.held:
            self._forget(key)

    def blocks_of(self, keys: Iterable[bytes]) -> list[Held]:
        return list({held.item.key: held for held in map(self.held.get, keys) if held}.values())

    def hit(self, keys: Sequence[bytes]) -> None:
        if entries := [*map(self._entry, self.blocks_of(keys))]:
            self._cache.observe(entries)
        for entry in entries:
            self._cache.hit(entry)
            self._bytes_read += entry.size
        self._hits += sum(key in self.held for key in keys)

    def set_pinned(self, key: bytes, pinned: bool) -> None:
        if key in self.held:
            (self._cache.pin if pinned else self._cache.unpin)(key)

    def keys_of(self, span_ids: Iterable[str], tenant: str) -> set[bytes]:
        return {key for id in span_ids for key in self._span_keys.get((tenant, id), ())}

    def state(self, node: str, epoch: str, failing: bool) -> TierState:
        spans = {
            span_id: span_length(self.held[key].item for key in keys)
            for (_, span_id), keys in self._span_keys.items()
        }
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
            spans=spans,
            epoch=epoch,
            failing=failing,
            eviction=self._cache.eviction,
        )

    def _entry(self, held: Held) -> Entry:
        item = held.item
        before = self.held.get(item.parent) if item.parent else None
        parent = before.item.key if before else item.parent
        return Entry(item.key, held.size, item.tokens, parent, item.union)

    def _evicted(self, entry: Entry) -> None:
        self._victims.append(victim := self._forget(cast(bytes, entry.key)))
        self._evictions += len(victim.keys)

    def _forget(self, key: bytes) -> Held:
        held = self.held[key]
        for span in ((held.item.tenant, span_id) for span_id in held.item.span_ids):
            self._span_keys[span].discard(key)
            if not self._span_keys[span]:
                del self._span_keys[span]
        for each in held.keys:
            del self.held[each]
            self._listener(self.name, each, False)
        return held
