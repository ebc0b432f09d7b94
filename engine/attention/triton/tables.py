"""A read map as the flat integer tables that the Triton kernel walks."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from affix.engine.attention.read_map import Indices, Read

Table = NDArray[np.int32]

RUN_FIELDS = 6
"""Slot, length, first position, last position, where its positions are listed (or -1), shift."""
SHIFT_FIELD = 5
TILE_FIELDS = 4
"""First lane, end lane, first run, end run. A tile of zeros does nothing."""
HIDDEN = -1
"""The listed position of a hidden key."""
_ALIGNMENT = 4
"""Triton builds a kernel anew for pointers that aren't multiples of 16 bytes."""


class ReadTables:
    """A batch's runs, and a position for each key of the runs that are scattered or have holes."""

    def __init__(self, reads: Sequence[Read]) -> None:
        runs: list[tuple[int, ...]] = []
        listed: list[NDArray[np.int64]] = []
        listed_keys = 0
        self._rows = [0, *accumulate(read.rows for read in reads)]
        self._runs = [0]
        for read in reads:
            for run in read.runs:
                if not run.length:
                    continue
                first, last, at = run.position, run.position + run.length - 1, -1
                if run.positions is not None or run.hidden is not None:
                    positions = run.key_positions()
                    first, last, at = positions[0], positions[-1], listed_keys
                    if run.hidden is not None:
                        positions = np.where(run.hidden, HIDDEN, positions)
                    listed.append(positions)
                    listed_keys += run.length
                runs.append((run.slot, run.length, first, last, at, run.shift))
            self._runs.append(len(runs))
        self.runs: Table = np.array(runs, np.int32).reshape(-1, RUN_FIELDS)
        self.key_positions: Table = np.concatenate([np.empty(0, int), *listed], dtype=np.int32)

    def tiles(self, reads: Iterable[int], group: int, lanes: int) -> Table:
        """Cuts the reads at these indices into tiles of at most `lanes` lanes."""
        tiles = []
        for index in reads:
            start, end = self._rows[index] * group, self._rows[index + 1] * group
            runs = self._runs[index], self._runs[index + 1]
            # Last rows first: under a causal mask they take longest.
            for lane in reversed(range(start, end, lanes)):
                tiles.append((lane, min(lane + lanes, end), *runs))
        return np.array(tiles, np.int32).reshape(-1, TILE_FIELDS)

    def with_tiles(self, tiles: Sequence[Table], positions: Indices) -> list[Table]:
        """All that the device needs: tiles, runs, the queries' positions, and the listed keys'."""
        return [*tiles, self.runs, positions.astype(np.int32), self.key_positions]


class DeviceTables:
    """Tables of fixed sizes in one device buffer, which one copy fills without waiting."""

    def __init__(
        self, sizes: Sequence[int], device: torch.device, dtype: torch.dtype = torch.int32
    ) -> None:
        # Never empty, because an empty tensor has no address to give a kernel.
        self._starts = [0, *accumulate((size // _ALIGNMENT + 1) * _ALIGNMENT for size in sizes)]
        self._sizes = sizes
        self._buffer = torch.empty(self._starts[-1], dtype=dtype, device=device)
        self.tables: list[Tensor] = [
            self._buffer[start : start + max(size, 1)]
            for start, size in zip(self._starts, sizes, strict=False)
        ]

    def fits(self, tables: Sequence[NDArray[np.integer]]) -> bool:
        return all(table.size <= size for table, size in zip(tables, self._sizes, strict=True))

    def fill(self, tables: Sequence[NDArray[np.integer]]) -> None:
        """Short tables are padded with zeros, except the last, whose tail is left as it was."""
        used = self._starts[-2] + tables[-1].size
        # A fresh staging tensor each time: torch keeps it from reuse until the copy has run.
        staging = torch.zeros(used, dtype=self._buffer.dtype, pin_memory=self._buffer.is_cuda)
        flat = staging.numpy()
        for start, table in zip(self._starts, tables, strict=False):
            flat[start : start + table.size] = table.ravel()
        self._buffer[:used].copy_(staging, non_blocking=True)
