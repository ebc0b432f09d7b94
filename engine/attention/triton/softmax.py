# Triton reads annotations as its own types, so only compile-time constants carry one.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The steps of an online softmax over blocks of keys, in base 2, which the kernels share."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# A finite floor for the running maximum, so that a lane that has seen no key computes no NaN.
FLOOR = tl.constexpr(-1.0e30)


@triton.jit
def turned_queries(
    lane_queries, keys, turns, correction, moved, turn,
    HEAD_DIM: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """As `keys` are read. `turn` indexes `turns`: one number, or a column with each lane's."""
    dims = tl.arange(0, DIMS)[None, :]
    real = dims < HEAD_DIM
    q = tl.load(lane_queries[:, None] + dims, real, 0)
    if turns is not None or correction is not None:
        partner = tl.load(lane_queries[:, None] + (dims + HEAD_DIM // 2) % HEAD_DIM, real, 0)
        wide, partner = q.to(tl.float32), partner.to(tl.float32)
        if turns is not None:
            cos = tl.load(turns + turn * 2 * HEAD_DIM + dims, real, 0)
            sin = tl.load(turns + (turn * 2 + 1) * HEAD_DIM + dims, real, 0)
            wide, partner = wide * cos + partner * sin, partner * cos - wide * sin
        if correction is not None:
            pair = dims % (HEAD_DIM // 2)
            own = correction + tl.program_id(1) * 2 * HEAD_DIM + pair
            along, across = tl.load(own), tl.load(own + HEAD_DIM // 2)
            across = tl.where(dims == pair, across, -across)
            wide += tl.load(moved + turn).to(tl.float32) * (wide * along + partner * across)
        q = wide.to(q.dtype)
    return hadamard_for(keys, q, HEAD_DIM)


@triton.jit
def value_offset(correction, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr):
    """That of this program's KV head, for each position moved."""
    dims = tl.arange(0, DIMS)[None, :]
    return tl.load(correction + (2 * tl.program_id(1) + 1) * HEAD_DIM + dims, dims < HEAD_DIM, 0)


@triton.jit
def hadamard_for(pool, vectors, HEAD_DIM: tl.constexpr):
    """Takes [rows, DIMS] into a 4-bit pool's basis, or back. Other pools have the plain one."""
    if pool.dtype.element_ty == tl.uint8:
        SIZE: tl.constexpr = HEAD_DIM & HEAD_DIM - 1 ^ HEAD_DIM
        BLOCKS: tl.constexpr = vectors.shape[0] * vectors.shape[1] // SIZE
        mixed = vectors.to(tl.float32) * SIZE**-0.5
        for bit in tl.static_range(10):
            if 1 << bit < SIZE:
                even, odd = tl.split(tl.reshape(mixed, [BLOCKS, SIZE // 2, 2]))
                mixed = tl.permute(tl.join(even + odd, even - odd), [0, 2, 1])
        vectors = tl.reshape(mixed, vectors.shape).to(vectors.dtype)
    return vectors


@triton.jit
def load_block(
    first, live,
    HEAD_DIM: tl.constexpr, ROW: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
    ARE_KEYS: tl.constexpr,
):  # fmt: skip
    """KEYS slots from `first` on. Those that aren't `live` come as zeros: 0 * NaN is not 0."""
    dims = tl.arange(0, DIMS)[None, :]
    rows = first + tl.arange(0, KEYS)[:, None] * ROW
    slots = first + (tl.arange(0, KEYS)[:, None] * ROW + dims)
    if live is not None:
        block = tl.load(slots, live[:, None] & (dims < HEAD_DIM), 0)
    elif DIMS > HEAD_DIM:
        block = tl.load(slots, dims < HEAD_DIM, 0)
    else:
        block = tl.load(slots)
    if ROW > HEAD_DIM:  # See quantized_kv.py.
        if live is None:  # noqa: SIM108
            present = tl.full([KEYS, 1], 1, tl.int1)
        else:
            present = live[:, None]
        if first.dtype.element_ty == tl.uint8:
            block = _from_int4(block, rows + HEAD_DIM, present, HEAD_DIM, KEYS, DIMS, ARE_KEYS)
        else:
            scales = tl.load((rows + ROW - 4).to(tl.pointer_type(tl.float32)), present, 0)
            block = block.to(tl.float32) * scales
            if ARE_KEYS:
                block *= _key_steps(rows + HEAD_DIM, present, HEAD_DIM, KEYS, DIMS)
    return block


@triton.jit
def _from_int4(
    block, ends, present,
    HEAD_DIM: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr, ARE_KEYS: tl.constexpr,
):  # fmt: skip
    words, codes = ends.to(tl.pointer_type(tl.int32)), block.to(tl.int32)
    scales = tl.load(words + HEAD_DIM // 32, present, 0)
    if ARE_KEYS:
        at, place = tl.arange(0, DIMS // 32)[None, :], tl.arange(0, 32)[None, None, :]
        lowest = tl.load(words + at, present & (at < HEAD_DIM // 32), 0)[:, :, None]
        lowest = tl.reshape(lowest >> place % 4 * 8 + place // 4 & 1, [KEYS, DIMS])
        odd, scales = (codes >> 4 << 2 | lowest << 1) - 31, scales << 16
    else:
        odd, scales = (codes & 15) * 2 - 15, scales >> 16 << 16
    return odd.to(tl.float32) * scales.to(tl.float32, bitcast=True)


@triton.jit
def load_values(
    values, at, live, keys,
    HEAD_DIM: tl.constexpr, ROW: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """A latent cache has none but its `keys`, which are loaded already."""
    block = keys
    if values is not None:
        block = load_block(values + at, live, HEAD_DIM, ROW, KEYS, DIMS, False)
    return block


@triton.jit
def _key_steps(rows, present, HEAD_DIM: tl.constexpr, KEYS: tl.constexpr, DIMS: tl.constexpr):
    """4^-shift for each component, made by lowering the exponent of 1.0."""
    if HEAD_DIM % 32 == 0:
        # Sixteen components that follow each other have their shifts in one word.
        at = tl.arange(0, DIMS // 16)[None, :] % (HEAD_DIM // 32)
        words = tl.load(rows.to(tl.pointer_type(tl.int32)) + at, present, 0)
        shifts = tl.reshape(words[:, :, None] >> 2 * tl.arange(0, 16)[None, None, :], [KEYS, DIMS])
    else:
        pairs = tl.arange(0, DIMS)[None, :] % (HEAD_DIM // 2)
        shifts = tl.load(rows + pairs // 4, present, 0).to(tl.int32) >> pairs % 4 * 2
    return (0x3F800000 - ((shifts & 3) << 24)).to(tl.float32, bitcast=True)


@triton.jit
def masked(
    scores, positions, where, live, slope, window, CAUSAL: tl.constexpr, WINDOWED: tl.constexpr
):
    """`positions` are the lanes', and `where` the keys'. `slope` is in the units of `scores`."""
    distance = positions[:, None] - where[None, :]
    if CAUSAL:
        live = live & (where[None, :] <= positions[:, None])
    if WINDOWED:
        live = live & (tl.abs(distance) < window)
    if slope is not None:
        scores -= slope[:, None] * tl.abs(distance).to(tl.float32)
    return tl.where(live, scores, float("-inf"))


@triton.jit
def accumulate(weighted, peak, mass, scores, v, scale):
    """`scores` are yet to be scaled, which then costs nothing beside the subtraction."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
    decay = tl.exp2(peak - new_peak)
    weights = tl.exp2(scores * (scale * LOG2_E) - new_peak[:, None])
    weighted = tl.dot(weights.to(v.dtype), v, weighted * decay[:, None], input_precision="ieee")
    return weighted, new_peak, mass * decay + tl.sum(weights, 1)
