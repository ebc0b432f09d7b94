"""Floating-point weights as checkpoints store them, multiplied by torch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional

from affix.engine.models import ops
from affix.engine.models.formats.interface import (
    Activated,
    GroupedLinear,
    TensorSource,
    WeightFormat,
    runs_triton,
)
from affix.engine.models.spec import Activation


@dataclass(slots=True)
class DenseLinear:
    weight: Tensor
    """[out, in]"""
    bias: Tensor | None = None
    activation: Activation | None = None
    gated: bool = False
    struct = None

    def __call__(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        product = functional.linear(x, self.weight, self.bias)
        return ops.activate(product, self.activation, self.gated, added)


class DenseFormat(WeightFormat[Tensor]):
    def load(
        self, source: TensorSource, module: str, rows: int, columns: int, transposed: bool = False
    ) -> Tensor:
        if transposed:
            return source(f"{module}.weight", (columns, rows)).T.contiguous()
        return source(f"{module}.weight", (rows, columns))

    def fuse(self, parts: Sequence[Tensor], order: Tensor | None = None) -> Tensor:
        fused = parts[0] if len(parts) == 1 else torch.cat(list(parts))
        return fused if order is None else fused[order]

    def columns(self, matrix: Tensor, part: range) -> tuple[Tensor, None]:
        return matrix[:, part.start : part.stop].contiguous(), None

    def linear(
        self, matrix: Tensor, bias: Tensor | None, activation: Activation | None, gated: bool
    ) -> Activated:
        return DenseLinear(matrix, bias, activation, gated)

    def embedding(self, matrix: Tensor) -> Tensor:
        return matrix

    def grouped(
        self, matrices: Iterable[Tensor], activation: Activation | None, gated: bool
    ) -> GroupedLinear:
        first = next(rest := iter(matrices))
        if not runs_triton(first.device):
            return super().grouped(chain([first], rest), activation, gated)
        from affix.engine.models.formats.grouped_triton import TritonGrouped

        return TritonGrouped(torch.cat([first, *rest]), len(first), activation, gated)


class OneDnnLinear(DenseLinear):
    """For processors with bfloat16 instructions. Check `onednn_packs` first."""

    def __init__(self, layer: DenseLinear) -> None:
        weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight)
        super().__init__(weight, layer.bias, layer.activation, layer.gated)

    def __call__(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        rows = x.to(self.weight.dtype).contiguous()
        product = torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, "none", [], "")
        return ops.activate(product, self.activation, self.gated, added)


class OneDnnFormat(DenseFormat):
    def linear(
        self, matrix: Tensor, bias: Tensor | None, activation: Activation | None, gated: bool
    ) -> Activated:
        return OneDnnLinear(DenseLinear(matrix, bias, activation, gated))


@cache
def onednn_packs(dtype: torch.dtype) -> bool:
    """The operators are private to torch, so they are tried before they are trusted."""
    layer = DenseLinear(torch.arange(12, dtype=dtype).view(3, 4), torch.ones(3, dtype=dtype))
    x = torch.ones(2, 4, dtype=dtype)
    try:
        return torch.equal(OneDnnLinear(layer)(x), layer(x))
    except (AttributeError, RuntimeError, TypeError):
        return False
