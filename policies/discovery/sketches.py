"""Fixed-size summaries of which token sequences have been seen before."""

from bisect import bisect_left, bisect_right

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.uint32]
Hashes = NDArray[np.uint64]

_WINDOW = 4
_MEAN_CHUNK = 12
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


class Chunks:
    """A sequence cut wherever its last few tokens hash low, so equal text is cut alike anywhere."""

    def __init__(self, tokens: Tokens, seed: int) -> None:
        windows = tokens.astype(np.uint64) + np.uint64(1)
        wide = windows.copy()
        for back in range(1, _WINDOW):
            windows *= _ODD
            windows[back:] += wide[:-back]
        windows = _scramble(windows)
        is_cut = windows < np.uint64(2**64 // _MEAN_CHUNK)
        is_cut[1:] &= windows[1:] != windows[:-1]  # One token repeated is one chunk.
        last_tokens = is_cut.nonzero()[0]

        windows = (windows ^ np.uint64(seed)) * _ODD
        self.cuts: list[int] = (last_tokens + 1).tolist()
        """Chunk i is `tokens[cuts[i]:cuts[i + 1]]`."""
        sums = windows.cumsum()[last_tokens]
        self.hashes: Hashes = sums[1:] - sums[:-1]
        weights = np.arange(1, 2 * len(tokens), 2, dtype=np.uint64)
        self.prefixes: Hashes = (windows * weights).cumsum()
        """Element i hashes `tokens[: i + 1]`."""
        self.prefixes_at_cuts = self.prefixes[last_tokens]

    def within(self, part: range) -> slice:
        """The chunks that lie wholly in a part of the sequence."""
        first, stop = bisect_left(self.cuts, part.start), bisect_right(self.cuts, part.stop)
        return slice(first, max(first, stop - 1))


class FrequencySketch:
    """A count-min sketch whose counts halve as it fills, so it follows current traffic."""

    def __init__(self, bits: int = 22) -> None:
        self._counts = np.zeros((2, 1 << bits), dtype=np.uint8)
        self._mask = np.uint64((1 << bits) - 1)
        self._additions = 0

    def add(self, hashes: Hashes) -> NDArray[np.uint8]:
        """Counts each distinct hash once, and returns how often each had been counted before."""
        low, high = self._counts
        cells = hashes & self._mask, (hashes >> _HALF) & self._mask
        before: NDArray[np.uint8] = np.minimum(low[cells[0]], high[cells[1]])
        after = np.minimum(before, 254) + 1
        low[cells[0]] = np.maximum(low[cells[0]], after)
        high[cells[1]] = np.maximum(high[cells[1]], after)
        self._additions += len(hashes)
        if self._additions > len(low) // 4:
            self._counts >>= 1
            self._additions = 0
        return before


class RecentPrefixes:
    """A table of prefix hashes, in which a newcomer overwrites whatever has its slot."""

    def __init__(self, bits: int = 19) -> None:
        self._table = np.zeros(1 << bits, dtype=np.uint64)
        self._shift = np.uint64(64 - bits)

    def longest(self, prefixes: Hashes) -> int:
        found = (self._table.take(self._slots(prefixes)) == prefixes).nonzero()[0]
        return int(found[-1]) + 1 if len(found) else 0

    def add(self, prefixes: Hashes) -> None:
        self._table[self._slots(prefixes)] = prefixes

    def _slots(self, prefixes: Hashes) -> NDArray[np.int64]:
        return (prefixes >> self._shift).view(np.int64)


def _scramble(values: Hashes) -> Hashes:
    values = (values ^ (values >> _HALF)) * _ODD
    return (values ^ (values >> np.uint64(29))) * _ODD
