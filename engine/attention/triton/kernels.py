# Triton reads annotations as its own types, so only compile-time constants carry one.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Flash attention over a read map, by the jobs of `tables.py`. Each grid is (jobs, heads).

A lane is one head of one query: lane `row * GROUP + g` is the g-th of the heads that share a KV
head. A program takes a tile of lanes, so those heads read their keys once, together.
"""

import triton
import triton.language as tl

from affix.engine.attention.triton import tables
from affix.engine.attention.triton.softmax import (
    FLOOR,
    LOG2_E,
    accumulate,
    hadamard_for,
    load_block,
    load_values,
    masked,
    turned_queries,
    value_offset,
)

JOB_FIELDS = tl.constexpr(tables.JOB_FIELDS)
RUN_FIELDS = tl.constexpr(tables.RUN_FIELDS)
CASCADE_FIELDS = tl.constexpr(tables.CASCADE_FIELDS)
ENTRY_FIELDS = tl.constexpr(tables.ENTRY_FIELDS)
MERGE_FIELDS = tl.constexpr(tables.MERGE_FIELDS)
FARTHEST = tl.constexpr(1 << 30)


@triton.jit(do_not_specialize=["window"])
def attend_tiles(
    queries, keys, values, out, parts, masses, jobs, heap, query_positions, turns, slopes, sinks,
    correction, moved, row_stride, head_stride, kv_stride, scale, window,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, ROW: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOWED: tl.constexpr,
):  # fmt: skip
    """Some lanes of one read, over a share of the keys of its runs."""
    job, kv_head = jobs + tl.program_id(0) * JOB_FIELDS, tl.program_id(1)
    first_lane, end_lane = tl.load(job), tl.load(job + 1)
    runs, run_count = heap + tl.load(job + 2), tl.load(job + 3)
    split, splits = tl.load(job + 4), tl.load(job + 5)
    if first_lane == end_lane:
        return
    earliest = tl.load(query_positions + first_lane // GROUP)
    latest = tl.load(query_positions + (end_lane - 1) // GROUP)

    # No lane sees a key outside these positions. Such keys may be unwritten, and are never loaded.
    reach_low, reach_high = 0, tl.full([], FARTHEST, tl.int32)
    if WINDOWED:
        reach_low, reach_high = earliest - window + 1, latest + window - 1
    if CAUSAL:
        reach_high = latest

    # This program's share of the blocks in reach, counted from the start of the current run.
    share = tl.where(splits > 1, 0, FARTHEST // KEYS)
    if splits > 1:
        for run in range(run_count):
            start, end = _in_reach(heap, runs + run * RUN_FIELDS, reach_low, reach_high, WINDOWED)
            share += tl.cdiv(end - start, KEYS)
        share = tl.cdiv(share, splits)
    share_start = split * share

    weighted = tl.zeros([LANES, DIMS], tl.float32)
    peak = tl.full([LANES], FLOOR, tl.float32)
    mass, owed = tl.zeros([LANES], tl.float32), tl.full([], 0, tl.float32)
    for run in range(run_count):
        fields = runs + run * RUN_FIELDS
        start, end = _in_reach(heap, fields, reach_low, reach_high, WINDOWED)
        mine = start + share_start * KEYS
        share_start -= tl.cdiv(end - start, KEYS)
        start, end = tl.maximum(start, mine), tl.minimum(end, mine + share * KEYS)
        if start < end:
            turn = tl.load(fields + 4)
            # `weighted` is short of `owed` offsets for all its mass, and both decay alike.
            if correction is not None:
                own = tl.load(moved + turn).to(tl.float32)
                offsets = hadamard_for(keys, value_offset(correction, HEAD_DIM, DIMS), HEAD_DIM)
                weighted, owed = weighted + (mass * (owed - own))[:, None] * offsets, own
            offset = kv_head.to(tl.int64) * kv_stride + tl.load(fields).to(tl.int64) * ROW
            first, listed, mask = tl.load(fields + 2), tl.load(fields + 5), tl.load(fields + 6)
            lanes = _lanes(job, LANES)
            lane_queries = queries + (lanes // GROUP).to(tl.int64) * row_stride
            lane_queries += (kv_head * GROUP + lanes % GROUP).to(tl.int64) * head_stride
            # Loaded again for each run, which leaves the registers to the loops over its keys.
            q = turned_queries(lane_queries, keys, turns, correction, moved, turn, HEAD_DIM, DIMS)
            # Where tiles are bound by arithmetic, whole blocks that every lane reaches go first.
            if LANES > 32 and not WINDOWED and slopes is None:
                seen = end
                if CAUSAL:
                    seen = tl.maximum(tl.minimum(seen, _keys_up_to(heap, fields, earliest)), start)
                seen -= (seen - start) % KEYS
                for block in range(start, seen, KEYS):
                    at = offset + tl.cast(block, tl.int64) * ROW
                    k = load_block(keys + at, None, HEAD_DIM, ROW, KEYS, DIMS, True).to(q.dtype)
                    v = load_values(values, at, None, k, HEAD_DIM, ROW, KEYS, DIMS).to(q.dtype)
                    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
                    if mask >= 0:
                        words = tl.load(heap + mask + block // 32 + tl.arange(0, KEYS // 32))
                        scores = tl.where(_clear_bits(words[None, :]), scores, float("-inf"))
                    weighted, peak, mass = accumulate(weighted, peak, mass, scores, v, scale)
                start = seen
            lanes = _lanes(job, LANES)
            positions = tl.load(query_positions + lanes // GROUP)
            slope = None
            if slopes is not None:
                slope = tl.load(slopes + kv_head * GROUP + lanes % GROUP) / scale
            listed_end, mask_end = tl.where(listed < 0, 0, end), tl.where(mask < 0, 0, end)
            for block in range(start, end, KEYS):
                index = block + tl.arange(0, KEYS)
                at = offset + tl.cast(block, tl.int64) * ROW
                k = load_block(keys + at, index < end, HEAD_DIM, ROW, KEYS, DIMS, True)
                v = load_values(values, at, index < end, k, HEAD_DIM, ROW, KEYS, DIMS)
                where = tl.load(heap + listed + index, index < listed_end, 0)
                where = tl.where(index < listed_end, where, first + index)
                hidden = tl.load(heap + mask + (index >> 5), index < mask_end, 0) >> (index & 31)
                live = ((index < end) & (hidden & 1 == 0))[None, :]
                scores = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
                scores = masked(scores, positions, where, live, slope, window, CAUSAL, WINDOWED)
                weighted, peak, mass = accumulate(
                    weighted, peak, mass, scores, v.to(q.dtype), scale
                )

    weighted = hadamard_for(keys, weighted, HEAD_DIM)
    if correction is not None:
        weighted += (mass * owed)[:, None] * value_offset(correction, HEAD_DIM, DIMS)
    lanes = first_lane + tl.arange(0, LANES)
    row, head, used = lanes // GROUP, kv_head * GROUP + lanes % GROUP, lanes < end_lane
    parts_a_row = tl.load(job + 7)
    if parts_a_row > 0:
        part = (tl.load(job + 6) + row * parts_a_row).to(tl.int64) * HEADS + head
        _store_part(parts, masses, part, used, weighted, peak, mass, DIMS)
    else:
        dims = tl.arange(0, DIMS)[None, :]
        target = out + (row.to(tl.int64) * HEADS + head)[:, None] * HEAD_DIM + dims
        if sinks is not None:
            mass += tl.exp2(tl.load(sinks + head, used, 0) * LOG2_E - peak)
        result = (weighted * (1 / mass)[:, None]).to(out.dtype.element_ty)
        tl.store(target, result, used[:, None] & (dims < HEAD_DIM))


@triton.jit(do_not_specialize=["window"])
def attend_cascades(
    queries, keys, values, parts, masses, jobs, heap, turns, slopes,
    correction, moved, row_stride, head_stride, kv_stride, scale, window,
    HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, ROW: tl.constexpr,
    LANES: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOWED: tl.constexpr,
):  # fmt: skip
    """Lanes of many reads over a piece of one run, each with its own turn, position and mask."""
    job, kv_head = jobs + tl.program_id(0) * CASCADE_FIELDS, tl.program_id(1)
    first_lane, end_lane = tl.load(job), tl.load(job + 1)
    start, end = tl.load(job + 4), tl.load(job + 5)
    if first_lane == end_lane:
        return
    offset = kv_head.to(tl.int64) * kv_stride + tl.load(job + 3).to(tl.int64) * ROW
    lanes = _lanes(job, LANES)
    entries = heap + tl.load(job + 2) + lanes // GROUP * ENTRY_FIELDS
    head = kv_head * GROUP + lanes % GROUP
    lane_queries = queries + tl.load(entries).to(tl.int64) * row_stride + head * head_stride
    turn = tl.load(entries + 2)[:, None]
    q = turned_queries(lane_queries, keys, turns, correction, moved, turn, HEAD_DIM, DIMS)
    positions, masks = tl.load(entries + 1), tl.load(entries + 3)
    slope = None
    if slopes is not None:
        slope = tl.load(slopes + head) / scale
    if WINDOWED:
        low = tl.maximum(tl.min(positions, 0) - window + 1, 0)
        start = tl.maximum(start, low // KEYS * KEYS)
        # A run that is wholly behind the window may be in thin pages, which this layer lacks.
        end = tl.where(low < end, tl.minimum(end, tl.max(positions, 0) + window), 0)

    weighted = tl.zeros([LANES, DIMS], tl.float32)
    peak = tl.full([LANES], FLOOR, tl.float32)
    mass = tl.zeros([LANES], tl.float32)
    ends = tl.minimum(positions + 1, end) if CAUSAL else tl.zeros_like(positions) + end
    for block in range(start, end, KEYS):
        index = block + tl.arange(0, KEYS)
        at = offset + tl.cast(block, tl.int64) * ROW
        k = load_block(keys + at, index < end, HEAD_DIM, ROW, KEYS, DIMS, True).to(q.dtype)
        v = load_values(values, at, index < end, k, HEAD_DIM, ROW, KEYS, DIMS).to(q.dtype)
        words = block // 32 + tl.arange(0, KEYS // 32)[None, :]
        hidden = tl.load(heap + masks[:, None] + words, masks[:, None] >= 0, 0)
        seen = tl.minimum(tl.maximum(ends[:, None] - 32 * words, 0), 32)
        live = _clear_bits(hidden | (-1 << seen.to(tl.int64)).to(tl.int32))
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = masked(scores, positions, index, live, slope, window, False, WINDOWED)
        weighted, peak, mass = accumulate(weighted, peak, mass, scores, v, scale)

    weighted = hadamard_for(keys, weighted, HEAD_DIM)
    lanes = _lanes(job, LANES)
    entries = heap + tl.load(job + 2) + lanes // GROUP * ENTRY_FIELDS
    if correction is not None:
        owed = tl.load(moved + tl.load(entries + 2)).to(tl.float32)
        weighted += (mass * owed)[:, None] * value_offset(correction, HEAD_DIM, DIMS)
    part = tl.load(entries + 4) + tl.load(job + 6)
    part = part.to(tl.int64) * HEADS + kv_head * GROUP + lanes % GROUP
    used = first_lane + tl.arange(0, LANES) < end_lane
    _store_part(parts, masses, part, used, weighted, peak, mass, DIMS)


@triton.jit
def merge_parts(
    out, parts, masses, merges, sinks,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Weighs the parts of one head of one row by their softmax masses."""
    fields, head = merges + tl.program_id(0) * MERGE_FIELDS, tl.program_id(1)
    row, first, count = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
    if count == 0:
        return
    dims = tl.arange(0, DIMS)
    weighted = tl.zeros([DIMS], tl.float32)
    peak, mass = tl.full([], FLOOR, tl.float32), tl.full([], 0, tl.float32)
    for done in range(0, count, PARTS):
        own = done + tl.arange(0, PARTS)
        part = (first + own).to(tl.int64) * HEADS + head
        log_masses = tl.load(masses + part, own < count, FLOOR)
        results = tl.load(parts + part[:, None] * DIMS + dims[None, :], (own < count)[:, None], 0)
        new_peak = tl.maximum(peak, tl.max(log_masses, 0))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(log_masses - new_peak)
        weighted = weighted * decay + tl.sum(results * weights[:, None], 0)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 0)
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + head) * LOG2_E - peak)
    target = out + (row.to(tl.int64) * HEADS + head) * HEAD_DIM + dims
    tl.store(target, (weighted / mass).to(out.dtype.element_ty), dims < HEAD_DIM)


@triton.jit
def _store_part(parts, masses, part, used, weighted, peak, mass, DIMS: tl.constexpr):
    """A lane that saw no key leaves zeros and the floor."""
    mass = tl.where(mass > 0, mass, 1.0)
    tl.store(masses + part, peak + tl.log2(mass), used)
    target = parts + part[:, None] * DIMS + tl.arange(0, DIMS)[None, :]
    tl.store(target, weighted * (1 / mass)[:, None], used[:, None])


@triton.jit
def _clear_bits(words):
    """[rows, words] to [rows, 32 * words], lowest bit first."""
    bits = words[:, :, None] & (1 << tl.arange(0, 32))[None, None, :]
    return tl.reshape(bits == 0, [words.shape[0], 32 * words.shape[1]])


@triton.jit
def _lanes(job, LANES: tl.constexpr):
    """Spare lanes repeat the last one, so only stores need to mask them.

    The loads are volatile, or all that follows from them would be hoisted out of the loop over
    runs, and hold registers that the loop over keys needs.
    """
    first_lane, end_lane = tl.load(job, volatile=True), tl.load(job + 1, volatile=True)
    return tl.minimum(first_lane + tl.arange(0, LANES), end_lane - 1)


@triton.jit
def _in_reach(heap, fields, low, high, WINDOWED: tl.constexpr):
    """The range of a run's keys whose positions lie in [low, high]."""
    start = 0
    if WINDOWED:
        start = _keys_up_to(heap, fields, low - 1)
    return start, _keys_up_to(heap, fields, high)


@triton.jit
def _keys_up_to(heap, fields, position):
    """How many of a run's keys lie at or before a position."""
    length, first, last = tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3)
    listed = tl.load(fields + 5)
    keys = tl.maximum(tl.minimum(position - first + 1, length), 0)
    if (listed >= 0) & (first <= position) & (position < last):
        before = tl.zeros([512], tl.int32)
        for done in range(0, keys, 512):
            index = done + tl.arange(0, 512)
            before += (tl.load(heap + listed + index, index < keys, FARTHEST) <= position).to(
                tl.int32
            )
        keys = tl.sum(before, 0)
    return keys
