# Triton reads annotations as its own types, so only compile-time constants carry one.
# mypy: allow-incomplete-defs, allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls
"""All the experts' products in one launch. It never waits for the device, so it can be captured."""

from dataclasses import dataclass, field

import triton
import triton.language as tl
from torch import Tensor

from affix.engine.attention.triton.launch import Launch
from affix.engine.models import ops
from affix.engine.models.formats.block_triton import Tile, unpacked
from affix.engine.models.formats.blocks import BLOCK, Blocks
from affix.engine.models.formats.interface import Routes
from affix.engine.models.spec import Activation

# For few visits to an expert, and for many.
_DENSE_TILES = (Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 3))
_INTEGER_TILES = (Tile(16, 32, 128, 4, 3), Tile(64, 64, 64, 4, 3))


@dataclass(slots=True)
class TritonGrouped:
    weights: Tensor | Blocks
    """The rows of one expert after another's."""
    outputs: int
    activation: Activation | None
    gated: bool
    structs: None = field(default=None, init=False)

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        y = x.new_empty(len(routes.visits), self.outputs)
        self.launch(x, routes, y).run(x.device)
        return ops.activate(y, self.activation, self.gated)

    def launch(self, x: Tensor, routes: Routes, y: Tensor) -> Launch:
        """Each expert's visits are cut into tiles. The grid has room for the most there can be."""
        weights, visits, experts = self.weights, len(y), len(routes.starts) - 1
        blocks = weights if isinstance(weights, Blocks) else None
        few, many = _INTEGER_TILES if blocks else _DENSE_TILES
        tile = few if visits <= few.rows * experts else many
        if x.element_size() == 4:  # Without tensor cores, it takes more registers.
            tile = tile._replace(outputs=BLOCK, inputs=BLOCK)
        arguments = {
            "x": x.contiguous(),
            "weights": blocks.words if blocks else weights,
            "factors": blocks.factors if blocks else None,
            "y": y,
            "visits": routes.visits,
            "starts": routes.starts,
            "outputs": self.outputs,
            "VISITS_A_ROW": visits // len(x),
            "EXPERTS": experts,
            "PADDED_EXPERTS": 1 << (experts - 1).bit_length(),
            "INPUTS": x.shape[1],
            "BITS": blocks.bits if blocks else 0,
            "PLANES": blocks.factors.shape[2] if blocks else 0,
            "CODEBOOK": blocks.codebook if blocks else 0,
        }
        grid = (-(-self.outputs // tile.outputs), visits // tile.rows + min(experts, visits))
        return Launch(multiply_grouped, grid, arguments | tile.sizes, tile.options)


@triton.jit
def multiply_grouped(
    x, weights, factors, y, visits, starts, outputs,
    VISITS_A_ROW: tl.constexpr, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr, BITS: tl.constexpr, PLANES: tl.constexpr, CODEBOOK: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The grid is (outputs, tiles of visits): neighbours read the same inputs."""
    experts = tl.arange(0, PADDED_EXPERTS)
    low = tl.load(starts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(tl.load(starts + experts + 1, experts < EXPERTS, 0) - low, ROWS)
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(1)
    expert = tl.sum(earlier.to(tl.int64), 0)
    if expert >= EXPERTS:
        return
    own_tile = tl.program_id(1) - tl.sum(tl.where(earlier, tiles, 0), 0)
    at = tl.load(starts + expert) + own_tile * ROWS + tl.arange(0, ROWS)
    used = at < tl.load(starts + expert + 1)
    visit = tl.load(visits + at, used, 0)[None, :]
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    row = expert * outputs + tl.minimum(output, outputs - 1)
    sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for first in range(0, INPUTS, DEPTH):
        k = first + tl.arange(0, DEPTH)
        if BITS == 0:
            part = tl.load(weights + row[:, None] * INPUTS + k[None, :], k[None, :] < INPUTS, 0)
        else:
            part = unpacked(weights, factors, row, first, INPUTS, BITS, PLANES, CODEBOOK, DEPTH)
        inputs = tl.load(x + visit // VISITS_A_ROW * INPUTS + k[:, None], k[:, None] < INPUTS, 0)
        sums = tl.dot(part.to(inputs.dtype), inputs, sums, input_precision="ieee")
    stored = used[None, :] & (output[:, None] < outputs)
    tl.store(y + visit * outputs + output[:, None], sums.to(y.dtype.element_ty), stored)
