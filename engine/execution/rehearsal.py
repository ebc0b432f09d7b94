"""Steps that make an idle GPU compile its kernels, so that no request waits for one."""

from collections.abc import Iterator

import numpy as np

from affix.engine.attention.read_map import KVRun
from affix.engine.execution.plan import Chunk, MeasureAttention, ReadLogits, Readout, StepPlan

# Whatever the heads' grouping, these meet every size of tile.
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_KEYS = 4096
_STACKED_READS = 64


def rehearsal_plans(slots: int) -> Iterator[StepPlan]:
    """They write to the first of `slots`, and what they read may be anything."""
    runs = [KVRun(0, min(slots, _KEYS), 0)]

    def chunk(rows: int, readout: Readout) -> Chunk:
        zeros = np.zeros(rows, np.int64)
        return Chunk(0, zeros, zeros, zeros, runs, [readout], None)

    last = ReadLogits(np.zeros(1, np.int64))
    yield from (StepPlan([chunk(rows, last)]) for rows in _ROWS)
    yield StepPlan([chunk(1, last)] * _STACKED_READS)
    yield StepPlan([chunk(2, MeasureAttention(np.arange(2), runs))])
