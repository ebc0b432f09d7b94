# Triton reads annotations as its own types, so only compile-time constants carry one.
# mypy: allow-incomplete-defs, allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls
"""The product with integer weights on a GPU, which unpacks them as it goes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from affix.engine.attention.triton.launch import Launch
from affix.engine.models.formats.blocks import BLOCK, Blocks


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    programs: int = 1
    """Inputs are split until there are about this many."""

    @property
    def sizes(self) -> dict[str, int]:
        return {"ROWS": self.rows, "OUTPUTS": self.outputs, "DEPTH": self.inputs}

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


_TILES = (Tile(1, 4, 1024, 4, 1), Tile(16, 64, 128, 4, 3, 512), Tile(64, 64, 128, 4, 3, 512))
# Beyond this, writing the weights out for cuBLAS costs less than unpacking them for each tile.
_MOST_FUSED_ROWS = _TILES[-1].rows
_MOST_SPLITS = 8
_WIDENED_WEIGHTS = 1 << 27
_WIDENING = Tile(0, 4, 512, 4, 1)


def triton_product(x: Tensor, blocks: Blocks) -> Tensor:
    x = x if blocks.order is None else x[:, blocks.order]
    if 0 < len(x) <= _MOST_FUSED_ROWS:
        launch, parts = product_launch(x, blocks)
        launch.run(x.device)
        return parts[0] if len(parts) == 1 else parts.sum(0)
    y = x.new_empty(len(x), blocks.rows)
    if len(x):
        step = max(1, _WIDENED_WEIGHTS // blocks.inputs // 128) * 128
        for first in range(0, blocks.rows, step):
            part = blocks.take(slice(first, first + step))
            widening_launch(part, wide := x.new_empty(part.rows, part.inputs)).run(x.device)
            torch.mm(x, wide.T, out=y[:, first : first + step])
    return y


def product_launch(x: Tensor, blocks: Blocks) -> tuple[Launch, Tensor]:
    """It fills the parts that it comes with, whose sum is the product."""
    tile = next(each for each in _TILES if each.rows >= len(x))
    if x.element_size() == 4 and tile.rows > 1:  # Without tensor cores, it takes more registers.
        tile = tile._replace(inputs=BLOCK)
    tiles, steps = -(-blocks.rows // tile.outputs), -(-blocks.inputs // tile.inputs)
    each = -(-steps // max(1, min(tile.programs // tiles, _MOST_SPLITS)))
    parts = x.new_empty(-(-steps // each), len(x), blocks.rows)
    arguments = _weights(blocks) | tile.sizes | {"STEPS": each}
    arguments |= {"x": x.contiguous(), "y": parts, "rows": len(x)}
    return Launch(multiply_blocks, (tiles, len(parts)), arguments, tile.options), parts


def widening_launch(blocks: Blocks, wide: Tensor) -> Launch:
    tile = _WIDENING
    arguments = _weights(blocks) | {"wide": wide, "OUTPUTS": tile.outputs, "DEPTH": tile.inputs}
    grid = (-(-blocks.rows // tile.outputs), -(-blocks.inputs // tile.inputs))
    return Launch(widen_blocks, grid, arguments, tile.options)


def _weights(blocks: Blocks) -> dict[str, object]:
    return {
        "words": blocks.words.contiguous(),
        "factors": blocks.factors.contiguous(),
        "outputs": blocks.rows,
        "INPUTS": blocks.inputs,
        "BITS": blocks.bits,
        "PLANES": blocks.factors.shape[2],
        "CODEBOOK": blocks.codebook,
    }


@triton.jit(do_not_specialize=["rows"])
def multiply_blocks(
    x, words, factors, y, rows, outputs,
    INPUTS: tl.constexpr, BITS: tl.constexpr, PLANES: tl.constexpr, CODEBOOK: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """One row needs no tensor cores. With more, the weights take the product's longer side."""
    split, row = tl.program_id(1), tl.arange(0, ROWS)[None, :]
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    own = tl.minimum(output, outputs - 1)
    sums = tl.zeros([OUTPUTS, DEPTH if ROWS == 1 else ROWS], tl.float32)
    for step in range(STEPS):
        first = (split * STEPS + step) * DEPTH
        weights = unpacked(words, factors, own, first, INPUTS, BITS, PLANES, CODEBOOK, DEPTH)
        column = first + tl.arange(0, DEPTH)
        if ROWS == 1:
            inputs = tl.load(x + row * INPUTS + column[None, :], column[None, :] < INPUTS, 0)
            sums += weights * inputs.to(tl.float32)
        else:
            wanted = (row < rows) & (column[:, None] < INPUTS)
            inputs = tl.load(x + row * INPUTS + column[:, None], wanted, 0)
            sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
    results = tl.sum(sums, 1)[:, None] if ROWS == 1 else sums
    stored = (row < rows) & (output[:, None] < outputs)
    target = y + (split * rows + row) * outputs + output[:, None]
    tl.store(target, results.to(y.dtype.element_ty), stored)


@triton.jit
def widen_blocks(
    words, factors, wide, outputs,
    INPUTS: tl.constexpr, BITS: tl.constexpr, PLANES: tl.constexpr, CODEBOOK: tl.constexpr,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    output, first = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(1) * DEPTH
    row, column = tl.minimum(output, outputs - 1), first + tl.arange(0, DEPTH)[None, :]
    weights = unpacked(words, factors, row, first, INPUTS, BITS, PLANES, CODEBOOK, DEPTH)
    stored = (output[:, None] < outputs) & (column < INPUTS)
    tl.store(wide + output[:, None] * INPUTS + column, weights.to(wide.dtype.element_ty), stored)


@triton.jit
def unpacked(
    words, factors, row, first,
    INPUTS: tl.constexpr, BITS: tl.constexpr, PLANES: tl.constexpr, CODEBOOK: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    """float32 [rows, DEPTH] from input `first` on. Blocks past a row's end come as zeros."""
    BLOCKS: tl.constexpr = (INPUTS + 31) // 32
    # The axes are the row, the block, and the word that has a quad's low bits.
    own = first // 32 + tl.arange(0, DEPTH // 32)[None, :, None]
    block, real = row.to(tl.int64)[:, None, None] * BLOCKS + own, own < BLOCKS
    word = tl.arange(0, 8 if BITS == 8 else 4)[None, None, :]
    own_words, own_factors = words + block * BITS, factors + block * PLANES
    HALVES: tl.constexpr = 2 if BITS < 4 or BITS == 6 else 1
    if BITS < 4:
        low, high = tl.load(own_words + word // 2, real, 0) >> word % 2 * 4, 0
    else:
        low, high = tl.load(own_words + word, real, 0), 0
    if BITS == 3 or BITS == 5:
        high = tl.load(own_words + BITS - 1, real, 0) >> 2 * word
    if BITS == 6:
        high = tl.load(own_words + 4 + word // 2, real, 0) >> word % 2 * 4
    if HALVES == 2:
        own_factors += word // 2
    scales = tl.load(own_factors, real, 0).to(tl.float32)
    offsets = scales * -(3 << (7 if CODEBOOK else BITS - 1))
    if PLANES > HALVES:
        offsets += tl.load(own_factors + HALVES, real, 0).to(tl.float32)
    # Joins keep a word's weights in the thread that loaded it. The last join is the lowest digit.
    even = tl.join(
        _weight(low, high, scales, offsets, 0, BITS, CODEBOOK),
        _weight(low, high, scales, offsets, 2, BITS, CODEBOOK),
    )
    odd = tl.join(
        _weight(low, high, scales, offsets, 1, BITS, CODEBOOK),
        _weight(low, high, scales, offsets, 3, BITS, CODEBOOK),
    )
    return tl.reshape(tl.join(even, odd), [row.shape[0], DEPTH])


@triton.jit
def _weight(
    low, high, scales, offsets, BYTE: tl.constexpr, BITS: tl.constexpr, CODEBOOK: tl.constexpr
):
    """The weight of one byte of each word, or below 8 bits the two that it has."""
    low, high = low >> 8 * BYTE, high >> 8 * BYTE
    if BITS == 8:
        codes = low & 255
    else:
        LOW: tl.constexpr = 4 if BITS >= 4 else 2
        MASK: tl.constexpr = (1 << LOW) - 1
        SPARE: tl.constexpr = (1 << BITS - LOW) - 1
        first = low & MASK | (high & SPARE) << LOW
        codes = tl.join(first, low >> LOW & MASK | (high >> BITS - LOW & SPARE) << LOW)
        scales, offsets = scales[:, :, :, None], offsets[:, :, :, None]
    WIDTH: tl.constexpr = 8 if CODEBOOK == 2 else BITS
    if CODEBOOK == 2:  # IQ4's numbers plus 128, four to a word.
        negative = tl.where(codes < 4, 0x3F2D1801, 0x766A5D4F)
        positive = tl.where(codes < 12, 0xA6998D81 - 2**32, 0xF1D9C5B5 - 2**32)
        codes = tl.where(codes < 8, negative, positive) >> 8 * (codes & 3) & 255
    if CODEBOOK == 1:
        # E2M1's sign, exponent and fraction move to float32's places. Only 0 and 1 are subnormal.
        size = codes & 7
        doubled = tl.where(size < 2, size * (127 << 23), (size << 22) + (127 << 23))
        weights = (doubled | (codes & 8) << 28).to(tl.float32, bitcast=True) * scales
    else:
        # Converting integers is slow. As the top of a mantissa, a code reads as 2^WIDTH + code.
        raised = (codes << 23 - WIDTH | 127 + WIDTH << 23).to(tl.float32, bitcast=True)
        weights = raised * scales + offsets
    return weights
