# Triton reads annotations as its own types, so only compile-time constants carry one.
# mypy: allow-incomplete-defs, allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls
"""All the experts' products in one launch. It never waits for the device, so it can be captured."""

from dataclasses import dataclass, field

import triton
import triton.language as tl
from torch import Tensor

from affix.engine.attention.triton.launch import Launch
from affix.engine.models import ops
from affix.engine.models.formats.block_triton import unpack_block
from affix.engine.models.formats.blocks import BLOCK, Blocks
from affix.engine.models.formats.grouped import Routes
from affix.engine.models.spec import Activation

_FEW_ROWS, _MANY_ROWS = 16, 64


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
        rows = _FEW_ROWS if visits <= _FEW_ROWS * experts else _MANY_ROWS
        blocks = weights if isinstance(weights, Blocks) else None
        narrow = blocks is not None or x.element_size() == 4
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
            "ROWS": rows,
            "OUTPUTS": (tile := BLOCK if narrow else 2 * BLOCK),
            "DEPTH": tile,
        }
        grid = (visits // rows + min(experts, visits), -(-self.outputs // tile))
        return Launch(multiply_grouped, grid, arguments, {"num_warps": 4, "num_stages": 3})


@triton.jit
def multiply_grouped(
    x, weights, factors, y, visits, starts, outputs,
    VISITS_A_ROW: tl.constexpr, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr, BITS: tl.constexpr, PLANES: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    STEPS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    experts = tl.arange(0, PADDED_EXPERTS)
    low = tl.load(starts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(tl.load(starts + experts + 1, experts < EXPERTS, 0) - low, ROWS)
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int64), 0)
    if expert >= EXPERTS:
        return
    own_tile = tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0), 0)
    at = tl.load(starts + expert) + own_tile * ROWS + tl.arange(0, ROWS)
    used = at < tl.load(starts + expert + 1)
    visit = tl.load(visits + at, used, 0)[:, None]
    output = (tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)).to(tl.int64)[None, :]
    weight_row = expert * outputs + tl.minimum(output, outputs - 1)
    sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
    for step in range(STEPS):
        k = step * DEPTH + tl.arange(0, DEPTH)
        if BITS == 0:
            part = tl.load(weights + weight_row * INPUTS + k[:, None], k[:, None] < INPUTS, 0)
        else:
            part = unpack_block(weights, factors, weight_row * STEPS + step, BITS, PLANES)
        inputs = tl.load(x + visit // VISITS_A_ROW * INPUTS + k[None, :], k[None, :] < INPUTS, 0)
        sums = tl.dot(inputs, part.to(inputs.dtype), sums, input_precision="ieee")
    stored = used[:, None] & (output < outputs)
    tl.store(y + visit * outputs + output, sums.to(y.dtype.element_ty), stored)
