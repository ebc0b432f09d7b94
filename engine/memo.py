"""A cache of computed values, bounded by their total weight."""

import threading
import warnings
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from cachetools import LRUCache

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_ENTRY_WEIGHT = 128


class Memo(Generic[K, V]):
    """Forgets the least recently used first. Safe to share between threads."""

    def __init__(self, capacity: int) -> None:
        self._entries: LRUCache[K, tuple[V, int]] | None = None
        self._lock = threading.Lock()
        try:
            import cachetools
        except ImportError:  # A bare GPU image has only what torch and transformers need.
            warnings.warn("without cachetools, repeated work is done again", stacklevel=1)
        else:
            self._entries = cachetools.LRUCache(capacity, getsizeof=itemgetter(1))

    @property
    def weight(self) -> float:
        return self._entries.currsize if self._entries else 0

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
        if self._entries is not None and weight <= self._entries.maxsize:
            with self._lock:
                self._entries.setdefault(key, (value, weight))

    def forget(self, unwanted: Callable[[K], bool]) -> None:
        if self._entries is not None:
            with self._lock:
                for key in [*filter(unwanted, self._entries)]:
                    del self._entries[key]

    def clear(self) -> None:
        if self._entries is not None:
            with self._lock:
                self._entries.clear()

    def _entry(self, key: K) -> tuple[V, int] | None:
        with self._lock:
            return None if self._entries is None else self._entries.get(key)
