"""Finds the runs that a sequence of symbols shares with any of many known ones, at any offset.

Winnowing (Schleimer, Wilkerson and Aiken, 2003): of every few neighbouring windows, the one with
the lowest hash is a fingerprint. So two sequences that share a long enough run share one in it.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, repeat
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Owner = TypeVar("Owner")
Symbols = NDArray[np.unsignedinteger[Any]]
Hashes = NDArray[np.uint64]

MIN_RUN_TOKENS = 48
"""A shorter run turns up by chance, and saves little."""

_FACTORS = np.random.default_rng(0).integers(2**63, size=8, dtype=np.uint64) | 1
# Text that is everywhere is compared with only its latest few holders.
_CANDIDATES = 4
_ENTRIES_READ = 32
_LEVEL_RATIO = 8


class Fingerprints(NamedTuple):
    hashes: Hashes
    offsets: NDArray[np.intp]
    """Rising."""

    def where(self, wanted: NDArray[np.bool_]) -> "Fingerprints":
        return Fingerprints(self.hashes[wanted], self.offsets[wanted])


class CommonRun(NamedTuple):
    start: int
    end: int
    shift: int
    """Added to an offset in the run, it gives that in the known sequence."""


def window_hashes(symbols: Symbols, window: int) -> Hashes:
    """Of every `window` symbols in a row, a power of two. Each pass joins two windows into one."""
    hashes: Hashes = symbols.astype(np.uint64) * _FACTORS[-1]
    for doubling in range(window.bit_length() - 1):
        hashes = hashes[: -(1 << doubling)] * _FACTORS[doubling] + hashes[1 << doubling :]
    return hashes


def fingerprints(symbols: Symbols, window: int, spacing: int) -> Fingerprints:
    """Any `window + spacing - 1` symbols hold one, unless they only repeat the one before."""
    if len(symbols) < window + spacing - 1:
        return Fingerprints(np.empty(0, np.uint64), np.empty(0, np.intp))
    lowest = hashes = window_hashes(symbols, window)
    for doubling in range(spacing.bit_length() - 1):
        lowest = np.minimum(lowest[: -(1 << doubling)], lowest[1 << doubling :])
    changes = np.flatnonzero(np.concatenate(([True], lowest[1:] != lowest[:-1])))
    offsets = changes + sliding_window_view(hashes, spacing)[changes].argmin(1)
    return Fingerprints(lowest[changes], offsets)


def common_length(one: Symbols, other: Symbols) -> int:
    """How many symbols they open with alike. It costs as much as it finds."""
    done, most = 0, min(len(one), len(other))
    while done < most:
        end = min(most, 4 * done + 512)
        differs = one[done:end] != other[done:end]
        if differs[first := int(differs.argmax())]:
            return done + first
        done = end
    return most


class _Level(NamedTuple):
    hashes: Hashes
    """Rising, and among equals from the oldest."""
    places: Hashes
    """An owner's number, over an offset of 32 bits."""


class RunIndex(Generic[Owner]):
    """Sorted arrays that are merged as they grow, at 16 bytes a fingerprint. It holds no symbols.

    One thread at a time may change it, while any number search it.
    """

    def __init__(self) -> None:
        self._levels: list[_Level] = []
        self._owners: dict[int, Owner] = {}
        self._entries: dict[Owner, tuple[int, int]] = {}
        """Each one's number, and how many fingerprints it has."""
        self._numbers = count()
        self._dead = 0
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(level.hashes.nbytes + level.places.nbytes for level in self._levels)

    def add(
        self, owners: Sequence[Owner], found: Fingerprints, starts: Sequence[int] = (0,)
    ) -> None:
        """The fingerprints are those of the owners' sequences, end to end, each from its start."""
        which = np.searchsorted(starts, found.offsets, "right") - 1
        counts = np.bincount(which, minlength=len(owners)).tolist()
        with self._lock:
            numbers = [next(self._numbers) for _ in owners]
            self._owners.update(zip(numbers, owners, strict=True))
            self._entries.update(zip(owners, zip(numbers, counts, strict=True), strict=True))
        offsets = found.offsets - np.asarray(starts)[which]
        places = ((np.asarray(numbers)[which] << 32) | offsets).view(np.uint64)
        levels, merged = self._levels[:], [_Level(found.hashes, places)]
        size = len(places)
        purging = 2 * self._dead > sum(len(level.hashes) for level in levels)
        while levels and (purging or len(levels[-1].hashes) < _LEVEL_RATIO * size):
            merged.insert(0, levels.pop())
            size += len(merged[0].hashes)
        hashes, places = map(np.concatenate, zip(*merged, strict=True))
        if purging:
            with self._lock:
                living, self._dead = np.fromiter(self._owners, np.uint64), 0
            alive = np.isin(places >> 32, living)
            hashes, places = hashes[alive], places[alive]
        order = hashes.argsort(kind="stable")
        self._levels = [*levels, _Level(hashes[order], places[order])] if len(order) else levels

    def remove(self, owner: Owner) -> None:
        """Any thread may, at any time."""
        with self._lock:
            if entry := self._entries.pop(owner, None):
                del self._owners[entry[0]]
                self._dead += entry[1]

    def runs(
        self,
        symbols: Symbols,
        found: Fingerprints,
        symbols_of: Callable[[Owner], Symbols | None],
        worth: Callable[[Owner, CommonRun], float],
    ) -> Iterator[tuple[Owner, CommonRun]]:
        """From left to right, the run of most worth through each fingerprint that none has covered.

        An owner without symbols is passed over, and so is a run without worth.
        """
        levels = self._levels[::-1]
        ends = [level.hashes.searchsorted(found.hashes, "right") for level in levels]
        known_hash = np.zeros(len(found.hashes), bool)
        for level, end in zip(levels, ends, strict=True):
            known_hash |= level.hashes[end - 1] == found.hashes
        covered = 0
        tried: dict[tuple[Owner, int], int] = {}
        for index in np.flatnonzero(known_hash).tolist():
            if (at := int(found.offsets[index])) < covered:
                continue
            best, most, compared = None, 0.0, 0
            each = map(_places, levels, (end[index] for end in ends), repeat(found.hashes[index]))
            for place in chain.from_iterable(each):
                owner, shift = self._owners.get(place >> 32), (place & 0xFFFFFFFF) - at
                if owner is None or (known := symbols_of(owner)) is None:
                    continue
                if tried.get((owner, shift), 0) <= at:
                    before = common_length(symbols[covered:at][::-1], known[: at + shift][::-1])
                    after = common_length(symbols[at:], known[at + shift :])
                    run = CommonRun(at - before, at + after, shift)
                    tried[owner, shift] = run.end
                    if after and (value := worth(owner, run)) > most:
                        best, most = (owner, run), value
                if (compared := compared + 1) == _CANDIDATES:
                    break
            if best:
                yield best
                covered = best[1].end


def _places(level: _Level, end: int, wanted: np.uint64) -> list[int]:
    """Those of a hash that lie just before `end`, from the newest."""
    if level.hashes[end - 1] != wanted:
        return []
    near = slice(max(0, end - _ENTRIES_READ), end)
    return list(level.places[near][level.hashes[near] == wanted][::-1].tolist())
