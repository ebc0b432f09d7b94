"""A priority queue whose items can be moved and removed."""

from heapq import heapify, heappop, heappush

from affix.policies.interface import Key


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
