# Triton reads annotations as its own types, so only compile-time constants carry one.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Flash attention over a read map, and the merge that follows when its keys are split.

A lane is one head of one query: lane `row * GROUP + g` is the g-th of the heads that share a KV
head. A program takes a tile of lanes, so those heads read their keys once, together.
"""

import triton
import triton.language as tl

from affix.engine.attention.triton import tables

RUN_FIELDS = tl.constexpr(tables.RUN_FIELDS)
TILE_FIELDS = tl.constexpr(tables.TILE_FIELDS)
HIDDEN = tl.constexpr(tables.HIDDEN)
LOG2_E = tl.constexpr(1.4426950408889634)
# A finite floor for the running maximum, so that a lane that has seen no key computes no NaN.
FLOOR = tl.constexpr(-1.0e30)


@triton.jit(do_not_specialize=["window", "splits"])
def attend_tiles(
    queries, keys, values, out, partial_out, partial_mass,
    tiles, runs, query_positions, key_positions, turns, slopes,
    row_stride, head_stride, kv_stride, scale, window, splits,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOWED: tl.constexpr, ROTARY: tl.constexpr, ALIBI: tl.constexpr,
    SPLIT: tl.constexpr, ROW: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles, splits, KV heads): neighbours tend to read the same keys from L2."""
    tile, split, kv_head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_lane = tl.load(tiles + tile * TILE_FIELDS)
    end_lane = tl.load(tiles + tile * TILE_FIELDS + 1)
    first_run = tl.load(tiles + tile * TILE_FIELDS + 2)
    end_run = tl.load(tiles + tile * TILE_FIELDS + 3)
    if first_lane == end_lane:
        return

    earliest = tl.load(query_positions + first_lane // GROUP)
    latest = tl.load(query_positions + (end_lane - 1) // GROUP)

    # No lane sees a key outside these positions. Such keys may be unwritten, and are never loaded.
    reach_low, reach_high = 0, 1 << 30
    if WINDOWED:
        reach_low, reach_high = tl.maximum(earliest - window + 1, 0), latest + window - 1
    if CAUSAL:
        reach_high = latest

    # This program's share of the keys in reach, counted from the start of the current run.
    share_start, share = 0, 0
    if SPLIT:
        for run in range(first_run, end_run):
            start, end = _in_reach(runs + run * RUN_FIELDS, reach_low, reach_high)
            share += end - start
        share = tl.cdiv(share, splits * KEYS) * KEYS
        share_start = split * share

    weighted = tl.zeros([LANES, DIMS], tl.float32)
    peak = tl.full([LANES], FLOOR, tl.float32)
    mass = tl.zeros([LANES], tl.float32)
    for run in range(first_run, end_run):
        fields = runs + run * RUN_FIELDS
        start, end = _in_reach(fields, reach_low, reach_high)
        if SPLIT:
            mine = start + share_start
            share_start -= end - start
            start, end = tl.maximum(start, mine), tl.minimum(end, mine + share)
        if start < end:
            offset = kv_head.to(tl.int64) * kv_stride + tl.load(fields).to(tl.int64) * ROW
            first, listed = tl.load(fields + 2), tl.load(fields + 4)
            lanes = _lanes(tiles, tile, LANES)
            lane_queries = queries + (lanes // GROUP).to(tl.int64) * row_stride
            lane_queries += (kv_head * GROUP + lanes % GROUP).to(tl.int64) * head_stride
            q = _turned_queries(lane_queries, turns, run, HEAD_DIM, DIMS, ROTARY)
            if not WINDOWED and not ALIBI:
                # Whole blocks that every lane sees need no mask.
                seen = tl.where(listed < 0, end, start)
                if CAUSAL:
                    seen = tl.maximum(tl.minimum(seen, earliest - first + 1), start)
                seen -= (seen - start) % KEYS
                for block in range(start, seen, KEYS):
                    at = offset + tl.cast(block, tl.int64) * ROW
                    k = _load_block(keys + at, None, HEAD_DIM, ROW, KEYS, DIMS).to(q.dtype)
                    v = _load_block(values + at, None, HEAD_DIM, ROW, KEYS, DIMS).to(q.dtype)
                    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
                    weighted, peak, mass = _accumulate(weighted, peak, mass, scores, v)
                start = seen
            lanes = _lanes(tiles, tile, LANES)
            positions = tl.load(query_positions + lanes // GROUP)
            slope = 0.0
            if ALIBI:
                slope = tl.load(slopes + kv_head * GROUP + lanes % GROUP) * LOG2_E
            listed_end = tl.where(listed >= 0, end, 0)
            for block in range(start, end, KEYS):
                index = block + tl.arange(0, KEYS)
                where = tl.load(key_positions + listed + index, index < listed_end, 0)
                where = tl.where(index < listed_end, where, first + index)
                live = (index < end) & (where != HIDDEN)
                live &= (where >= reach_low) & (where <= reach_high)
                at = offset + tl.cast(block, tl.int64) * ROW
                k = _load_block(keys + at, live, HEAD_DIM, ROW, KEYS, DIMS).to(q.dtype)
                v = _load_block(values + at, live, HEAD_DIM, ROW, KEYS, DIMS).to(q.dtype)
                scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * LOG2_E)
                scores = _mask(
                    scores, positions, where, live, slope, window, CAUSAL, WINDOWED, ALIBI
                )
                weighted, peak, mass = _accumulate(weighted, peak, mass, scores, v)

    # A lane that saw no key in this split keeps zeros and the floor.
    mass = tl.where(mass > 0, mass, 1.0)
    weighted /= mass[:, None]
    own = tl.arange(0, LANES)
    dims = tl.arange(0, DIMS)
    used = first_lane + own < end_lane
    if SPLIT:
        part = ((tile * KV_HEADS + kv_head) * LANES + own) * splits + split
        tl.store(partial_mass + part, peak + tl.log2(mass), used)
        tl.store(partial_out + part[:, None] * DIMS + dims[None, :], weighted, used[:, None])
    else:
        target = out + _output_offset(first_lane + own, kv_head, KV_HEADS, GROUP, HEAD_DIM)
        stored = used[:, None] & (dims < HEAD_DIM)[None, :]
        tl.store(target[:, None] + dims[None, :], weighted.to(out.dtype.element_ty), stored)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    out, partial_out, partial_mass, tiles, splits,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    LANES: tl.constexpr, DIMS: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """Weighs each split's result by its softmax mass. The grid is (tiles, lanes, KV heads)."""
    tile, own, kv_head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    lane = tl.load(tiles + tile * TILE_FIELDS) + own
    if lane >= tl.load(tiles + tile * TILE_FIELDS + 1):
        return
    split = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, DIMS)
    part = ((tile * KV_HEADS + kv_head) * LANES + own) * splits + split
    log_mass = tl.load(partial_mass + part, split < splits, FLOOR)
    weights = tl.exp2(log_mass - tl.max(log_mass, 0))
    parts = tl.load(
        partial_out + part[:, None] * DIMS + dims[None, :], (split < splits)[:, None], 0
    )
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    target = out + _output_offset(lane, kv_head, KV_HEADS, GROUP, HEAD_DIM)
    tl.store(target + dims, merged.to(out.dtype.element_ty), dims < HEAD_DIM)


@triton.jit
def _lanes(tiles, tile, LANES: tl.constexpr):
    """Spare lanes repeat the last one, so only stores need to mask them.

    The loads are volatile, or all that follows from them would be hoisted out of the loop over
    runs, and hold registers that the loop over keys needs.
    """
    first_lane = tl.load(tiles + tile * TILE_FIELDS, volatile=True)
    end_lane = tl.load(tiles + tile * TILE_FIELDS + 1, volatile=True)
    return tl.minimum(first_lane + tl.arange(0, LANES), end_lane - 1)


@triton.jit
def _in_reach(fields, low, high):
    """The range of a run's keys that may lie in [low, high]; positions rise by at least 1 a key."""
    length, first, last = tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)
    start = tl.maximum(length - 1 - (last - low), 0)
    return start, tl.maximum(tl.minimum(high - first + 1, length), start)


@triton.jit
def _turned_queries(
    lane_queries, turns, run, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, ROTARY: tl.constexpr
):
    """Loaded again for each run, which leaves the registers to the loop over its keys."""
    dims = tl.arange(0, DIMS)
    real = dims < HEAD_DIM
    q = tl.load(lane_queries[:, None] + dims[None, :], real[None, :], 0)
    if ROTARY:
        partners = (dims + HEAD_DIM // 2) % HEAD_DIM
        partner = tl.load(lane_queries[:, None] + partners[None, :], real[None, :], 0)
        cos = tl.load(turns + run * 2 * HEAD_DIM + dims, real, 0)
        sin = tl.load(turns + (run * 2 + 1) * HEAD_DIM + dims, real, 0)
        q = (q.to(tl.float32) * cos[None, :] + partner.to(tl.float32) * sin[None, :]).to(q.dtype)
    return q


@triton.jit
def _load_block(
    first, live, HEAD_DIM: tl.constexpr, ROW: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr
):
    """KEYS slots from `first` on. Those that aren't `live` come as zeros: 0 * NaN is not 0."""
    dims = tl.arange(0, DIMS)[None, :]
    slots = first + (tl.arange(0, KEYS)[:, None] * ROW + dims)
    if ROW > HEAD_DIM:  # See int8_kv.py.
        rows = first + tl.arange(0, KEYS)[:, None] * ROW
        if live is None:  # noqa: SIM108
            present = tl.full([KEYS, 1], 1, tl.int1)
        else:
            present = live[:, None]
        pairs, wanted = dims % (HEAD_DIM // 2), present & (dims < HEAD_DIM)
        shifts = tl.load(rows + HEAD_DIM + pairs // 4, wanted, 0).to(tl.int32) >> pairs % 4 * 2 & 3
        scales = tl.load((rows + ROW - 4).to(tl.pointer_type(tl.float32)), present, 0)
        codes = tl.load(slots, wanted, 0).to(tl.int32) << (6 - 2 * shifts)
        block = codes.to(tl.float32) * (scales / 64)
    elif live is not None:
        block = tl.load(slots, live[:, None] & (dims < HEAD_DIM), 0)
    elif DIMS > HEAD_DIM:
        block = tl.load(slots, dims < HEAD_DIM, 0)
    else:
        block = tl.load(slots)
    return block


@triton.jit
def _mask(
    scores, positions, where, live, slope, window,
    CAUSAL: tl.constexpr, WINDOWED: tl.constexpr, ALIBI: tl.constexpr,
):  # fmt: skip
    distance = positions[:, None] - where[None, :]
    visible = live[None, :]
    if CAUSAL:
        visible = visible & (where[None, :] <= positions[:, None])
    if WINDOWED:
        visible = visible & (tl.abs(distance) < window)
    if ALIBI:
        scores -= slope[:, None] * tl.abs(distance).to(tl.float32)
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _accumulate(weighted, peak, mass, scores, v):
    """One step of the online softmax, in base 2."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    decay = tl.exp2(peak - new_peak)
    weights = tl.exp2(scores - new_peak[:, None])
    weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
    return weighted, new_peak, mass * decay + tl.sum(weights, 1)


@triton.jit
def _output_offset(
    lane, kv_head, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr
):
    return (((lane // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + lane % GROUP) * HEAD_DIM
