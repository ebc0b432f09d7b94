"""The CPU attention back end: the native kernel where it can be built, and torch elsewhere."""

import ctypes
import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from affix.engine.attention.cpu.jobs import AttentionJob, plan_jobs
from affix.engine.attention.cpu.portable import TorchPlan
from affix.engine.attention.interface import AttentionKind, AttentionPlan, Indices, Read
from affix.engine.attention.quantized_kv import head_dim_of
from affix.engine.kernels import structs
from affix.engine.kernels.library import Library, has_matrix_unit, native_library

# A column is one query head of one row. A job's columns stay in a core's own cache.
_JOB_COLUMNS = 192
_FEW_COLUMNS = 24
_SHORTEST_SPLIT = 256
_NO_WINDOW = 1 << 30


class Tables:
    """Owns the memory that the kernel's plans point into."""

    def __init__(
        self,
        reads: Sequence[Read],
        positions: Indices,
        heads: int,
        kv_heads: int,
        whole: bool = False,
    ) -> None:
        """With `whole`, no row's keys are divided among jobs."""
        self._heads = heads
        self._reads, self._positions = reads, positions
        self._turns: dict[tuple[int, int], int] = {}
        self._arrays: list[NDArray[np.generic]] = []
        self._plans: dict[AttentionKind, structs.PlanStruct] = {}
        self._slots = 0
        if sum(read.rows for read in reads) != len(positions):
            raise ValueError("the read map must cover each query row once")

        group = heads // kv_heads
        self._most_rows = min(len(positions), max(1, _JOB_COLUMNS // group))
        jobs = plan_jobs(reads, self._most_rows, few_rows=0 if whole else _FEW_COLUMNS // group)
        table: list[tuple[int, ...]] = []
        parts: list[int] = []
        rows: list[int] = []
        for job, key_ranges in _split(jobs, 1 if whole else _ways_to_busy_threads(kv_heads)):
            own = [row for first, count, _ in job for row in range(first, first + count)]
            for keys in key_ranges:
                table.append((len(parts) // 8, len(job), len(rows), len(own), *keys))
                rows += own
            parts += self._parts(job)
        self._partials, self.job_count = len(rows), len(table)
        partial_of, first_partial = _group_by_row(rows, len(positions))
        self._addresses = [
            self._keep(np.asarray(numbers), np.int64)
            for numbers in (table, parts, positions, partial_of, first_partial)
        ]
        self._moved = self._keep(np.array([moved for _, moved in self._turns]), np.float32)

    def _plan_address(self, kind: AttentionKind) -> int:
        if kind not in self._plans:
            turns = slopes = None
            if kind.frequencies is not None:
                shifts = [shift for shift, _ in self._turns]
                angles = np.outer(shifts, kind.frequencies.numpy().astype(np.float64))
                turns = self._keep(np.hstack([np.cos(angles), np.sin(angles)]), np.float32)
            if kind.slopes is not None:
                slopes = self._keep(kind.slopes.numpy(), np.float32)
            self._plans[kind] = structs.PlanStruct(
                *self._addresses,
                turns=turns,
                moved=self._moved,
                slopes=slopes,
                job_count=self.job_count,
                rows=len(self._positions),
                most_job_rows=self._most_rows,
                causal=kind.causal,
                window=min(kind.window or _NO_WINDOW, _NO_WINDOW),
                scale=kind.scale,
            )
        return ctypes.addressof(self._plans[kind])

    def new_partials(self, head_dim: int) -> Tensor:
        return torch.empty(self._partials, self._heads, head_dim + 2, dtype=torch.float32)

    def call(
        self,
        kind: AttentionKind,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        output: Tensor | None,
        partials: Tensor | None,
    ) -> structs.AttentionStruct:
        """The kernel's arguments. C checks no bounds, so they are checked here."""
        kv_heads, slots, width = keys.shape
        if keys.stride() != values.stride() or keys.stride()[1:] != (width, 1):
            raise ValueError("the slots of a KV head must be contiguous")
        if self._slots > slots and self._reaches(slots, kind.window):
            raise IndexError(f"the read map reaches slot {self._slots - 1} of a pool of {slots}")
        return structs.AttentionStruct(
            self._plan_address(kind),
            *map(structs.address, (queries, keys, values, output, partials)),
            query_stride=queries.stride(0),
            head_stride=keys.stride(0) * keys.itemsize,
            heads=self._heads,
            kv_heads=kv_heads,
            head_dim=head_dim_of(keys),
            format=structs.FORMATS[keys.dtype],
        )

    def _reaches(self, slot: int, window: int | None) -> bool:
        """Whether a run beyond it is read. A windowed layer may lack those behind its window."""
        firsts = accumulate((read.rows for read in self._reads), initial=0)
        return any(
            window is None or run.key_positions()[-1] > self._positions[first] - window
            for read, first in zip(self._reads, firsts, strict=False)
            for run in read.runs
            if run.slot + run.length > slot
        )

    def _parts(self, job: AttentionJob) -> list[int]:
        parts: list[int] = []
        for row, rows, runs in job:
            for slot, length, position, shift, positions, hidden, moved in runs:
                turn = -1
                if shift or moved:
                    turn = self._turns.setdefault((shift, moved), len(self._turns))
                parts += (row, rows, slot, length, position, turn)
                parts.append(0 if positions is None else self._keep(positions, np.int64))
                parts.append(0 if hidden is None else self._keep(hidden, np.bool_))
                self._slots = max(self._slots, slot + length)
        return parts

    def _keep(self, array: NDArray[np.generic], dtype: type[np.generic]) -> int:
        self._arrays.append(np.ascontiguousarray(array, dtype))
        return self._arrays[-1].ctypes.data


def _group_by_row(rows: list[int], row_count: int) -> tuple[list[int], list[int]]:
    """Where each entry goes if they are sorted by row, and where each row then begins."""
    counts = [0] * row_count
    ranks = []
    for row in rows:
        ranks.append(counts[row])
        counts[row] += 1
    starts = [0, *accumulate(counts)]
    return [starts[row] + rank for row, rank in zip(rows, ranks, strict=True)], starts


def _ways_to_busy_threads(kv_heads: int) -> int:
    threads = torch.get_num_threads()
    return threads // math.gcd(threads, kv_heads)


def _split(
    jobs: list[AttentionJob], wanted: int
) -> list[tuple[AttentionJob, list[tuple[int, int]]]]:
    """The jobs, costliest first, with their keys cut up until there are about `wanted` alike."""
    keys = [sum(run.length for run in job[0].runs) for job in jobs]
    costs = [count * sum(r.rows for r in job) for job, count in zip(jobs, keys, strict=True)]
    total = max(1, sum(costs))
    split = []
    for index in sorted(range(len(jobs)), key=lambda index: -costs[index]):
        count = keys[index]
        ways = min(round(wanted * costs[index] / total), count // _SHORTEST_SPLIT)
        cuts = [0, count]
        if ways > 1:
            # A short piece comes last, for whichever threads are ahead.
            cuts = [count * way // ways for way in range(ways + 1)]
            cuts.insert(ways, count - count // ways // 4)
        split.append((jobs[index], list(pairwise(cuts))))
    return split


class CpuAttention:
    def __init__(self) -> None:
        self._library = native_library()

    def plan(self, reads: Sequence[Read], positions: Indices) -> AttentionPlan:
        if self._library is None:
            return TorchPlan(reads, positions)
        return NativePlan(self._library, reads, positions)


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

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        kind: AttentionKind,
        sinks: Tensor | None = None,
        correction: Tensor | None = None,
    ) -> Tensor:
        decoding = len(self._reads) == len(queries)
        if not decoding and has_matrix_unit(keys.dtype):
            # Only then does torch's flash attention outrun the kernel.
            self._in_torch = self._in_torch or TorchPlan(self._reads, self._positions)
            return self._in_torch.attend(queries, keys, values, kind, sinks, correction)
        if len(queries) != len(self._positions):
            raise ValueError(f"{len(queries)} queries for a plan of {len(self._positions)}")
        tables = self.tables(queries.shape[1], len(keys))
        wide = queries.float().contiguous()
        output, partials = torch.empty_like(wide), tables.new_partials(wide.shape[2])
        call = tables.call(kind, wide, keys, values, output, partials)
        call.sinks, call.correction = map(structs.address, (sinks, correction))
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
        call = self._tables.call(kind, wide, keys, keys, None, None)
        call.drawn = shares.data_ptr()
        self._library.call("affix_attend", call)
        return shares.sum(0)
