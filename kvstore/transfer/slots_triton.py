# Triton reads annotations as its own types, so only compile-time constants carry one.
# mypy: allow-incomplete-defs, allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls
"""Gathers or scatters any slots of a pool in one launch.

torch cuts a strided copy into a launch for each 2 GiB that it spans, however little it moves.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_WORDS = 2048


def move_slots(kv: Tensor, slots: Tensor, packed: Tensor, *, into_pool: bool) -> None:
    """Both are contiguous bytes, [layers, 2, kv_heads, slots, row]."""
    word = torch.int16 if kv.shape[-1] % 4 else torch.int32
    row = kv.shape[-1] // word.itemsize
    padded = 1 << (row - 1).bit_length()
    at_once = max(1, _WORDS // padded)
    grid = (-(-len(slots) // at_once), kv.shape[:3].numel())
    with torch.cuda.device(kv.device if kv.is_cuda else -1):
        _move[grid](
            kv.view(word), slots, packed.view(word), kv.shape[3], len(slots),
            row, padded, at_once, into_pool,
        )  # fmt: skip


@triton.jit(do_not_specialize=["pool_slots", "count"], do_not_specialize_on_alignment=["slots"])
def _move(
    kv, slots, packed, pool_slots, count,
    ROW: tl.constexpr, PADDED: tl.constexpr, SLOTS: tl.constexpr, INTO_POOL: tl.constexpr,
):  # fmt: skip
    own, plane = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS), tl.program_id(1).to(tl.int64)
    word = tl.arange(0, PADDED)[None, :]
    real = (own < count)[:, None] & (word < ROW)
    in_pool = kv + (plane * pool_slots + tl.load(slots + own, own < count, 0))[:, None] * ROW + word
    outside = packed + (plane * count + own)[:, None] * ROW + word
    if INTO_POOL:
        tl.store(in_pool, tl.load(outside, real), real)
    else:
        tl.store(outside, tl.load(in_pool, real), real)
