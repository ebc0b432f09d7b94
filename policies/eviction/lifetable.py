"""Learns how soon each kind of entry is used again, and so what holding one is worth."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Spell = tuple[int, int, float]
"""A wait for reuse: the row of its kind, its length in requests, and its weight."""

# Ages fall in bins that grow by about 40%. A bin includes its upper edge.
AGE_EDGES = [0, *sorted({round(2 ** (step / 2)) for step in range(48)})]
_EDGES = np.array(AGE_EDGES, dtype=np.float64)
_WIDTHS = np.diff(_EDGES)
_BINS = len(_WIDTHS)
# How many reuses in a bin count as much as the estimate from a broader kind.
_PRIOR = 8.0
# The same for all bins together, when that estimate is scaled to fit.
_SCALE_PRIOR = 2.0
# Evidence fades over this many reuses.
_MEMORY = 20_000


class LifeTable:
    """Reuses and time spent waiting, by kind and age, with old evidence fading.

    A kind is a tuple whose first item is its family. One with little evidence takes its family's
    curve, scaled to how often it is reused. With none at all, worth falls with age, as in LRU.
    """

    def __init__(self) -> None:
        self.reused: list[Spell] = []
        self.abandoned: list[Spell] = []
        self.worth: list[list[float]] = []
        """By row and age bin: the most reuses per request held that keeping an entry can yield."""
        self._rows: dict[tuple[Hashable, ...], int] = {}
        self._families: dict[Hashable, list[int]] = {}
        self._reuses = np.zeros((0, _BINS))
        self._waited = np.zeros((0, _BINS))
        self._open = np.zeros((0, _BINS))

    def row(self, kind: tuple[Hashable, ...]) -> int:
        row = self._rows.get(kind)
        if row is None:
            row = self._rows[kind] = len(self._rows)
            self._families.setdefault(kind[0], []).append(row)
            for name in "_reuses", "_waited", "_open":
                setattr(self, name, np.pad(getattr(self, name), ((0, 1), (0, 0))))
            self.worth = _worth(self._hazards()).tolist()
        return row

    def refit(self, waiting: Sequence[Spell]) -> None:
        """Takes in the spells that ended since the last fit, and all those still open."""
        reuses, until_reuse = self._tally(self.reused)
        _, until_abandoned = self._tally(self.abandoned)
        _, still_open = self._tally(waiting)
        fade = np.exp(-reuses.sum() / _MEMORY)
        waited = np.maximum(until_reuse + until_abandoned + still_open - self._open, 0)
        self._reuses = fade * self._reuses + reuses
        self._waited = fade * self._waited + waited
        self._open = still_open
        self.reused.clear()
        self.abandoned.clear()
        self.worth = _worth(self._hazards()).tolist()

    def _tally(self, spells: Sequence[Spell]) -> tuple[Floats, Floats]:
        """By row and bin: the weight of spells that end there, and the time all spent there."""
        rows, ages, weights = np.array(spells, dtype=np.float64).reshape(-1, 3).T
        bins = np.clip(np.searchsorted(_EDGES, ages) - 1, 0, _BINS - 1)
        cells = rows.astype(np.int64) * _BINS + bins
        shape = (len(self._rows), _BINS)
        ending = np.bincount(cells, weights, shape[0] * _BINS).reshape(shape)
        partly = np.bincount(cells, weights * (ages - _EDGES[bins]), shape[0] * _BINS)
        passing = np.cumsum(ending[:, ::-1], axis=1)[:, ::-1] - ending
        return ending.astype(np.float64), passing * _WIDTHS + partly.reshape(shape)

    def _hazards(self) -> Floats:
        """The chance of reuse per request, by row and bin."""
        overall = _shrink(self._reuses.sum(0), self._waited.sum(0), 0.2 / _EDGES[1:])
        hazards = np.empty_like(self._reuses)
        for rows in self._families.values():
            reuses, waited = self._reuses[rows], self._waited[rows]
            family = _shrink(reuses.sum(0), waited.sum(0), overall)
            hazards[rows] = _shrink(reuses, waited, family)
        return hazards


def _shrink(reuses: Floats, waited: Floats, prior: Floats) -> Floats:
    """Rates drawn toward the prior curve, once that is scaled to fit them overall."""
    expected = (waited * prior).sum(-1, keepdims=True)
    scaled = prior * (reuses.sum(-1, keepdims=True) + _SCALE_PRIOR) / (expected + _SCALE_PRIOR)
    rates: Floats = (reuses + _PRIOR) / (waited + _PRIOR / scaled)
    return rates


def _worth(hazards: Floats) -> Floats:
    """From each age, the best ratio of expected reuses to time held over all ages of giving up."""
    reuse = -np.expm1(-hazards * _WIDTHS)
    held = reuse / hazards
    best = hazards.copy()
    reuses, time = reuse, held
    for reach in range(1, _BINS):
        # Holding for one more bin: this one, and then what the next would have done.
        stays = 1 - reuse[:, :-reach]
        reuses = reuse[:, :-reach] + stays * reuses[:, 1:]
        time = held[:, :-reach] + stays * time[:, 1:]
        np.maximum(best[:, :-reach], reuses / time, out=best[:, :-reach])
    return best
