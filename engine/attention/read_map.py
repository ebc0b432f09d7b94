"""The read map: the slots of the pool that each query attends to. No torch."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class KVRun(NamedTuple):
    """Keys in consecutive slots of the pool, in rising order of position."""

    slot: int
    length: int
    position: int
    """Where the first key sits in the assembled prompt. Masks, windows and ALiBi go by this."""
    shift: int = 0
    """The keys were rotated at their position less this, so a query is turned back by as much."""
    positions: Indices | None = None
    """Each key's position, where they are not consecutive."""
    hidden: NDArray[np.bool_] | None = None
    """Keys to leave out."""

    @classmethod
    def over(
        cls, ranges: Iterable[tuple[int, int]], position: int, shift: int = 0
    ) -> list["KVRun"]:
        """Consecutive positions, in slots that are given as (first, how many)."""
        runs = []
        for slot, length in ranges:
            runs.append(cls(slot, length, position, shift))
            position += length
        return runs

    def key_positions(self) -> Indices:
        if self.positions is not None:
            return self.positions
        return np.arange(self.position, self.position + self.length)


class Read(NamedTuple):
    """The next `rows` queries of a batch, in rising order of position, and all that they read.

    Runs come in any order, and may hold keys that no query sees. Every query sees at least one.
    Reads over a shared span have runs with the same `slot` and `length`.
    """

    rows: int
    runs: Sequence[KVRun]
