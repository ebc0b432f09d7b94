"""The offline reference, which reads the rest of the trace."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from affix.policies.eviction.frequency import Ranking
from affix.policies.interface import Entry, EvictionPolicy, Key


class Future:
    """When each key is accessed, counting through a whole trace, and how far the replay is."""

    def __init__(self, requests: Iterable[Sequence[Entry]]) -> None:
        self._positions: dict[Key, list[int]] = {}
        self._ends: list[int] = []
        position = 0
        for entries in requests:
            for entry in entries:
                self._positions.setdefault(entry.key, []).append(position)
                position += 1
            self._ends.append(position)
        self.start = self.end = 0

    def begin(self, request: int) -> None:
        self.start = self._ends[request - 1] if request else 0
        self.end = self._ends[request]

    def next_use(self, key: Key, earliest: float) -> float:
        positions = self._positions.get(key, ())
        index = bisect_left(positions, earliest)
        return positions[index] if index < len(positions) else math.inf


class Belady(EvictionPolicy):
    """Evicts what is needed last. Optimal for one cache of equal entries; otherwise a guide."""

    def __init__(self, capacity: int, future: Future) -> None:
        super().__init__(capacity)
        self._future = future
        self._latest = Ranking()
        self._soonest = Ranking()
        self._cursor = 0.0

    def insert(self, entry: Entry) -> None:
        future = self._future
        use = future.next_use(entry.key, max(self._cursor, future.start))
        if use < future.end:  # That is this very access.
            self._cursor = use + 1
            use = future.next_use(entry.key, self._cursor)
        self._place(entry.key, use)

    def hit(self, entry: Entry) -> None:
        self.insert(entry)

    def restore(self, entry: Entry) -> None:
        self._place(entry.key, self._future.next_use(entry.key, self._future.start))

    def evict(self) -> Key:
        # An awaited use may have gone to another replica, or been served by a higher tier.
        while (awaited := self._soonest.lowest())[1] < self._future.start:
            self._place(awaited[0], self._future.next_use(awaited[0], self._future.start))
        key, _ = self._latest.pop()
        self._soonest.remove(key)
        return key

    def remove(self, entry: Entry) -> None:
        self._latest.remove(entry.key)
        self._soonest.remove(entry.key)

    def _place(self, key: Key, use: float) -> None:
        self._latest.place(key, -use)
        self._soonest.place(key, use)
