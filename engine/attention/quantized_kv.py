"""Keys and values as integers. Each row of bytes is complete in itself, and needs no calibration.

In 8 bits a key is one row, and its value another:

    head_dim codes | 2 bits for each pair (i, i + head_dim / 2), padded to words | a float32 scale

A component is `code * scale / 4^shift`. Keys have channels hundreds of times the others' size,
which one scale would round to nothing, and RoPE keeps a pair's size. Values have no such channels.
Their shifts are all 0, and a kernel may rely on that.

In 4 bits a key and its value share one such row, as uint8. Keys get 5 bits: with 4, their error
would be ten times the values'.

    head_dim bytes | the key's lowest bits | the key's scale and the value's, in bfloat16

A byte has the key's top four bits above the value's four. Bit 8b + q of word w is the lowest of
component 32w + 4q + b. A component is `(2 * code + 1 - 2^bits) * scale`. What is stored is the
vector's `hadamard`, which evens out large channels. That doesn't commute with RoPE, so a kernel
turns a query first.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from affix.kvstore.shapes import quantized_row_bytes

KEYS, VALUES = 0, 1
# Each scale that is tried puts the largest component this many codes past the last one's middle.
_CLIPPINGS = (0, 0.5, 1, 1.5)


def head_dim_of(rows: Tensor) -> int:
    """`rows` is any part of a pool, of any type."""
    return rows.shape[-1] if rows.is_floating_point() else _head_dim(rows.shape[-1])


def narrowed(kv: Tensor, dtype: torch.dtype) -> Tensor:
    """[parts, ..., head_dim], keys before values, as a pool of that type holds them."""
    if dtype.is_floating_point:
        return kv.to(dtype)
    return _to_int8(kv.float()) if dtype == torch.int8 else _to_int4(kv.float())


def widened(rows: Tensor, part: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The `KEYS` or `VALUES` that rows of a pool hold, whatever its type."""
    if rows.is_floating_point():
        return rows.to(dtype)
    return (_from_int8(rows) if rows.dtype == torch.int8 else _from_int4(rows, part)).to(dtype)


def widened_parts(kv: Tensor) -> Tensor:
    """Undoes `narrowed`, into float32."""
    if kv.dtype != torch.uint8:
        return widened(kv, KEYS)
    return torch.cat([widened(kv, part) for part in (KEYS, VALUES)])


def hadamard(vectors: Tensor) -> Tensor:
    """Its own inverse. It mixes blocks of the largest power of two that divides their size."""
    size = vectors.shape[-1] & -vectors.shape[-1]
    blocks = torch.unflatten(vectors, -1, (-1, size))
    for _ in range(size.bit_length() - 1):
        even, odd = blocks[..., ::2], blocks[..., 1::2]
        blocks = torch.cat((even + odd, even - odd), -1)
    return blocks.flatten(-2).mul_(size**-0.5)


def _to_int8(kv: Tensor) -> Tensor:
    halves = torch.unflatten(kv, -1, (2, -1))
    most = halves.abs().amax(-2)
    top = most.amax(-1, keepdim=True)
    shifts = (4 * most <= top).int() + (16 * most <= top) + (64 * most <= top)
    shifts[VALUES:] = 0
    factors = torch.where(top > 1e-30, 127 / top, 0) * (1 << 2 * shifts)
    codes = (halves * factors[..., None, :]).round_().flatten(-2).to(torch.int8)
    fours = torch.unflatten(pad(shifts, (0, -shifts.shape[-1] % 16)), -1, (-1, 4))
    packed = (fours << _places(2, fours)).sum(-1).to(torch.int8)
    scale = (top / 127).flatten().view(torch.int8).view(*top.shape[:-1], 4)
    return torch.cat((codes, packed, scale), -1)


def _from_int8(rows: Tensor) -> Tensor:
    dim = head_dim_of(rows)
    shifts = (rows[..., dim:-4, None].int() >> _places(2, rows) & 3).flatten(-2)[..., : dim // 2]
    steps = rows[..., -4:].contiguous().view(torch.float32) / (1 << 2 * shifts)
    return (torch.unflatten(rows[..., :dim], -1, (2, -1)) * steps[..., None, :]).flatten(-2)


def _to_int4(kv: Tensor) -> Tensor:
    (keys, key_scales), (values, value_scales) = map(_best_codes, hadamard(kv), (5, 4))
    lowest = torch.unflatten(keys & 1, -1, (-1, 8, 4)).mT << _places(1, keys)
    scales = torch.cat((key_scales, value_scales), -1).bfloat16().view(torch.uint8)
    codes = keys >> 1 << 4 | values, lowest.sum(-1).flatten(-2)
    return torch.cat((*(each.to(torch.uint8) for each in codes), scales), -1)[None]


def _best_codes(vectors: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The codes that point most nearly along each vector, and a scale that shrinks no score."""
    half, top = 1 << bits - 1, vectors.abs().amax(-1, keepdim=True).clamp_(min=1e-30)
    unit = vectors / top
    tried = torch.stack([unit * (half - 0.5 + clipping) for clipping in _CLIPPINGS])
    odd = 2 * tried.floor_().clamp_(-half, half - 1) + 1
    along = (odd * unit).sum(-1, keepdim=True)
    best = (along.square() / odd.square().sum(-1, keepdim=True)).argmax(0, keepdim=True)
    scales = top * unit.square().sum(-1, keepdim=True) / along.gather(0, best)[0].clamp_(min=1)
    return (odd.take_along_dim(best, 0)[0].int() >> 1) + half, scales


def _from_int4(rows: Tensor, part: int) -> Tensor:
    dim, scales = head_dim_of(rows), rows[..., -4:].contiguous().view(torch.bfloat16)
    if part == VALUES:
        return hadamard(((rows[..., :dim] & 15).float() * 2 - 15) * scales[..., 1:])
    lowest = torch.unflatten(rows[..., dim:-4, None] >> _places(1, rows) & 1, -2, (-1, 4))
    codes = rows[..., :dim] >> 4 << 1 | lowest.mT.flatten(-3)
    return hadamard((codes.float() * 2 - 31) * scales[..., :1])


@cache
def _head_dim(row_bytes: int) -> int:
    return next(dim for dim in range(row_bytes) if quantized_row_bytes(dim) == row_bytes)


def _places(width: int, beside: Tensor) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.int32, device=beside.device)
