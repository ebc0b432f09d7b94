"""Linear layers whose weights are laid out once, at loading, for a CPU's inner loop."""

import mmap
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from affix.engine.kernels import structs
from affix.engine.kernels.library import Library
from affix.engine.models.ops import Linear

_ARENA_BYTES = 64 << 20


class Arena:
    """Memory in huge pages, where the system gives them: every weight is read at every step."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def copy(self, tensor: Tensor) -> Tensor:
        size = -(-tensor.nbytes // 128) * 128
        if size > len(self._free):
            region = mmap.mmap(-1, max(size, _ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(region, dtype=torch.uint8)
        taken, self._free = self._free[: tensor.nbytes], self._free[size:]
        return taken.view(tensor.dtype).view(tensor.shape).copy_(tensor)


class NativeLinear(Linear):
    """Sums in float32. Weights that bfloat16 holds exactly are stored in it."""

    def __init__(self, layer: Linear, library: Library, arena: Arena) -> None:
        outputs, inputs = layer.weight.shape
        weight, weight_format = _packed(layer, library)
        bias = layer.bias
        if bias is not None:
            bias = _panels(bias.float()[:, None], library.lanes, layer.gated).contiguous()
        super().__init__(arena.copy(weight), bias, layer.activation, layer.gated)
        self._library = library
        self.struct = structs.Linear(
            weight=structs.address(self.weight),
            bias=structs.address(self.bias),
            inputs=inputs,
            outputs=outputs // 2 if layer.gated else outputs,
            format=weight_format,
            activation=structs.ACTIVATIONS[layer.activation],
            gated=layer.gated,
        )

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.float().contiguous().view(len(x), self.struct.inputs)
        result = rows.new_empty(len(x), self.struct.outputs)
        product = structs.Product(self.struct, rows.data_ptr(), result.data_ptr(), len(x))
        self._library.call("affix_linear", product)
        return result.to(x.dtype)


class OneDnnLinear(Linear):
    """For processors with bfloat16 instructions. Check `onednn_packs` first."""

    def __init__(self, layer: Linear) -> None:
        weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight)
        super().__init__(weight, layer.bias, layer.activation, layer.gated)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.to(self.weight.dtype).contiguous()
        return self._activate(
            torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, "none", [], "")
        )


@cache
def onednn_packs(dtype: torch.dtype) -> bool:
    """The operators are private to torch, so they are tried before they are trusted."""
    layer = Linear(torch.arange(12, dtype=dtype).view(3, 4), torch.ones(3, dtype=dtype))
    x = torch.ones(2, 4, dtype=dtype)
    try:
        return torch.equal(OneDnnLinear(layer)(x), layer(x))
    except (AttributeError, RuntimeError, TypeError):
        return False


def _packed(layer: Linear, library: Library) -> tuple[Tensor, int]:
    """The weights in the order that native/tile.h reads them, and their format."""
    weight, lanes, halved = layer.weight, library.lanes, layer.weight.bfloat16()
    if library.paired and weight.dtype == halved.dtype:
        panels = _panels(pad(weight, (0, weight.shape[1] % 2)), lanes, layer.gated)
        return torch.unflatten(panels, 3, (-1, 2)).permute(0, 3, 1, 2, 4), structs.PAIRS
    if weight.dtype == halved.dtype or torch.equal(halved.float(), weight.float()):
        panels = _panels(halved, lanes, layer.gated).permute(0, 3, 2, 1)
    else:
        panels = _panels(weight.float(), lanes, layer.gated).permute(0, 3, 1, 2)
    return panels, structs.FORMATS[panels.dtype]


def _panels(matrix: Tensor, lanes: int, gated: bool) -> Tensor:
    """[panels, 2, lanes, inputs], padded with zeros. A gate shares a panel with what it scales."""
    if gated:
        halves = torch.unflatten(matrix, 0, (2, -1))
        halves = pad(halves, (0, 0, 0, -halves.shape[1] % lanes))
        return torch.unflatten(halves, 1, (-1, lanes)).transpose(0, 1)
    return torch.unflatten(pad(matrix, (0, 0, 0, -len(matrix) % (2 * lanes))), 0, (-1, 2, lanes))
