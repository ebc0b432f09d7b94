"""A cache of keys alone, which shows what a policy would have done with the same accesses."""

from collections import OrderedDict
from collections.abc import Container

from affix.policies.interface import CacheView, Entry, EvictionPolicy, Key


class Shadow:
    """Each key of the real cache is either with this one's policy or in `given_up`."""

    def __init__(self, policy: EvictionPolicy, resident: Container[Key]) -> None:
        self.policy = policy
        self.cache: CacheView | None = None
        self.given_up: OrderedDict[Key, None] = OrderedDict()
        """What the real cache holds and this policy wouldn't, in the order that it let go."""
        self._savings = 0.0
        self._resident = resident
        self._sizes: dict[Key, int] = {}
        self._used = 0
        # Given up, but pinned or being read, so they take room here as they do there.
        self._kept: set[Key] = set()

    def look_up(self, entry: Entry) -> bool:
        """Counts a hit, or else makes room for `insert`."""
        if entry.key in self._sizes:
            if entry.key in self._kept:
                self.restore(entry)
            self.policy.hit(entry)
            self._savings += entry.cost
            return True
        self.policy.miss(entry)
        room = self.policy.capacity - (self.cache.reserved if self.cache is not None else 0)
        while self._used + entry.size > room and len(self._sizes) > len(self._kept):
            self.evict()
        return False

    def take_savings(self) -> float:
        """The cost of its hits since the last call."""
        savings, self._savings = self._savings, 0.0
        return savings

    def insert(self, entry: Entry) -> None:
        if entry.key not in self._sizes:
            self._add(entry)
            self.policy.insert(entry)

    def evict(self) -> None:
        key = self.policy.evict()
        if key in self._resident:
            self.given_up[key] = None
        if self.cache is not None and self.cache.is_protected(key):
            self._kept.add(key)
        else:
            self._used -= self._sizes.pop(key)

    def release(self, entry: Entry) -> None:
        if entry.key in self._kept:
            self.restore(entry)
        if entry.key in self._sizes:
            self.policy.release(entry)

    def restore(self, entry: Entry) -> None:
        if not self.orders(entry.key):
            self._kept.discard(entry.key)
            self._add(entry)
            self.policy.restore(entry)

    def remove(self, entry: Entry) -> None:
        self.given_up.pop(entry.key, None)
        if self.orders(entry.key):
            self.policy.remove(entry)
        self._kept.discard(entry.key)
        self._used -= self._sizes.pop(entry.key, 0)

    def orders(self, key: Key) -> bool:
        return key in self._sizes and key not in self._kept

    def _add(self, entry: Entry) -> None:
        self.given_up.pop(entry.key, None)
        self._used += entry.size - self._sizes.get(entry.key, 0)
        self._sizes[entry.key] = entry.size
