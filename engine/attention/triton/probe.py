# Triton reads annotations as its own types, so only compile-time constants carry one.
# mypy: allow-incomplete-defs, allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls
"""The attention that span keys draw, in two sweeps that never write the scores out."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from affix.engine.attention.interface import AttentionKind, Indices, KVRun
from affix.engine.attention.triton.backend import KindTables, reading_arguments
from affix.engine.attention.triton.launch import Launch
from affix.engine.attention.triton.softmax import FLOOR, LOG2_E, load_block, masked, turned_queries
from affix.engine.attention.triton.tables import DeviceTables

_KEYS = 64
BLOCK_FIELDS = tl.constexpr(5)
"""Slot, keys, first position, turn, index of its first key among the spans'."""
# The most masses held at once. A longer probe takes its rows in turns.
MOST_MASSES = 1 << 25


class TritonProbe:
    """See `Probe`. A program holds a block of keys, and goes through the asking lanes."""

    def __init__(self, runs: Sequence[KVRun], at: Indices, device: torch.device) -> None:
        blocks, self._tokens = [], 0
        for turn, run in enumerate(runs):
            for key in range(0, run.length, _KEYS):
                keys = min(_KEYS, run.length - key)
                blocks.append((run.slot + key, keys, run.position + key, turn, self._tokens + key))
            self._tokens += run.length
        self._count = len(blocks)
        tables = [np.array(blocks), np.array([run.shift for run in runs]), at]
        self._blocks, self._shifts, self._at = DeviceTables.holding(tables, device).tables
        self._kinds: dict[AttentionKind, KindTables] = {}

    def drawn(self, queries: Tensor, keys: Tensor, kind: AttentionKind) -> Tensor:
        """float32 [span tokens]"""
        drawn = torch.zeros(len(keys), self._tokens, device=keys.device)
        for launch in self.launches(queries, keys, kind, drawn):
            launch.run(keys.device)
        return drawn.sum(0)

    def launches(
        self, queries: Tensor, keys: Tensor, kind: AttentionKind, drawn: Tensor
    ) -> Iterator[Launch]:
        if kind not in self._kinds:
            self._kinds[kind] = KindTables.of(kind, self._shifts)
        heads, group = queries.shape[1], queries.shape[1] // len(keys)
        turn = max(1, MOST_MASSES // (heads * self._count))
        for first in range(0, len(queries), turn):
            asking = queries[first : first + turn]
            lanes = len(asking) * group
            masses, totals = (
                drawn.new_empty(len(keys), lanes, self._count),
                drawn.new_empty(len(keys), lanes),
            )
            arguments = reading_arguments(asking, keys, kind) | self._kinds[kind]._asdict()
            arguments |= {"blocks": self._blocks, "at": self._at[first:], "lane_count": lanes}
            arguments |= {
                "masses": masses,
                "totals": totals,
                "drawn": drawn,
                "tokens": self._tokens,
            }
            small = queries.itemsize == 4 or queries.shape[2] > 128 or keys.dtype == torch.uint8
            arguments |= {"LANES": 16 if small else 64, "KEYS": _KEYS}
            grid, options = (self._count, len(keys)), {"num_warps": 4, "num_stages": 1}
            yield Launch(sweep_block, grid, arguments | {"WEIGH": False}, options)
            summing = {"masses": masses, "totals": totals, "blocks": self._count}
            yield Launch(total_masses, (len(keys) * lanes,), summing, {"num_warps": 1})
            yield Launch(sweep_block, grid, arguments | {"WEIGH": True}, options)


@triton.jit(
    do_not_specialize=["window", "lane_count", "tokens"], do_not_specialize_on_alignment=["at"]
)
def sweep_block(
    queries, keys, masses, totals, drawn, blocks, at, turns, slopes,
    row_stride, head_stride, kv_stride, scale, window, lane_count, tokens,
    GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, ROW: tl.constexpr, LANES: tl.constexpr,
    KEYS: tl.constexpr, DIMS: tl.constexpr, WINDOWED: tl.constexpr, WEIGH: tl.constexpr,
):  # fmt: skip
    """First each lane's log mass in the block; then, given their totals, each key's share."""
    block, kv_head = tl.program_id(0), tl.program_id(1)
    fields, own = blocks + block * BLOCK_FIELDS, tl.arange(0, KEYS)
    live, where = own < tl.load(fields + 1), tl.load(fields + 2) + own
    first = keys + kv_head.to(tl.int64) * kv_stride + tl.load(fields).to(tl.int64) * ROW
    k = load_block(first, live, HEAD_DIM, ROW, KEYS, DIMS, True).to(queries.dtype.element_ty)
    shares = tl.zeros([LANES, KEYS], tl.float32)
    for done in range(0, lane_count, LANES):
        used = done + tl.arange(0, LANES) < lane_count
        lanes = tl.minimum(done + tl.arange(0, LANES), lane_count - 1)
        head = kv_head * GROUP + lanes % GROUP
        lane_queries = queries + (lanes // GROUP).to(tl.int64) * row_stride + head * head_stride
        q = turned_queries(
            lane_queries, keys, turns, None, None, tl.load(fields + 3), HEAD_DIM, DIMS
        )
        slope = None
        if slopes is not None:
            slope = tl.load(slopes + head) * LOG2_E
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
        positions = tl.load(at + lanes // GROUP)
        scores = masked(scores, positions, where, live[None, :], slope, window, False, WINDOWED)
        lanes += kv_head * lane_count
        if WEIGH:
            total = tl.where(used, tl.load(totals + lanes), float("inf"))
            shares += tl.exp2(scores - total[:, None])
        else:
            peak = tl.maximum(tl.max(scores, 1), FLOOR)
            mass = tl.maximum(tl.sum(tl.exp2(scores - peak[:, None]), 1), 1.0)
            tl.store(masses + lanes * tl.num_programs(0) + block, peak + tl.log2(mass), used)
    if WEIGH:
        target = drawn + kv_head * tokens + tl.load(fields + 4) + own
        earlier = tl.load(target, live, 0)
        # Threads that hold copies of one element must all have read it before it changes.
        tl.debug_barrier()
        tl.store(target, earlier + tl.sum(shares, 0), live)


@triton.jit(do_not_specialize=["blocks"])
def total_masses(masses, totals, blocks):
    peak, mass = tl.full([128], FLOOR, tl.float32), tl.zeros([128], tl.float32)
    for done in range(0, blocks, 128):
        index = done + tl.arange(0, 128)
        own = tl.load(masses + tl.program_id(0) * blocks + index, index < blocks, FLOOR)
        new_peak = tl.maximum(peak, own)
        peak, mass = new_peak, mass * tl.exp2(peak - new_peak) + tl.exp2(own - new_peak)
    top = tl.max(peak, 0)
    tl.store(totals + tl.program_id(0), top + tl.log2(tl.sum(mass * tl.exp2(peak - top), 0)))
