"""Evicted KV that is on its way to the store. Safe to use from several threads."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from affix.kvstore.items import Item
from affix.kvstore.tiers.block import Block, Keys


class Spilled(NamedTuple):
    item: Item
    keys: Keys
    size: int
    read: Callable[[], Block]


class Backlog:
    def __init__(self, capacity: int) -> None:
        self.capacity = self._room = capacity
        self._queue: dict[bytes, Spilled] = {}
        self._by_key: dict[bytes, Spilled] = {}
        self._lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self._queue)

    def find(self, key: bytes) -> Spilled | None:
        return self._by_key.get(key)

    def make_room(self, size: int) -> None:
        """A chain is evicted from its end, and is useless without its start: the oldest go."""
        with self._lock:
            while size > self._room:
                self.remove(next(iter(self._queue.values())))

    def add(self, spilled: Spilled) -> None:
        with self._lock:
            self._queue[spilled.item.key] = spilled
            self._by_key.update(dict.fromkeys(spilled.keys, spilled))
            self._room -= spilled.size

    def oldest_first(self) -> list[Spilled]:
        with self._lock:
            return list(self._queue.values())

    def remove(self, spilled: Spilled) -> None:
        with self._lock:
            if self._queue.get(spilled.item.key) is spilled:
                del self._queue[spilled.item.key]
                self._room += spilled.size
                for key in spilled.keys:
                    del self._by_key[key]
