"""Policies that keep queues: SIEVE, and those that remember what they evicted."""

from collections import OrderedDict

from affix.policies.interface import Entry, EvictionPolicy, Key
from affix.policies.parameters import check_range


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


class _Queue(OrderedDict[Key, int]):
    """Sizes by key, oldest first, with their total."""

    total = 0

    def add(self, key: Key, size: int) -> None:
        self[key] = size
        self.total += size

    def discard(self, key: Key) -> bool:
        size = self.pop(key, None)
        self.total -= size or 0
        return size is not None

    def take_oldest(self) -> tuple[Key, int]:
        key, size = self.popitem(last=False)
        self.total -= size
        return key, size


class ARC(EvictionPolicy):
    """ARC (Megiddo and Modha, FAST 2003), with its lists measured by size."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._recent, self._frequent = _Queue(), _Queue()
        self._recent_ghosts, self._frequent_ghosts = _Queue(), _Queue()
        self._recent_target = 0.0
        self._returning_from: _Queue | None = None

    def miss(self, entry: Entry) -> None:
        self._returning_from = None
        recent, frequent = self._recent_ghosts, self._frequent_ghosts
        for ghosts, others, sign in (recent, frequent, 1), (frequent, recent, -1):
            if entry.key in ghosts:
                step = sign * entry.size * max(others.total / (ghosts.total or 1), 1)
                self._recent_target = min(max(self._recent_target + step, 0), self.capacity)
                ghosts.discard(entry.key)
                self._returning_from = ghosts

    def insert(self, entry: Entry) -> None:
        queue = self._recent if self._returning_from is None else self._frequent
        queue.add(entry.key, entry.size)
        self._returning_from = None
        recent, frequent = self._recent_ghosts, self._frequent_ghosts
        while recent and self._recent.total + recent.total > self.capacity:
            recent.take_oldest()
        room = 2 * self.capacity - self._recent.total - self._frequent.total - recent.total
        while frequent and frequent.total > room:
            frequent.take_oldest()

    def hit(self, entry: Entry) -> None:
        if entry.key in self._frequent:
            self._frequent.move_to_end(entry.key)
        else:
            self._recent.discard(entry.key)
            self._frequent.add(entry.key, entry.size)

    def evict(self) -> Key:
        excess = self._recent.total - self._recent_target
        over = excess > 0 or (excess == 0 and self._returning_from is self._frequent_ghosts)
        if self._recent and (over or not self._frequent):
            queue, ghosts = self._recent, self._recent_ghosts
        else:
            queue, ghosts = self._frequent, self._frequent_ghosts
        key, size = queue.take_oldest()
        ghosts.add(key, size)
        return key

    def remove(self, entry: Entry) -> None:
        if not self._recent.discard(entry.key):
            self._frequent.discard(entry.key)

    def restore(self, entry: Entry) -> None:
        self._recent_ghosts.discard(entry.key)
        queue = self._frequent if self._frequent_ghosts.discard(entry.key) else self._recent
        queue.add(entry.key, entry.size)


class S3FIFO(EvictionPolicy):
    """S3-FIFO (Yang et al., SOSP 2023): a small queue screens entries for the main one.

    `small` and `ghost` are those queues' shares of the capacity. `promote` hits pass the screen.
    """

    _MOST_HITS = 3

    def __init__(
        self, capacity: int, small: float = 0.1, ghost: float = 0.9, promote: int = 2
    ) -> None:
        super().__init__(capacity)
        check_range("small", small, 0, 1)
        check_range("ghost", ghost, 0, 100)
        check_range("promote", promote, 1, self._MOST_HITS)
        self._small, self._main, self._ghosts = _Queue(), _Queue(), _Queue()
        self._main_room = capacity - int(capacity * small)
        self._ghost_room = int(capacity * ghost)
        self._hits_to_promote = promote
        self._hits: dict[Key, int] = {}
        self._returning = False
        self._filling = True

    def miss(self, entry: Entry) -> None:
        self._returning = self._ghosts.discard(entry.key)

    def insert(self, entry: Entry) -> None:
        overflow = self._filling and self._small.total >= self.capacity - self._main_room
        queue = self._main if self._returning or overflow else self._small
        queue.add(entry.key, entry.size)
        self._hits[entry.key] = 0
        self._returning = False

    def hit(self, entry: Entry) -> None:
        if self._hits[entry.key] < self._MOST_HITS:
            self._hits[entry.key] += 1

    def evict(self) -> Key:
        self._filling = False
        if self._main.total <= self._main_room:
            while self._small:
                key, size = self._small.take_oldest()
                if self._hits.pop(key) < self._hits_to_promote:
                    self._ghosts.add(key, size)
                    while self._ghosts.total > self._ghost_room:
                        self._ghosts.take_oldest()
                    return key
                self._main.add(key, size)
                self._hits[key] = 0
        while True:
            key, size = self._main.take_oldest()
            hits = self._hits.pop(key)
            if not hits:
                return key
            self._main.add(key, size)
            self._hits[key] = hits - 1

    def remove(self, entry: Entry) -> None:
        del self._hits[entry.key]
        if not self._small.discard(entry.key):
            self._main.discard(entry.key)

    def restore(self, entry: Entry) -> None:
        queue = self._small if self._ghosts.discard(entry.key) else self._main
        queue.add(entry.key, entry.size)
        self._hits[entry.key] = 0
