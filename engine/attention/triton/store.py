# Triton reads annotations as its own types, so only compile-time constants carry one.
# mypy: allow-incomplete-defs, allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls
"""Rotation and the write to the pool as one kernel, where torch takes seven."""

import triton
import triton.language as tl
from torch import Tensor

from affix.engine.attention.triton.launch import Launch

_HEADS_AT_ONCE = 16


def store_launch(
    qkv: Tensor, turn: tuple[Tensor, Tensor] | None, kv: Tensor, slots: Tensor
) -> Launch:
    """Takes what `ops.rotate_and_store` does, all of it contiguous."""
    rows, all_heads, head_dim = qkv.shape
    if not all(tensor.is_contiguous() for tensor in (qkv, kv, slots, *(turn or ()))):
        raise ValueError("the tensors to rotate and store must be contiguous")
    cos, sin = turn or (None, None)
    half = -(-head_dim // 2)
    arguments = {
        "qkv": qkv,
        "cosines": cos,
        "sines": sin,
        "kv": kv,
        "slots": slots,
        "kv_stride": kv.stride(1),
        "HEADS": all_heads - len(kv) * kv.shape[1],
        "KV_HEADS": kv.shape[1],
        "ALL_HEADS": all_heads,
        "HEAD_DIM": head_dim,
        "HALF": half,
        "ROW": kv.shape[3],
        "BLOCK": _HEADS_AT_ONCE,
        "DIMS": max(16, 1 << (half - 1).bit_length()),
    }
    return Launch(store_heads, (rows, -(-all_heads // _HEADS_AT_ONCE)), arguments, {})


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
    """Writes the end of each int8 row, and returns its codes. See int8_kv.py."""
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
