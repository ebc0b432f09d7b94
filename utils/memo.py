"""A cache of computed values, bounded by their total weight. It needs no more than a bare image."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_ENTRY_WEIGHT = 128


class Memo(Generic[K, V]):
    """Forgets the least recently used first. Safe to share between threads."""

    def __init__(self, capacity: int) -> None:
        self.weight = 0
        self._capacity = capacity
        self._entries = OrderedDict[K, tuple[V, int]]()
        self._lock = threading.Lock()

    def get(self, key: K, weight: int, compute: Callable[[], V]) -> V:
        if entry := self._entry(key):
            return entry[0]
        value = compute()
        self.put(key, weight, value)
        return value

    def find(self, key: K) -> V | None:
        return entry[0] if (entry := self._entry(key)) else None

    def put(self, key: K, weight: int, value: V) -> None:
        weight += _ENTRY_WEIGHT
        with self._lock:
            if weight <= self._capacity and key not in self._entries:
                self._entries[key] = value, weight
                self.weight += weight
            while self.weight > self._capacity:
                self.weight -= self._entries.popitem(last=False)[1][1]

    def forget(self, unwanted: Callable[[K], bool]) -> None:
        with self._lock:
            for key in [*filter(unwanted, self._entries)]:
                self.weight -= self._entries.pop(key)[1]

    def clear(self) -> None:
        self.forget(lambda key: True)

    def _entry(self, key: K) -> tuple[V, int] | None:
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
            return entry
