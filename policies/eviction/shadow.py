"""What each policy would have done with the same accesses, and which has a real lead."""

import math
from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass

from affix.policies.cache import LRU, Cache
from affix.policies.interface import Entry, EvictionPolicy, Key

_REQUESTS_PER_FADE = 64
# LRU's rate of hits is taken to be 1 until about this many accesses say otherwise.
_ASSUMED_HITS = 2000


class Shadow:
    """Each key of the real cache is either with this one's policy or in `given_up`."""

    def __init__(self, policy: EvictionPolicy, resident: Container[Key]) -> None:
        self.policy = policy
        self.cache: Cache | None = None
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

    def evict(self) -> Key:
        key = self.policy.evict()
        if key in self._resident:
            self.given_up[key] = None
        if self.cache is not None and self.cache.is_protected(key):
            self._kept.add(key)
        else:
            self._used -= self._sizes.pop(key)
        return key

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


@dataclass(slots=True)
class HitTally:
    """The cost of a cache's hits, out of that of all that was `wanted`."""

    wanted: float = 0.0
    total: float = 0.0
    usable: float = 0.0
    """Without the blocks that follow a missing one."""
    _useless: Key = None

    def count(self, entry: Entry, hit: bool) -> None:
        self.wanted += entry.cost
        self.total += hit * entry.cost
        if hit and (entry.parent is None or entry.parent != self._useless):
            self.usable += entry.cost
            self._useless = None
        else:
            self._useless = entry.key


class Baseline(Shadow):
    """LRU's shadow, which says how far the real cache can afford to differ from it.

    Going back to LRU's order loses at most what LRU holds and the cache doesn't, once each. So
    while that stake is covered by the cache's lead and `tolerance`, it can't fall further behind.

    A block of a prefix is staked at only LRU's rate of hits, so there the bound is an estimate.
    In full, it would forgo a fifth of what `learned` wins on chats, most of which never return.
    """

    def __init__(self, capacity: int, resident: Container[Key], tolerance: float) -> None:
        super().__init__(LRU(capacity), resident)
        self.real = HitTally()
        self._own = HitTally()
        self._tolerance = tolerance
        self._stakes: dict[Key, float] = {}
        self._staked = 0.0

    def look_up(self, entry: Entry) -> bool:
        self.cancel_stake(entry.key)
        hit = super().look_up(entry)
        self._own.count(entry, hit)
        return hit

    def evict(self) -> Key:
        key = super().evict()
        self.cancel_stake(key)
        return key

    def stake(self, entry: Entry) -> bool:
        """Whether the cache can afford to evict this, which it then must."""
        if not self.orders(entry.key) or (self.cache and self.cache.is_protected(entry.key)):
            return True
        real, own = self.real, self._own
        stake = entry.cost
        if entry.parent is not None and stake:
            assumed = _ASSUMED_HITS * stake
            stake *= (own.total + assumed) / (own.wanted + assumed)
        lead = min(real.total - own.total, real.usable - own.usable)
        # One entry at least, or nothing could be won where LRU never hits.
        if self._staked + stake > lead + max(self._tolerance * own.usable, entry.cost):
            return False
        self._stakes[entry.key] = stake
        self._staked += stake
        return True

    def cancel_stake(self, key: Key) -> None:
        self._staked -= self._stakes.pop(key, 0)


class Scoreboard:
    """A request's entries tend to hit or miss together, so each request counts as one trial."""

    def __init__(self, players: int) -> None:
        self.scores = [0.0] * players
        # For each pair, the variance that their difference would have by chance alone.
        self._variances = [[0.0] * players for _ in range(players)]
        self._requests = 0

    def record(self, gains: Sequence[float], half_life: float) -> None:
        """Adds one request. Scores halve in `half_life` of them."""
        self._requests += 1
        if self._requests % _REQUESTS_PER_FADE == 0:
            fade = 0.5 ** (_REQUESTS_PER_FADE / half_life)
            self.scores = [fade * score for score in self.scores]
            self._variances = [[fade**2 * cell for cell in row] for row in self._variances]
        if min(gains) < max(gains):  # Only differences matter.
            for player, (gain, row) in enumerate(zip(gains, self._variances, strict=True)):
                self.scores[player] += gain
                for other, others_gain in enumerate(gains):
                    row[other] += (gain - others_gain) ** 2

    def challenger(self, leader: int) -> tuple[int, float]:
        """The top scorer, and its lead over `leader`: 0 within a standard deviation of chance."""
        best = self.scores.index(max(self.scores))
        lead = self.scores[best] - self.scores[leader]
        return best, lead if lead > math.sqrt(self._variances[best][leader]) else 0.0
