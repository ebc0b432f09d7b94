"""The LRU cache that `adaptive` keeps score against."""

import math
from collections import OrderedDict

from affix.policies.interface import Entry, Key

# A lead counts beyond this share of its score, and this many standard deviations of pure chance.
# Copying LRU wins nothing back, so a lead taken on luck would last.
_TOLERANCE = 0.003
_DEVIATIONS = 1.5
# Scores halve in 20,000 requests.
_FADE = 0.5 ** (1 / 20_000)


class ShadowLRU:
    """Holds keys alone, in the same room as ours. A hit scores its entry's cost."""

    def __init__(self) -> None:
        self._sizes: OrderedDict[Key, int] = OrderedDict()
        self._used = 0
        self._score = self._lead = self._variance = 0.0
        # A request's entries tend to hit or miss together, so it counts as one trial.
        self._lead_in_request = 0.0

    @property
    def is_ahead(self) -> bool:
        return self._lead > max(_TOLERANCE * self._score, _DEVIATIONS * math.sqrt(self._variance))

    def access(self, entry: Entry, we_hit: bool) -> None:
        if entry.key in self._sizes:
            self._sizes.move_to_end(entry.key)
            self._score += entry.cost
            if not we_hit:
                self._lead_in_request += entry.cost
        else:
            self._sizes[entry.key] = entry.size
            self._used += entry.size
            if we_hit:
                self._lead_in_request -= entry.cost

    def next_request(self, room: int) -> None:
        while self._used > room:
            self._used -= self._sizes.popitem(False)[1]
        self._score *= _FADE
        self._lead = _FADE * (self._lead + self._lead_in_request)
        self._variance = _FADE**2 * (self._variance + self._lead_in_request**2)
        self._lead_in_request = 0.0
