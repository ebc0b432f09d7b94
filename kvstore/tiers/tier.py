"""The index of one lower tier: what it holds, its byte budget and its counters."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from affix.kvstore.items import Item
from affix.kvstore.status import TierName, TierState
from affix.policies import make_policy
from affix.policies.cache import Cache, Entry

Listener = Callable[[TierName, bytes, bool], None]
"""Told a tier, a key, and whether the tier now holds it."""


@dataclass(slots=True)
class Held:
    item: Item
    size: int
    handle: object = None
    """The host tier's reference to the data."""

    def entry(self) -> Entry:
        item = self.item
        return Entry(item.key, self.size, item.tokens, item.parent, item.union)


class Tier:
    """Holds no data itself. Not thread-safe, except for look-ups in `held`."""

    def __init__(self, name: TierName, capacity: int, eviction: str, listener: Listener) -> None:
        self.name = name
        self.capacity = capacity
        self.held: dict[bytes, Held] = {}
        self.errors = 0
        self.bytes_written = 0
        self._hits = 0
        self._bytes_read = 0
        self._listener = listener
        self._cache = Cache(capacity, make_policy(eviction, max(capacity, 1)), self._evicted)
        self._victims: list[Held] = []
        self._span_keys: defaultdict[tuple[str, str], set[bytes]] = defaultdict(set)

    def make_room(self, held: Held) -> list[Held] | None:
        """Evicts for an item, and returns what went; None if it can't fit.

        `publish` or `remove` must follow, before room is made for another.
        """
        entry = held.entry()
        self._cache.observe([entry])
        admitted = self._cache.admit(entry)
        victims, self._victims = self._victims, []
        return victims if admitted else None

    def publish(self, held: Held) -> None:
        self.held[held.item.key] = held
        self.tag(held.item)
        self._listener(self.name, held.item.key, True)

    def tag(self, item: Item) -> None:
        """Notes the spans that read a held item. Different texts can have equal tokens."""
        held = self.held[item.key]
        span_ids = tuple(dict.fromkeys(held.item.span_ids + item.span_ids))
        held.item = replace(held.item, span_ids=span_ids)
        for span_id in item.span_ids:
            self._span_keys[item.tenant, span_id].add(item.key)

    def remove(self, key: bytes) -> None:
        self._cache.remove(key)
        if key in self.held:
            self._forget(key)

    def hit(self, keys: Sequence[bytes]) -> None:
        entries = [self.held[key].entry() for key in keys if key in self.held]
        if entries:
            self._cache.observe(entries)
        for entry in entries:
            self._cache.hit(entry)
            self._hits += 1
            self._bytes_read += entry.size

    def set_pinned(self, key: bytes, pinned: bool) -> None:
        if key in self.held:
            (self._cache.pin if pinned else self._cache.unpin)(key)

    def keys_of(self, span_ids: Iterable[str], tenant: str) -> set[bytes]:
        return {key for id in span_ids for key in self._span_keys.get((tenant, id), ())}

    def state(self, node: str, epoch: str) -> TierState:
        spans = {
            span_id: max(self.held[key].item.tokens for key in keys)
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
            evictions=self._cache.evictions,
            errors=self.errors,
            spans=spans,
            epoch=epoch,
        )

    def _evicted(self, entry: Entry) -> None:
        self._victims.append(self._forget(cast(bytes, entry.key)))

    def _forget(self, key: bytes) -> Held:
        held = self.held.pop(key)
        for span in ((held.item.tenant, span_id) for span_id in held.item.span_ids):
            self._span_keys[span].discard(key)
            if not self._span_keys[span]:
                del self._span_keys[span]
        self._listener(self.name, key, False)
        return held
