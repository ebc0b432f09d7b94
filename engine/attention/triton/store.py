# Triton reads annotations as its own types, so only compile-time constants carry one.
# mypy: allow-incomplete-defs, allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls
"""Rotation and the write to the pool as one kernel, where torch takes seven."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from affix.engine.attention.triton.launch import Launch
from affix.engine.attention.triton.softmax import hadamard_for

_HEADS_AT_ONCE = 16


def store_launch(
    qkv: Tensor, turn: tuple[Tensor, Tensor] | None, kv: Tensor, slots: Tensor
) -> Launch:
    """Takes what `ops.rotate_and_store` does, all of it contiguous."""
    rows, all_heads, head_dim = qkv.shape
    if not all(tensor.is_contiguous() for tensor in (qkv, kv, slots, *(turn or ()))):
        raise ValueError("the tensors to rotate and store must be contiguous")
    cos, sin = turn or (None, None)
    half, kv_heads = -(-head_dim // 2), kv.shape[1]
    arguments: dict[str, object] = {"qkv": qkv, "cosines": cos, "sines": sin, "kv": kv}
    arguments |= {"slots": slots, "kv_stride": kv.stride(1), "KV_HEADS": kv_heads}
    arguments |= {"HEAD_DIM": head_dim, "ALL_HEADS": all_heads, "ROW": kv.shape[3]}
    if kv.dtype == torch.uint8:
        group = all_heads // kv_heads - 2
        sizes = {"BLOCK": triton.next_power_of_2(group), "DIMS": triton.next_power_of_2(head_dim)}
        return Launch(store_int4, (rows, kv_heads), arguments | sizes, {"num_warps": 1})
    sizes = {"HEADS": all_heads - len(kv) * kv_heads, "HALF": half, "BLOCK": _HEADS_AT_ONCE}
    sizes["DIMS"] = max(16, triton.next_power_of_2(half))
    return Launch(store_heads, (rows, -(-all_heads // _HEADS_AT_ONCE)), arguments | sizes, {})


@triton.jit(do_not_specialize_on_alignment=["slots"])
def store_heads(
    qkv, cosines, sines, kv, slots, kv_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HALF: tl.constexpr,
    ALL_HEADS: tl.constexpr, ROW: tl.constexpr, BLOCK: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """A block of one row's heads: queries go back where they were, keys and values to the pool."""
    row = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    dims = tl.arange(0, DIMS)[None, :]
    has_low = (heads < ALL_HEADS) & (dims < HALF)
    has_high = (heads < ALL_HEADS) & (dims < HEAD_DIM - HALF)
    source = qkv + (row * ALL_HEADS + heads) * HEAD_DIM + dims
    low, high = tl.load(source, has_low, 0), tl.load(source + HALF, has_high, 0)
    if cosines is not None:
        cos = tl.load(cosines + row * HALF + dims, dims < HALF, 0)
        sin = tl.load(sines + row * HALF + dims, dims < HALF, 0)
        x, y = low.to(tl.float32), high.to(tl.float32)
        low = tl.where(heads < HEADS + KV_HEADS, x * cos - y * sin, x).to(low.dtype)
        high = tl.where(heads < HEADS + KV_HEADS, y * cos + x * sin, y).to(high.dtype)
        # Threads that hold copies of one element must all have read it before it changes.
        tl.debug_barrier()
        tl.store(source, low, has_low & (heads < HEADS))
        tl.store(source + HALF, high, has_high & (heads < HEADS))
    target = kv + (heads - HEADS).to(tl.int64) * kv_stride + tl.load(slots + row) * ROW
    if ROW > HEAD_DIM:
        stored = (heads >= HEADS) & (heads < ALL_HEADS)
        is_key = heads < HEADS + KV_HEADS
        low, high = _store_scales(target, stored, is_key, low, high, HEAD_DIM, ROW, BLOCK, DIMS)
    tl.store(target + dims, low, has_low & (heads >= HEADS))
    tl.store(target + dims + HALF, high, has_high & (heads >= HEADS))


@triton.jit
def _store_scales(
    target, stored, is_key, low, high,
    HEAD_DIM: tl.constexpr, ROW: tl.constexpr, BLOCK: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """Writes the end of each int8 row, and returns its codes. See quantized_kv.py."""
    low, high = low.to(tl.float32), high.to(tl.float32)
    most = tl.maximum(tl.abs(low), tl.abs(high))
    top = tl.max(most, 1)[:, None]
    shifts = (4 * most <= top).to(tl.int32) + (16 * most <= top) + (64 * most <= top)
    shifts = tl.where(is_key, shifts, 0)
    places = tl.arange(0, DIMS)[None, :] % 4 * 2
    packed = tl.sum(tl.reshape(shifts << places, [BLOCK, DIMS // 4, 4]), 2)
    at = HEAD_DIM + tl.arange(0, DIMS // 4)[None, :]
    tl.store(target + at, packed.to(tl.int8), stored & (at < ROW - 4))
    tl.store((target + ROW - 4).to(tl.pointer_type(tl.float32)), top / 127, stored)
    factors = 127 / tl.maximum(top, 1e-30) * (1 << 2 * shifts).to(tl.float32)
    return tl.floor(low * factors + 0.5).to(tl.int8), tl.floor(high * factors + 0.5).to(tl.int8)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def store_int4(
    qkv, cosines, sines, kv, slots, kv_stride,
    KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, ALL_HEADS: tl.constexpr, ROW: tl.constexpr,
    BLOCK: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """One row's KV head, whose key and value share their bytes, and its queries."""
    GROUP: tl.constexpr = ALL_HEADS // KV_HEADS - 2
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims, lanes = tl.arange(0, DIMS)[None, :], tl.arange(0, BLOCK)[:, None]
    real, heads = dims < HEAD_DIM, qkv + row * ALL_HEADS * HEAD_DIM
    own = heads + (GROUP * KV_HEADS + kv_head) * HEAD_DIM
    key, value = tl.load(own + dims, real, 0), tl.load(own + KV_HEADS * HEAD_DIM + dims, real, 0)
    if cosines is not None:
        partners, pair = (dims + HEAD_DIM // 2) % HEAD_DIM, dims % (HEAD_DIM // 2)
        cos = tl.load(cosines + row * (HEAD_DIM // 2) + pair)
        sin = tl.load(sines + row * (HEAD_DIM // 2) + pair) * tl.where(pair < dims, 1, -1)
        key = key * cos + tl.load(own + partners, real, 0) * sin
        queries, asks = heads + (kv_head * GROUP + lanes) * HEAD_DIM, real & (lanes < GROUP)
        turned = tl.load(queries + dims, asks, 0) * cos + tl.load(queries + partners, asks, 0) * sin
        tl.debug_barrier()  # Every thread has read its partners.
        tl.store(queries + dims, turned.to(value.dtype), asks)
    keys, key_scale = _best_codes(hadamard_for(kv, key.to(tl.float32), HEAD_DIM), real, 16)
    values, value_scale = _best_codes(hadamard_for(kv, value.to(tl.float32), HEAD_DIM), real, 8)
    target = kv + kv_head.to(tl.int64) * kv_stride + tl.load(slots + row) * ROW
    tl.store(target + dims, (keys >> 1 << 4 | values).to(tl.uint8), real)
    lowest = tl.sum(tl.reshape((keys & 1) << dims % 4 * 8 + dims % 32 // 4, [DIMS // 32, 32]), 1)
    words, at = (target + HEAD_DIM).to(tl.pointer_type(tl.int32)), tl.arange(0, DIMS // 32)
    tl.store(words + at, lowest, at < HEAD_DIM // 32)
    tl.store(words + HEAD_DIM // 32, key_scale | value_scale << 16)


@triton.jit
def _best_codes(vector, real, HALF: tl.constexpr):
    """As in quantized_kv.py. The scale comes as bfloat16's bits."""
    top = tl.maximum(tl.max(tl.abs(vector)), 1e-30)
    unit, tried = vector / top, tl.arange(0, 4)
    odd = tl.floor(unit * (HALF - 0.5 + 0.5 * tried[:, None]))
    odd = tl.where(real, 2 * tl.minimum(tl.maximum(odd, -HALF), HALF - 1) + 1, 0)
    along = tl.sum(odd * unit, 1)
    best = tried == tl.argmax(along * along / tl.sum(odd * odd, 1), 0)
    scale = top * tl.sum(unit * unit) / tl.maximum(tl.sum(tl.where(best, along, 0)), 1)
    codes = tl.sum(tl.where(best[:, None], odd, 0), 0)[None, :].to(tl.int32)
    return (codes >> 1) + HALF, scale.to(tl.int32, bitcast=True) + 0x8000 >> 16
