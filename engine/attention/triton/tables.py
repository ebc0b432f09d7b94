"""The flat integer tables that the attention kernels walk, and their way to the device."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Table = NDArray[np.int32]

# A part is one row's result over some of its keys. Places count from the start of the `Heap`.
JOB_FIELDS = 8
"""First lane, end lane, first run's place, runs, split, splits, row 0's part, parts a row.

With no parts, the result is final. A job of zeros does nothing.
"""
RUN_FIELDS = 7
"""Slot, length, first position, last position, turn, place of its positions, of its mask."""
CASCADE_FIELDS = 7
"""First lane, end lane, first entry's place, slot, first key, end key, piece."""
ENTRY_FIELDS = 5
"""Row, its position less the run's, turn, place of its mask, first part."""
MERGE_FIELDS = 3
"""Row, first part, parts."""
ABSENT = -1

_ALIGNMENT = 4
"""Triton builds a kernel anew for pointers that aren't multiples of 16 bytes."""
_MASK_BITS = 128
"""Masks are padded to this, so that a block of keys never reads past one."""
_PADDING = np.zeros(_MASK_BITS, bool)


class Heap:
    """The tables whose sizes vary most, end to end. Masks come first, with a bit for each key."""

    def __init__(self, masks: Sequence[NDArray[np.bool_]]) -> None:
        padded = [part for mask in masks for part in (mask, _PADDING[: -len(mask) % _MASK_BITS])]
        bits = np.packbits(np.concatenate([_PADDING, *padded]), bitorder="little")
        self._parts: list[NDArray[np.integer]] = [bits.view(np.int32)]
        self.size = self._parts[0].size
        words = (-(-len(mask) // _MASK_BITS) * _MASK_BITS // 32 for mask in masks)
        places = accumulate(words, initial=_MASK_BITS // 32)
        self._masks = dict(zip(map(id, masks), places, strict=False))

    def mask(self, hidden: NDArray[np.bool_] | None) -> int:
        return ABSENT if hidden is None else self._masks[id(hidden)]

    def add(self, values: NDArray[np.integer]) -> int:
        self._parts.append(values.ravel())
        self.size += values.size
        return self.size - values.size

    def joined(self) -> Table:
        return np.concatenate(self._parts, dtype=np.int32)


class DeviceTables:
    """Tables of fixed sizes in one device buffer, which one copy fills without waiting."""

    def __init__(self, sizes: Sequence[int], buffer: Tensor) -> None:
        """The last table takes the rest of `buffer`, and has no entry in `sizes`."""
        self._starts = _starts(sizes)
        self._buffer = buffer
        # Never empty, because an empty tensor has no address to give a kernel.
        self.tables: list[Tensor] = [
            buffer[start : start + max(size, 1)]
            for start, size in zip(self._starts, sizes, strict=False)
        ]
        self.tables.append(buffer[self._starts[-1] :])

    @classmethod
    def holding(cls, tables: Sequence[NDArray[np.integer]], device: torch.device) -> "DeviceTables":
        sizes = [table.size for table in tables]
        made = cls(sizes[:-1], torch.empty(_starts(sizes)[-1], dtype=torch.int32, device=device))
        made.fill(tables)
        return made

    def fill(self, tables: Sequence[NDArray[np.integer]]) -> bool:
        """Pads all but the last with zeros. Returns False if there is no room for the last."""
        used = self._starts[-1] + tables[-1].size
        if used > len(self._buffer):
            return False
        # A fresh staging tensor each time: torch keeps it from reuse until the copy has run.
        staging = torch.empty(used, dtype=self._buffer.dtype, pin_memory=self._buffer.is_cuda)
        flat = staging.numpy()
        flat[: self._starts[-1]] = 0
        for start, table in zip(self._starts, tables, strict=True):
            flat[start : start + table.size] = table.ravel()
        self._buffer[:used].copy_(staging, non_blocking=True)
        return True


def _starts(sizes: Sequence[int]) -> list[int]:
    return [0, *accumulate((size // _ALIGNMENT + 1) * _ALIGNMENT for size in sizes)]
