"""Policies that count uses."""

import math
from collections import OrderedDict
from dataclasses import dataclass
from heapq import heapify, heappop, heappush

from affix.policies.interface import Entry, EvictionPolicy, Key


class Ranking:
    """Keys by rank, the earliest placed first among equals. O(log n) amortized."""

    def __init__(self) -> None:
        self._current: dict[Key, tuple[float, int, Key]] = {}
        self._heap: list[tuple[float, int, Key]] = []
        self._placed = 0

    def __len__(self) -> int:
        return len(self._current)

    def place(self, key: Key, rank: float) -> None:
        self._placed += 1
        item = self._current[key] = (rank, self._placed, key)
        heappush(self._heap, item)
        if len(self._heap) > 2 * len(self._current) + 64:
            self._heap = list(self._current.values())
            heapify(self._heap)

    def remove(self, key: Key) -> None:
        del self._current[key]

    def lowest(self) -> tuple[Key, float]:
        while self._current.get(self._heap[0][2]) is not self._heap[0]:
            heappop(self._heap)
        rank, _, key = self._heap[0]
        return key, rank

    def pop(self) -> tuple[Key, float]:
        key, rank = self.lowest()
        del self._current[key]
        return key, rank


class LFU(EvictionPolicy):
    """Evicts the entry with the fewest uses since it came in."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._ranking = Ranking()
        self._uses: dict[Key, int] = {}
        self._last_evicted_rank = 0.0

    def insert(self, entry: Entry) -> None:
        self._uses[entry.key] = 0
        self.hit(entry)

    def hit(self, entry: Entry) -> None:
        uses = self._uses[entry.key] = self._uses[entry.key] + 1
        self._ranking.place(entry.key, self._rank(entry, uses))

    def evict(self) -> Key:
        key, self._last_evicted_rank = self._ranking.pop()
        del self._uses[key]
        return key

    def remove(self, entry: Entry) -> None:
        self._ranking.remove(entry.key)
        del self._uses[entry.key]

    def _rank(self, entry: Entry, uses: int) -> float:
        return uses


class GDSF(LFU):
    """GreedyDual-Size-Frequency (Cherkasova, 1998): uses x recompute cost / size, with ageing."""

    def _rank(self, entry: Entry, uses: int) -> float:
        return self._last_evicted_rank + uses * entry.cost / (entry.size or 1)


@dataclass(slots=True)
class _UnionUses:
    members: int = 0
    uses: int = 0


class SchemaAware(EvictionPolicy):
    """LRU, but a union's members compete for its requests, and are kept by their share of them.

    A member chosen more than an even share stays longer than LRU would keep it, and one chosen
    less goes sooner. Shares are remembered after an eviction.
    """

    _REMEMBERED = 1 << 14
    # Counts stop here, so that a new favourite can catch up.
    _MOST_USES = 64

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._ranking = Ranking()
        self._inserted = 0
        self._unions: dict[Key, _UnionUses] = {}
        self._uses: OrderedDict[tuple[Key, Key], int] = OrderedDict()

    def insert(self, entry: Entry) -> None:
        self._inserted += 1
        self.hit(entry)

    def hit(self, entry: Entry) -> None:
        if entry.group is not None:
            self._count(entry)
        self.restore(entry)

    def restore(self, entry: Entry) -> None:
        rank = float(self._inserted)
        if uses := self._uses.get((entry.group, entry.key)):
            union = self._unions[entry.group]
            # An unused entry lasts for about as many insertions as there are entries.
            rank += len(self._ranking) * math.log(uses * union.members / union.uses)
        self._ranking.place(entry.key, rank)

    def evict(self) -> Key:
        return self._ranking.pop()[0]

    def remove(self, entry: Entry) -> None:
        self._ranking.remove(entry.key)

    def _count(self, entry: Entry) -> None:
        union = self._unions.setdefault(entry.group, _UnionUses())
        before = self._uses.pop((entry.group, entry.key), 0)
        after = self._uses[entry.group, entry.key] = min(before + 1, self._MOST_USES)
        union.members += before == 0
        union.uses += after - before
        if len(self._uses) > max(self._REMEMBERED, 4 * len(self._ranking)):
            (group, _), uses = self._uses.popitem(last=False)
            union = self._unions[group]
            union.members -= 1
            union.uses -= uses
            if not union.members:
                del self._unions[group]
