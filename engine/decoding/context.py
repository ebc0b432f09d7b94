"""Where a sequence's KV is: its write map and its read map."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from affix.engine.attention.read_map import Indices, KVRun
from affix.kvstore.device.pool import PagePool


@dataclass(eq=False)
class Context:
    """Private rows in rising order of position, and the shared runs that they read beside.

    Row i lives in slot i of `pages`. The list is its owner's, who grows it ahead of each pass.
    """

    pool: PagePool
    pages: list[int]
    tokens: Indices
    positions: Indices
    shared: Sequence[KVRun] = field(default_factory=list)
    computed: int = 0
    """How many of the first rows have their KV in every layer."""

    def slots(self, start: int, end: int) -> Indices:
        ranges = self.pool.slot_ranges(self.pages, start, end)
        return np.concatenate([np.arange(slot, slot + length) for slot, length in ranges])

    def runs(self, rows: int) -> list[KVRun]:
        """The shared runs, and the first `rows` private rows."""
        runs = list(self.shared)
        row = 0
        for slot, length in self.pool.slot_ranges(self.pages, 0, rows):
            positions = self.positions[row : row + length]
            scattered = positions[-1] - positions[0] >= length
            runs.append(KVRun(slot, length, int(positions[0]), 0, positions if scattered else None))
            row += length
        return runs

    def row_at(self, position: int) -> int:
        """The first row at or after a position."""
        return int(self.positions.searchsorted(position))
