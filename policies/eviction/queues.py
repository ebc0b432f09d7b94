"""Policies that keep a single queue."""

from collections import OrderedDict

from affix.policies.interface import Entry, EvictionPolicy, Key


class FIFO(EvictionPolicy):
    """Evicts in order of arrival."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._queue: OrderedDict[Key, None] = OrderedDict()

    def insert(self, entry: Entry) -> None:
        self._queue[entry.key] = None

    def hit(self, entry: Entry) -> None:
        pass

    def evict(self) -> Key:
        return self._queue.popitem(False)[0]

    def remove(self, entry: Entry) -> None:
        del self._queue[entry.key]


class LRU(FIFO):
    """Evicts what has gone unused for longest."""

    def hit(self, entry: Entry) -> None:
        self._queue.move_to_end(entry.key)

    def release(self, entry: Entry) -> None:
        self._queue.move_to_end(entry.key)


class Sieve(EvictionPolicy):
    """SIEVE (Zhang et al., NSDI 2024): a hand sweeps from old to new, and spares what was hit."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        # One queue, cut at the hand. A value says whether the entry was hit since it passed.
        self._behind: OrderedDict[Key, bool] = OrderedDict()
        self._ahead: OrderedDict[Key, bool] = OrderedDict()

    def insert(self, entry: Entry) -> None:
        self._ahead[entry.key] = False

    def hit(self, entry: Entry) -> None:
        self._side(entry.key)[entry.key] = True

    def evict(self) -> Key:
        while True:
            key, visited = self._ahead.popitem(last=False)
            if visited:
                self._behind[key] = False
            self._wrap()
            if not visited:
                return key

    def remove(self, entry: Entry) -> None:
        del self._side(entry.key)[entry.key]
        self._wrap()

    def _side(self, key: Key) -> OrderedDict[Key, bool]:
        return self._ahead if key in self._ahead else self._behind

    def _wrap(self) -> None:
        if not self._ahead:
            self._ahead, self._behind = self._behind, self._ahead
