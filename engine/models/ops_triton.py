# Triton reads annotations as its own types, so only compile-time constants carry one.
# mypy: allow-incomplete-defs, allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls
"""Pairs of `ops` as one kernel each, which saves a launch and a trip through memory."""

import triton
import triton.language as tl
from torch import Tensor

from affix.engine.attention.triton.launch import Launch

_GATED_COLUMNS = 1024


def add_norm_launch(
    residual: Tensor, update: Tensor, weight: Tensor, eps: float, out: Tensor
) -> Launch:
    """With an RMS norm. `residual` and `out` are contiguous."""
    rows, width = residual.shape
    padded = 1 << (width - 1).bit_length()
    arguments = {"residual": residual, "update": update.contiguous(), "weight": weight, "out": out}
    sizes = {"eps": eps, "WIDTH": width, "PADDED": padded}
    return Launch(add_rms_norm, (rows,), arguments | sizes, {"num_warps": 8})


def gate_launch(x: Tensor, tanh_gelu: bool, out: Tensor) -> Launch:
    """The activation is SiLU, or else GELU's tanh form."""
    rows, width = out.shape
    sizes = {"WIDTH": width, "COLUMNS": _GATED_COLUMNS, "TANH_GELU": tanh_gelu}
    grid = (rows * -(-width // _GATED_COLUMNS),)
    return Launch(gate_rows, grid, {"x": x.contiguous(), "out": out} | sizes, {})


@triton.jit
def add_rms_norm(residual, update, weight, out, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    column = tl.arange(0, PADDED)
    at, real = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    gains = tl.load(weight + column, real, 0).to(tl.float32)
    added = tl.load(residual + at, real, 0) + tl.load(update + at, real, 0)
    x = added.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps)
    # After the sum, by when threads that hold copies of one element have all read it.
    tl.store(residual + at, added, real)
    tl.store(out + at, (x * gains).to(out.dtype.element_ty), real)


@triton.jit
def gate_rows(x, out, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TANH_GELU: tl.constexpr):
    PIECES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // PIECES).to(tl.int64)
    column = tl.program_id(0) % PIECES * COLUMNS + tl.arange(0, COLUMNS)
    gate = tl.load(x + row * 2 * WIDTH + column, column < WIDTH, 0).to(tl.float32)
    up = tl.load(x + (row * 2 + 1) * WIDTH + column, column < WIDTH, 0).to(tl.float32)
    # (1 + tanh(u)) / 2 is the sigmoid of 2u.
    opening = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if TANH_GELU else gate
    result = gate * tl.sigmoid(opening) * up
    tl.store(out + row * WIDTH + column, result.to(out.dtype.element_ty), column < WIDTH)
