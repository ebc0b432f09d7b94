"""Keys and values in 8 bits. A head's vector is one row of bytes, complete in itself:

    head_dim codes | 2 bits for each pair (i, i + head_dim / 2), padded to words | a float32 scale

A component is `code * scale / 4^shift`. Keys have channels hundreds of times the others' size,
which one scale would round to nothing; shifts need no calibration, and RoPE keeps a pair's size.
Values have no such channels. Their shifts are all 0, and a kernel may rely on that.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from affix.kvstore.shapes import int8_row_bytes


def head_dim_of(rows: Tensor) -> int:
    """`rows` is any part of a pool, of any type."""
    return _head_dim(rows.shape[-1]) if rows.dtype == torch.int8 else rows.shape[-1]


def narrowed(kv: Tensor, dtype: torch.dtype) -> Tensor:
    """[2, ..., head_dim], keys before values, as a pool of that type holds them."""
    if dtype != torch.int8:
        return kv.to(dtype)
    halves = torch.unflatten(kv.float(), -1, (2, -1))
    most = halves.abs().amax(-2)
    top = most.amax(-1, keepdim=True)
    shifts = (4 * most <= top).int() + (16 * most <= top) + (64 * most <= top)
    shifts[1:] = 0
    factors = torch.where(top > 1e-30, 127 / top, 0) * (1 << 2 * shifts)
    codes = (halves * factors[..., None, :]).round_().flatten(-2).to(torch.int8)
    fours = torch.unflatten(pad(shifts, (0, -shifts.shape[-1] % 16)), -1, (-1, 4))
    packed = (fours << _places(fours)).sum(-1).to(torch.int8)
    scale = (top / 127).flatten().view(torch.int8).view(*top.shape[:-1], 4)
    return torch.cat((codes, packed, scale), -1)


def widened(rows: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The vectors that part of a pool holds, whatever its type."""
    if rows.dtype != torch.int8:
        return rows.to(dtype)
    dim = head_dim_of(rows)
    shifts = (rows[..., dim:-4, None].int() >> _places(rows) & 3).flatten(-2)[..., : dim // 2]
    steps = rows[..., -4:].contiguous().view(torch.float32) / (1 << 2 * shifts)
    codes = torch.unflatten(rows[..., :dim], -1, (2, -1))
    return (codes * steps[..., None, :]).flatten(-2).to(dtype)


@cache
def _head_dim(row_bytes: int) -> int:
    return next(dim for dim in range(row_bytes) if int8_row_bytes(dim) == row_bytes)


def _places(beside: Tensor) -> Tensor:
    return torch.arange(0, 8, 2, dtype=torch.int32, device=beside.device)
