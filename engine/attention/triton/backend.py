"""The CUDA attention back end. With TRITON_INTERPRET=1 it also runs, slowly, on a CPU."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from affix.engine.attention.interface import AttentionKind, Indices, Read
from affix.engine.attention.quantized_kv import head_dim_of
from affix.engine.attention.triton.kernels import attend_cascades, attend_tiles, merge_parts
from affix.engine.attention.triton.launch import Gpu, Launch, describe_gpu
from affix.engine.attention.triton.tables import DeviceTables
from affix.engine.attention.triton.work import Heads, Shape, Work

# A few rows have many parts each, and many rows have few.
_FEW_MERGES = 16


class TritonAttention:
    """`gpu` overrides the description of the device that tiles are chosen for."""

    def __init__(self, gpu: Gpu | None = None) -> None:
        self._gpu = gpu

    def plan(self, reads: Sequence[Read], positions: Indices) -> "RaggedPlan":
        return RaggedPlan(self, reads, positions)

    def divide(self, reads: Sequence[Read], positions: Indices, heads: int, keys: Tensor) -> Work:
        """`keys` is any layer of the pool."""
        shape = Heads(heads, len(keys), head_dim_of(keys), keys.dtype)
        return Work(reads, positions, shape, self._gpu or describe_gpu(keys.device))


class KindTables(NamedTuple):
    turns: Tensor | None
    """[shifts, 2, head_dim]: the factors of a component and of its partner that undo a shift."""
    slopes: Tensor | None

    @classmethod
    def of(cls, kind: AttentionKind, shifts: Tensor) -> "KindTables":
        turns = slopes = None
        if kind.frequencies is not None:
            # In float32, an angle of thousands of radians would keep only three decimals.
            angles = shifts[:, None] * kind.frequencies.to(shifts.device, torch.float64)
            cos, sin = angles.cos().float(), angles.sin().float()
            turns = torch.cat((cos, cos, sin, -sin), dim=1)
        if kind.slopes is not None:
            slopes = kind.slopes.to(shifts.device, torch.float32).contiguous()
        return cls(turns, slopes)


def reading_arguments(queries: Tensor, keys: Tensor, kind: AttentionKind) -> dict[str, object]:
    """What every kernel that multiplies queries and keys takes."""
    if queries.stride(2) != 1:
        queries = queries.contiguous()
    return {
        "queries": queries,
        "keys": keys,
        "row_stride": queries.stride(0),
        "head_stride": queries.stride(1),
        "kv_stride": keys.stride(0),
        "scale": float(kind.scale),
        "window": min(kind.window or 0, 1 << 29),
        "GROUP": queries.shape[1] // len(keys),
        "HEAD_DIM": queries.shape[2],
        "ROW": keys.shape[2],
        "DIMS": _padded(queries.shape[2]),
        "WINDOWED": kind.window is not None,
    }


class ShapedPlan:
    """One forward pass's launches, over whatever work of this shape the tables hold.

    So a CUDA graph of them serves later batches too. Rows past a batch get no output.
    """

    def __init__(self, shape: Shape, tables: DeviceTables) -> None:
        self._shape = shape
        self._tables = tables.tables
        self._kinds: dict[AttentionKind, KindTables] = {}

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        kind: AttentionKind,
        sinks: Tensor | None = None,
        correction: Tensor | None = None,
    ) -> Tensor:
        out = torch.empty(queries.shape, dtype=queries.dtype, device=queries.device)
        for launch in self.launches(queries, keys, values, kind, out, sinks, correction):
            launch.run(queries.device)
        return out

    def launches(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        kind: AttentionKind,
        out: Tensor,
        sinks: Tensor | None = None,
        correction: Tensor | None = None,
    ) -> Iterator[Launch]:
        """The kernel calls that fill `out`. They can also be compiled without a GPU."""
        if keys.stride() != values.stride() or keys.stride()[1:] != (keys.shape[2], 1):
            raise ValueError("keys and values must be laid out alike, slot after slot")
        shape, (_, heads, head_dim) = self._shape, queries.shape
        positions, shifts, moved, merges, *jobs, heap = self._tables
        if kind not in self._kinds:
            self._kinds[kind] = KindTables.of(kind, shifts)
        room, dims = max(1, shape.parts) * heads, _padded(head_dim)
        partial = {
            "parts": out.new_empty(room * dims, dtype=torch.float32),
            "masses": out.new_empty(room, dtype=torch.float32),
            "HEADS": heads,
        }
        shared = reading_arguments(queries, keys, kind) | self._kinds[kind]._asdict() | partial
        is_latent = values.data_ptr() == keys.data_ptr() and keys.is_floating_point()
        shared |= {"values": None if is_latent else values, "heap": heap, "CAUSAL": kind.causal}
        shared |= {"correction": correction, "moved": moved}
        tiles = attend_tiles, shared | {"out": out, "query_positions": positions, "sinks": sinks}
        kernels = [(attend_cascades, shared), *[tiles] * len(shape.tiles)]
        for (kernel, arguments), (tiling, count), table in zip(
            kernels, (shape.cascades, *shape.tiles), jobs, strict=True
        ):
            if count:
                own = {"jobs": table, "LANES": tiling.lanes, "KEYS": tiling.keys}
                options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
                yield Launch(kernel, (count, len(keys)), arguments | own, options)
        if shape.merges:
            at_once, warps = (32, 4) if shape.merges <= _FEW_MERGES else (8, 1)
            sizes = {"HEAD_DIM": head_dim, "DIMS": dims, "PARTS": at_once}
            arguments = partial | sizes | {"out": out, "merges": merges, "sinks": sinks}
            yield Launch(merge_parts, (shape.merges, heads), arguments, {"num_warps": warps})


class RaggedPlan:
    """Any batch. Its work is divided at the first layer with each shape of heads."""

    def __init__(self, backend: TritonAttention, reads: Sequence[Read], positions: Indices) -> None:
        self._backend, self._reads, self._positions = backend, reads, positions
        self._shaped: dict[tuple[int, int], ShapedPlan] = {}

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        kind: AttentionKind,
        sinks: Tensor | None = None,
        correction: Tensor | None = None,
    ) -> Tensor:
        if not len(queries):
            return torch.empty_like(queries)
        return self.shaped(queries.shape[1], keys).attend(
            queries, keys, values, kind, sinks, correction
        )

    def shaped(self, heads: int, keys: Tensor) -> ShapedPlan:
        shape = len(keys), keys.shape[2]
        if shape not in self._shaped:
            work = self._backend.divide(self._reads, self._positions, heads, keys)
            tables = DeviceTables.holding(work.tables, keys.device)
            self._shaped[shape] = ShapedPlan(work.shape, tables)
        return self._shaped[shape]


def _padded(head_dim: int) -> int:
    return max(16, 1 << (head_dim - 1).bit_length())
