"""The default policy, which follows the best of four as far as it can without trailing LRU."""

from collections.abc import Callable, Sequence

from affix.policies.cache import LRU, Cache, WatchingPolicy
from affix.policies.eviction.learned import Learned
from affix.policies.eviction.queues import ARC, S3FIFO
from affix.policies.eviction.shadow import Baseline, Scoreboard, Shadow
from affix.policies.interface import Entry, EvictionPolicy, Key, PolicyError
from affix.policies.parameters import check_range

_CANDIDATES: dict[str, Callable[[int], EvictionPolicy]] = {
    "learned": Learned,
    "lru": LRU,
    "arc": ARC,
    "s3fifo": S3FIFO,
}
# A change of leader throws away what only the old one held. A lead must be worth this share of it.
_SWITCH_COST = 0.1
# A large cache takes longer to show a difference, so scores last this many requests an entry.
_MEMORY_PER_ENTRY = 16


class Adaptive(WatchingPolicy):
    """Runs each candidate on keys alone, and evicts what the leader has given up.

    `start` leads at first, by `head_start` times the cost of a full cache. Scores halve in
    `memory` requests, or more in a large cache. It stakes no more than it has won over LRU, and
    `tolerance` times LRU's savings.
    """

    def __init__(
        self,
        capacity: int,
        start: str = "auto",
        head_start: float = 0.3,
        memory: int = 20_000,
        tolerance: float = 0.015,
    ) -> None:
        super().__init__(capacity)
        if start not in ("auto", *_CANDIDATES):
            raise PolicyError(f"start must be auto, {', '.join(_CANDIDATES)}, not {start!r}")
        check_range("head_start", head_start, 0, 1000)
        check_range("memory", memory, 1, 10**12)
        check_range("tolerance", tolerance, 0, 1000)
        self._start: str | None = start
        self._head_start = head_start
        self._memory = memory
        self._entries: dict[Key, Entry] = {}
        self._total_cost = 0.0
        self._baseline = Baseline(capacity, self._entries, tolerance)
        self._shadows = [
            self._baseline if make is LRU else Shadow(make(capacity), self._entries)
            for make in _CANDIDATES.values()
        ]
        self._scoreboard = Scoreboard(len(self._shadows))
        self._leader = self._shadows[0]
        self._announced = False
        self._seen_chain = self._seen_several = False

    def watch(self, cache: Cache) -> None:
        for shadow in self._shadows:
            shadow.cache = cache

    def observe(self, entries: Sequence[Entry]) -> None:
        self._announced = True
        self._seen_several |= len(entries) > 1
        self._score_request()
        for shadow in self._shadows:
            shadow.policy.observe(entries)
        if given_up := self._leader.given_up:
            for entry in entries:
                if entry.key in given_up:
                    given_up.move_to_end(entry.key)

    def miss(self, entry: Entry) -> None:
        self._baseline.real.count(entry, hit=False)
        if not self._announced:
            self._score_request()
        for shadow in self._shadows:
            shadow.look_up(entry)

    def insert(self, entry: Entry) -> None:
        self._take(entry)
        for shadow in self._shadows:
            shadow.insert(entry)

    def hit(self, entry: Entry) -> None:
        self._baseline.real.count(entry, hit=True)
        if not self._announced:
            self._score_request()
        for shadow in self._shadows:
            if not shadow.look_up(entry):
                shadow.insert(entry)

    def evict(self) -> Key:
        if self._start:
            self._choose_first_leader(self._start)
        while not self._leader.given_up:
            self._leader.evict()
        key = next(iter(self._leader.given_up))
        if not (baseline := self._baseline).stake(self._entries[key]):
            while not baseline.given_up:
                baseline.evict()
            # The newest, since the older ones are those that were kept for the leader.
            key = next(reversed(baseline.given_up))
        self._total_cost -= self._entries.pop(key).cost
        for shadow in self._shadows:
            shadow.given_up.pop(key, None)
        return key

    def remove(self, entry: Entry) -> None:
        self._total_cost -= self._entries.pop(entry.key).cost
        for shadow in self._shadows:
            shadow.remove(entry)

    def release(self, entry: Entry) -> None:
        for shadow in self._shadows:
            shadow.release(entry)

    def restore(self, entry: Entry) -> None:
        self._take(entry)
        self._baseline.cancel_stake(entry.key)
        self._leader.restore(entry)
        for shadow in self._shadows:
            if not shadow.orders(entry.key):
                shadow.given_up[entry.key] = None

    def _take(self, entry: Entry) -> None:
        self._entries[entry.key] = entry
        self._total_cost += entry.cost
        if entry.parent is not None:
            self._seen_chain = True

    def _choose_first_leader(self, name: str) -> None:
        """Until the cache is full all candidates hit alike, so this is a bet.

        `learned` knows prefix chains, and needs time to learn. In a stream of lone accesses, as
        in block I/O, S3-FIFO's gains come late, from old entries that following another would
        have lost for good. Among requests for several spans, the scores tell soon enough.
        """
        head_start = self._head_start
        if name == "auto":
            name = "learned" if self._seen_chain else "s3fifo"
            if self._seen_several and not self._seen_chain:
                head_start = 0
        first = list(_CANDIDATES).index(name)
        self._leader, self._start = self._shadows[first], None
        self._scoreboard.scores[first] += head_start * self._total_cost

    def _score_request(self) -> None:
        shadows, entries = self._shadows, len(self._entries)
        gains = [shadow.take_savings() for shadow in shadows]
        self._scoreboard.record(gains, max(self._memory, _MEMORY_PER_ENTRY * entries))
        best, lead = self._scoreboard.challenger(shadows.index(self._leader))
        if lead * entries > _SWITCH_COST * self._total_cost * len(shadows[best].given_up):
            self._leader = shadows[best]
