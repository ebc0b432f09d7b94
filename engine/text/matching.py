"""Finds known texts that a prompt holds whole, however many are known."""

import threading
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterator
from itertools import compress, count
from operator import ne
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from affix.engine.requests.run_index import window_hashes

T = TypeVar("T")

MIN_CHARACTERS = 32
"""Shorter text is never matched: it would turn up by chance, and save nothing."""

_SIEVE_BITS = 21
_FIRST_PROBE = 256
# Text made to resemble the known texts everywhere is given up on, so that work stays linear.
_COMPARED_PER_CHARACTER = 32
_COMPARED_ANYWAY = 1 << 16


class TextIndex:
    """Holds references to its texts, and no copies. Safe to use from several threads.

    Each window of a prompt is hashed, and looked up among the hashes of the texts' openings.
    Texts that open alike are kept sorted, so that a shared header costs only a bisection.
    """

    def __init__(self) -> None:
        self._by_opening: dict[int, list[str]] = {}
        self._sieve = np.zeros(1 << _SIEVE_BITS, bool)
        """By a hash's top bits. It spares most windows a lookup, so a stale mark does no harm."""
        self._lock = threading.Lock()

    def add(self, text: str) -> None:
        """The text must not be there yet."""
        if len(text) >= MIN_CHARACTERS:
            opening = _opening(text)
            with self._lock:
                if alike := self._by_opening.get(opening):
                    insort(alike, text)
                else:
                    self._by_opening[opening] = [text]
                    self._sieve[opening >> 64 - _SIEVE_BITS] = True

    def remove(self, text: str) -> None:
        """The text must be there."""
        if len(text) >= MIN_CHARACTERS:
            opening = _opening(text)
            with self._lock:
                alike = self._by_opening[opening]
                del alike[bisect_left(alike, text)]
                if not alike:
                    del self._by_opening[opening]

    def find(self, prompt: str, accept: Callable[[str], T | None]) -> Iterator[tuple[int, T]]:
        """The start of each match, and what `accept` made of its text. None passes a text over.

        Of texts that overlap, the one that starts first wins, and then the longest.
        """
        if len(prompt) < MIN_CHARACTERS:
            return
        hashes = window_hashes(_codes(prompt), MIN_CHARACTERS)
        starts = np.flatnonzero(self._sieve[(hashes >> 64 - _SIEVE_BITS).view(np.int64)])
        allowance = _COMPARED_ANYWAY + _COMPARED_PER_CHARACTER * len(prompt)
        matched_to = 0
        for start, opening in zip(starts.tolist(), hashes[starts].tolist(), strict=True):
            if start < matched_to or opening not in self._by_opening:
                continue
            with self._lock:
                texts, compared = _prefixes(self._by_opening.get(opening, []), prompt, start)
            for text in texts:
                if (accepted := accept(text)) is not None:
                    matched_to = start + len(text)
                    yield start, accepted
                    break
            if (allowance := allowance - compared) < 0:
                return


def _prefixes(texts: list[str], prompt: str, start: int) -> tuple[list[str], int]:
    """The sorted texts that the prompt has at `start`, longest first, and the work that took."""
    size = _FIRST_PROBE
    while True:
        probe = prompt[start : start + size]
        end = bisect_right(texts, probe)
        if len(probe) < size or end == len(texts) or not texts[end].startswith(probe):
            break
        size *= 4
    found, compared = [], len(probe)
    while end:
        # Whatever else fits sorts before this one, and within what it shares with the probe.
        nearest = texts[end - 1]
        if probe.startswith(nearest):
            found.append(probe := nearest)
        else:
            probe = probe[: next(compress(count(), map(ne, probe, nearest)))]
        compared += len(probe)
        end = bisect_right(texts, probe, hi=end - 1)
    return found, compared


# The hash is linear, so that of one window is a single product.
_WEIGHTS = window_hashes(np.eye(MIN_CHARACTERS, dtype=np.uint32), MIN_CHARACTERS)[0]


def _opening(text: str) -> int:
    return int(_codes(text[:MIN_CHARACTERS]) @ _WEIGHTS)


def _codes(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
