"""The CUDA attention back end. With TRITON_INTERPRET=1 it also runs, slowly, on a CPU."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from affix.engine.attention.int8_kv import head_dim_of
from affix.engine.attention.interface import AttentionKind
from affix.engine.attention.read_map import Indices, Read
from affix.engine.attention.triton.kernels import attend_tiles, merge_splits
from affix.engine.attention.triton.launch import Launch
from affix.engine.attention.triton.tables import (
    RUN_FIELDS,
    SHIFT_FIELD,
    TILE_FIELDS,
    DeviceTables,
    ReadTables,
)
from affix.engine.attention.triton.tiling import MAX_SPLITS, Gpu, Tiling, describe_gpu

# A static plan's room. Batches that need more run eagerly.
_RUNS_PER_READ = 32
_SPARE_RUNS = 256
_LISTED_KEYS_PER_READ = 8192


class _Pass(NamedTuple):
    """Tiles of one size, which one launch computes."""

    tiles: Tensor
    tiling: Tiling
    splits: int
    widest: int
    """The most lanes in any of the tiles."""


class TritonAttention:
    """`gpu` overrides the description of the device that tiles are chosen for."""

    def __init__(self, gpu: Gpu | None = None) -> None:
        self._gpu = gpu

    def plan(self, reads: Sequence[Read], positions: Indices) -> "RaggedPlan":
        return RaggedPlan(reads, positions, self._gpu)

    def static_plan(self, reads: int, rows_each: int, heads: int, keys: Tensor) -> "StaticPlan":
        """`keys` is any layer of the pool."""
        return StaticPlan(reads, rows_each, heads, keys, self._gpu or describe_gpu(keys.device))


class _Plan:
    """Launches the kernels over tables that a subclass puts on the device."""

    def __init__(self) -> None:
        self._passes: list[_Pass] = []
        self._kinds: dict[AttentionKind, tuple[Tensor | None, Tensor | None]] = {}
        self._runs: Tensor
        self._query_positions: Tensor
        self._key_positions: Tensor

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind) -> Tensor:
        out = torch.empty(queries.shape, dtype=queries.dtype, device=queries.device)
        for launch in self.launches(queries, keys, values, kind, out):
            launch.run(queries.device)
        return out

    def launches(
        self, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind, out: Tensor
    ) -> Iterator[Launch]:
        """The kernel calls that fill `out`. They can also be compiled without a GPU."""
        kv_heads, head_dim = len(keys), queries.shape[2]
        if keys.stride() != values.stride() or not keys[0].is_contiguous():
            raise ValueError("keys and values must be laid out alike, slot after slot")
        if queries.stride(2) != 1:
            queries = queries.contiguous()
        turns, slopes = self._kind_tables(kind)
        dims = max(16, 1 << (head_dim - 1).bit_length())
        for tiles, tiling, splits, widest in self._passes:
            count = len(tiles) // TILE_FIELDS
            partial_out = partial_mass = None
            if splits > 1:
                parts = count * kv_heads * tiling.lanes * splits
                partial_out = out.new_empty((parts, dims), dtype=torch.float32)
                partial_mass = out.new_empty(parts, dtype=torch.float32)
            shared = {
                "out": out,
                "partial_out": partial_out,
                "partial_mass": partial_mass,
                "tiles": tiles,
                "splits": splits,
                "KV_HEADS": kv_heads,
                "GROUP": queries.shape[1] // kv_heads,
                "HEAD_DIM": head_dim,
                "LANES": tiling.lanes,
                "DIMS": dims,
            }
            arguments = shared | {
                "queries": queries,
                "keys": keys,
                "values": values,
                "runs": self._runs,
                "query_positions": self._query_positions,
                "key_positions": self._key_positions,
                "turns": turns,
                "slopes": slopes,
                "row_stride": queries.stride(0),
                "head_stride": queries.stride(1),
                "kv_stride": keys.stride(0),
                "scale": float(kind.scale),
                "window": min(kind.window or 0, 1 << 30),
                "KEYS": tiling.keys,
                "ROW": keys.shape[2],
                "CAUSAL": kind.causal,
                "WINDOWED": kind.window is not None,
                "ROTARY": turns is not None,
                "ALIBI": slopes is not None,
                "SPLIT": splits > 1,
            }
            options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
            yield Launch(attend_tiles, (count, splits, kv_heads), arguments, options)
            if splits > 1:
                arguments = shared | {"MAX_SPLITS": MAX_SPLITS}
                yield Launch(merge_splits, (count, widest, kv_heads), arguments, {})

    def _kind_tables(self, kind: AttentionKind) -> tuple[Tensor | None, Tensor | None]:
        """Each run's turn and each head's slope, worked out at the first layer of this kind."""
        if kind not in self._kinds:
            turns = slopes = None
            if kind.frequencies is not None:
                turns = _turns(self._runs[SHIFT_FIELD::RUN_FIELDS], kind.frequencies)
            if kind.slopes is not None:
                slopes = kind.slopes.to(self._runs.device, torch.float32).contiguous()
            self._kinds[kind] = turns, slopes
        return self._kinds[kind]


class RaggedPlan(_Plan):
    """Any batch. Each read gets the tile that suits it, so decodes do not pay for prefills."""

    def __init__(self, reads: Sequence[Read], positions: Indices, gpu: Gpu | None) -> None:
        super().__init__()
        self._reads = reads
        self._positions = positions
        self._gpu = gpu

    def launches(
        self, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind, out: Tensor
    ) -> Iterator[Launch]:
        if not len(queries):
            return iter(())
        if not self._passes:
            self._upload(queries.shape[1] // len(keys), keys)
        return super().launches(queries, keys, values, kind, out)

    def _upload(self, group: int, keys: Tensor) -> None:
        gpu = self._gpu or describe_gpu(keys.device)
        by_tiling: dict[Tiling, list[int]] = defaultdict(list)
        for index, read in enumerate(self._reads):
            if read.rows:
                by_tiling[gpu.tiling(read.rows * group, head_dim_of(keys), keys.dtype)].append(
                    index
                )
        read_tables = ReadTables(self._reads)
        tiles = [read_tables.tiles(reads, group, each.lanes) for each, reads in by_tiling.items()]
        tables = read_tables.with_tiles(tiles, self._positions)
        device = DeviceTables([table.size for table in tables], keys.device)
        device.fill(tables)
        *device_tiles, self._runs, self._query_positions, self._key_positions = device.tables
        for (tiling, indices), table in zip(by_tiling.items(), device_tiles, strict=True):
            reads = [self._reads[index] for index in indices]
            most_keys = max(sum(run.length for run in read.runs) for read in reads)
            splits = gpu.splits(len(table) // TILE_FIELDS * len(keys), most_keys)
            widest = min(tiling.lanes, group * max(read.rows for read in reads))
            self._passes.append(_Pass(table, tiling, splits, widest))


class StaticPlan(_Plan):
    """Up to `reads` reads of up to `rows_each` rows, with fixed addresses and grids.

    A CUDA graph of its launches serves whatever batch was last loaded. Query rows past that batch
    get no output.
    """

    def __init__(self, reads: int, rows_each: int, heads: int, keys: Tensor, gpu: Gpu) -> None:
        super().__init__()
        self._group = heads // len(keys)
        lanes = rows_each * self._group
        tiling = gpu.tiling(lanes, head_dim_of(keys), keys.dtype)
        tiles = reads * -(-lanes // tiling.lanes)
        sizes = [
            tiles * TILE_FIELDS,
            (reads * _RUNS_PER_READ + _SPARE_RUNS) * RUN_FIELDS,
            reads * rows_each,
            reads * _LISTED_KEYS_PER_READ,
        ]
        self._device = DeviceTables(sizes, keys.device)
        table, self._runs, self._query_positions, self._key_positions = self._device.tables
        splits = gpu.splits(tiles * len(keys))
        self._passes = [_Pass(table, tiling, splits, min(lanes, tiling.lanes))]

    def load(self, reads: Sequence[Read], positions: Indices) -> bool:
        """Makes this batch the one attended over. Returns False if there is no room for it."""
        read_tables = ReadTables(reads)
        tiles = read_tables.tiles(range(len(reads)), self._group, self._passes[0].tiling.lanes)
        tables = read_tables.with_tiles([tiles], positions)
        if not self._device.fits(tables):
            return False
        self._device.fill(tables)
        return True

    def begin(self) -> None:
        """Call before each forward pass, so that a captured one works out its own turns."""
        self._kinds.clear()


def _turns(shifts: Tensor, frequencies: Tensor) -> Tensor:
    """[runs, 2, head_dim]: the factors of a component and of its partner that undo each shift."""
    # In float32, an angle of thousands of radians would keep only three decimals.
    angles = shifts.double()[:, None] * frequencies.to(shifts.device, torch.float64)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat((cos, cos, sin, -sin), dim=1).float()
