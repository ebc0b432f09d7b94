# Triton reads annotations as its own types, so only compile-time constants carry one.
# mypy: allow-incomplete-defs, allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls
"""The product with integer weights on a GPU, which unpacks them as it goes."""

import triton
import triton.language as tl
from torch import Tensor

from affix.engine.attention.triton.launch import Launch
from affix.engine.models.formats.blocks import Blocks

_FEW_ROWS, _MANY_ROWS = 16, 64
_OUTPUTS = 32


def triton_product(x: Tensor, blocks: Blocks) -> Tensor:
    y = x.new_empty(len(x), blocks.rows)
    if len(x):
        product_launch(x if blocks.order is None else x[:, blocks.order], blocks, y).run(x.device)
    return y


def product_launch(x: Tensor, blocks: Blocks, y: Tensor) -> Launch:
    """Inputs are never split among programs, so a row is summed in one order in any batch."""
    tile = _FEW_ROWS if len(x) <= _FEW_ROWS else _MANY_ROWS
    arguments = {
        "x": x.contiguous(),
        "words": blocks.words.contiguous(),
        "factors": blocks.factors.contiguous(),
        "y": y,
        "rows": len(x),
        "outputs": blocks.rows,
        "INPUTS": blocks.inputs,
        "BITS": blocks.bits,
        "PLANES": blocks.factors.shape[2],
        "ROWS": tile,
        "OUTPUTS": _OUTPUTS,
    }
    grid = (-(-len(x) // tile), -(-blocks.rows // _OUTPUTS))
    return Launch(multiply_blocks, grid, arguments, {"num_warps": 4, "num_stages": 3})


@triton.jit(do_not_specialize=["rows"])
def multiply_blocks(
    x, words, factors, y, rows, outputs,
    INPUTS: tl.constexpr, BITS: tl.constexpr, PLANES: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (INPUTS + 31) // 32
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    output = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)).to(tl.int64)[None, :]
    first_block = tl.minimum(output, outputs - 1) * BLOCKS
    sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
    for block in range(BLOCKS):
        weights = unpack_block(words, factors, first_block + block, BITS, PLANES)
        column = block * 32 + tl.arange(0, 32)[None, :]
        inputs = tl.load(x + row * INPUTS + column, (row < rows) & (column < INPUTS), 0)
        sums = tl.dot(inputs, weights.to(inputs.dtype), sums, input_precision="ieee")
    stored = (row < rows) & (output < outputs)
    tl.store(y + row * outputs + output, sums.to(y.dtype.element_ty), stored)


@triton.jit
def unpack_block(words, factors, block, BITS: tl.constexpr, PLANES: tl.constexpr):
    """float32 [32, outputs], given the index of each output's block."""
    k = tl.arange(0, 32)
    quad, byte = k[:, None] // 4, k[:, None] % 4 * 8
    own_words, own_factors = words + block * BITS, factors + block * PLANES
    if BITS == 8:
        codes = tl.load(own_words + quad) >> byte & 255
    else:
        codes = tl.load(own_words + quad // 2) >> (byte + quad % 2 * 4) & 15
    if BITS == 5:
        codes |= (tl.load(own_words + 4) >> (byte + quad) & 1) << 4
    if BITS == 6:
        codes |= (tl.load(own_words + 4 + quad // 4) >> (byte + quad % 4 * 2) & 3) << 4
        scales = tl.load(own_factors + quad // 4)
    else:
        scales = tl.load(own_factors)
    weights = (codes - (1 << (BITS - 1))).to(tl.float32) * scales.to(tl.float32)
    if BITS != 6 and PLANES == 2:
        weights += tl.load(own_factors + 1).to(tl.float32)
    return weights
