"""A policy that learns from the workload what is worth keeping."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush

from affix.policies.eviction.history import AccessHistory, Cohort
from affix.policies.interface import Entry, EvictionPolicy, Key

# Worth changes slowly, so in a large cache a ranking serves for this many accesses.
_RANKING_INTERVAL = 32

_LaneKey = tuple[int, int]
"""A kind of entry, and its cost per unit of size as a power of two."""


@dataclass(slots=True, eq=False)
class _CohortRun:
    """The resident entries of one cohort and lane, in prompt order."""

    cohort: Cohort
    lane: _LaneKey
    keys: OrderedDict[Key, None] = field(default_factory=OrderedDict)


class Learned(EvictionPolicy):
    """Evicts what promises the least recomputation saved per unit of room and time.

    Worth rises and then falls with age, so the least of a kind is at one end of its queue. There
    is a bounded number of kinds, which makes an eviction O(1).
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._history = AccessHistory()
        self._lanes: dict[_LaneKey, OrderedDict[Cohort, _CohortRun]] = {}
        self._runs: dict[Key, _CohortRun] = {}
        # Entries that the current request is about to hit, and that go only as a last resort.
        self._wanted: dict[Key, Entry] = {}
        # The ends of the lanes, by worth. Made when first needed, and again once stale.
        self._candidates: list[tuple[float, int, _LaneKey, int, _CohortRun]] | None = None
        self._accesses_since_ranking = 0
        self._nominated = 0
        # Runs leave their lanes lazily: one that is emptied often refills at once.
        self._emptied: dict[_CohortRun, None] = {}
        self._announced = False

    def observe(self, entries: Sequence[Entry]) -> None:
        self._announced = True
        self._advance(entries)

    def miss(self, entry: Entry) -> None:
        if not self._announced:
            self._advance([entry])

    def insert(self, entry: Entry) -> None:
        cohort = self._history.cohort(entry)
        density = entry.cost / (entry.size or 1)
        lane = (cohort.row, round(math.log2(density)) if density > 0 else -64)
        queue = self._lanes.get(lane)
        if queue is None:
            queue = self._lanes[lane] = OrderedDict()
        run = queue.get(cohort)
        if run is None:
            run = queue[cohort] = _CohortRun(cohort, lane)
            if self._candidates is not None:
                heappush(self._candidates, self._candidate(run))
        run.keys[entry.key] = None
        self._runs[entry.key] = run

    def hit(self, entry: Entry) -> None:
        if not self._announced:
            self._advance([entry])
        self.remove(entry)
        self.insert(entry)

    def evict(self) -> Key:
        if not self._runs:
            return self._wanted.popitem()[0]
        if self._candidates is None:
            self._candidates = [
                self._candidate(run) for queue in self._lanes.values() for run in _ends(queue)
            ]
            heapify(self._candidates)
        while not self._candidates[0][-1].keys:
            self._retire(heappop(self._candidates)[-1])
        key = next(reversed(self._candidates[0][-1].keys))
        self._unlink(key)
        return key

    def remove(self, entry: Entry) -> None:
        if self._wanted.pop(entry.key, None) is None:
            self._unlink(entry.key)

    def _advance(self, entries: Sequence[Entry]) -> None:
        self._accesses_since_ranking += len(entries)
        if self._accesses_since_ranking >= min(_RANKING_INTERVAL, len(self._runs) // 32):
            self._candidates, self._accesses_since_ranking = None, 0
        while self._emptied:
            self._retire(self._emptied.popitem()[0])
        while self._wanted:
            self.insert(self._wanted.popitem()[1])
        self._history.tidy(len(self._runs))
        self._history.observe(entries)
        for entry in entries:
            if entry.key in self._runs:
                self._unlink(entry.key)
                self._wanted[entry.key] = entry

    def _candidate(self, run: _CohortRun) -> tuple[float, int, _LaneKey, int, _CohortRun]:
        self._nominated += 1
        worth = math.ldexp(self._history.worth(run.cohort), run.lane[1])
        return worth, run.cohort.born, run.lane, self._nominated, run

    def _unlink(self, key: Key) -> None:
        run = self._runs.pop(key)
        del run.keys[key]
        if not run.keys:
            self._emptied[run] = None

    def _retire(self, run: _CohortRun) -> None:
        queue = self._lanes.get(run.lane)
        if run.keys or queue is None or queue.get(run.cohort) is not run:
            return
        del queue[run.cohort]
        if not queue:
            del self._lanes[run.lane]
        elif self._candidates is not None:
            for end in _ends(queue):
                heappush(self._candidates, self._candidate(end))


def _ends(queue: OrderedDict[Cohort, _CohortRun]) -> tuple[_CohortRun, _CohortRun]:
    return next(iter(queue.values())), next(reversed(queue.values()))
