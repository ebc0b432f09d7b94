"""What each policy would have done with the same accesses, and which has a real lead."""

import math
from collections import OrderedDict
from collections.abc import Container, Sequence

from affix.policies.cache import Cache
from affix.policies.interface import Entry, EvictionPolicy, Key

_REQUESTS_PER_FADE = 64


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
