"""Attention, and the anchor probe, in the native kernel."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from affix.engine.attention.cpu.portable import TorchPlan
from affix.engine.attention.cpu.tables import Tables
from affix.engine.attention.interface import AttentionKind
from affix.engine.attention.read_map import Indices, Read
from affix.engine.kernels.library import Library
from affix.engine.kernels.processor import has_matrix_unit


class NativePlan:
    def __init__(self, library: Library, reads: Sequence[Read], positions: Indices) -> None:
        self._library = library
        self._reads = reads
        self._positions = np.ascontiguousarray(positions, np.int64)
        self._tables: dict[tuple[int, int], Tables] = {}
        self._in_torch: TorchPlan | None = None

    def tables(self, heads: int, kv_heads: int) -> Tables:
        if (heads, kv_heads) not in self._tables:
            self._tables[heads, kv_heads] = Tables(self._reads, self._positions, heads, kv_heads)
        return self._tables[heads, kv_heads]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind) -> Tensor:
        decoding = len(self._reads) == len(queries)
        if not decoding and has_matrix_unit(keys.dtype):
            # Only then does torch's flash attention outrun the kernel.
            self._in_torch = self._in_torch or TorchPlan(self._reads, self._positions)
            return self._in_torch.attend(queries, keys, values, kind)
        if len(queries) != len(self._positions):
            raise ValueError(f"{len(queries)} queries for a plan of {len(self._positions)}")
        tables = self.tables(queries.shape[1], len(keys))
        wide = queries.float().contiguous()
        output, partials = torch.empty_like(wide), tables.new_partials(wide.shape[2])
        call = tables.call(wide, keys, values, output, partials)
        call.plan, call.halved = tables.plan_address(kind), queries.dtype == torch.bfloat16
        self._library.call("affix_attend", call)
        return output.to(queries.dtype)


class NativeProbe:
    """Measures the attention that some rows give each key of their runs."""

    def __init__(
        self, library: Library, read: Read, positions: Indices, heads: tuple[int, int]
    ) -> None:
        self._library = library
        self._tables = Tables([read], positions, *heads, whole=True)
        self._keys = sum(run.length for run in read.runs)

    def drawn(self, queries: Tensor, keys: Tensor, kind: AttentionKind) -> Tensor:
        wide = queries.float().contiguous()
        shares = torch.zeros(self._tables.job_count * len(keys), self._keys)
        call = self._tables.call(wide, keys, keys, None, None)
        call.plan, call.drawn = self._tables.plan_address(kind), shares.data_ptr()
        self._library.call("affix_attend", call)
        return shares.sum(0)
