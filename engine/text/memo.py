"""A cache of computed values, bounded by their total weight."""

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
        self._capacity = capacity
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._lock = threading.Lock()
        self.weight = 0

    def get(self, key: K, weight: int, compute: Callable[[], V]) -> V:
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                return entry[0]
        value = compute()
        weight += _ENTRY_WEIGHT
        with self._lock:
            if weight <= self._capacity and key not in self._entries:
                self._entries[key] = (value, weight)
                self.weight += weight
                while self.weight > self._capacity:
                    self.weight -= self._entries.popitem(last=False)[1][1]
        return value
