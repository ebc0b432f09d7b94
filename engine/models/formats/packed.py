"""Floating-point weights laid out once, at loading, for the native kernels' inner loop."""

import math
import mmap
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from affix.engine.kernels import structs
from affix.engine.kernels.library import Library
from affix.engine.models import ops
from affix.engine.models.formats.dense import DenseFormat, DenseLinear
from affix.engine.models.formats.interface import Activated, Linear
from affix.engine.models.spec import Activation

_ARENA_BYTES = 64 << 20
_ACTIVATIONS: dict[int, Any] = {number: name for name, number in structs.ACTIVATIONS.items()}


class Arena:
    """Memory in huge pages, where the system gives them: every weight is read at every step."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        used = math.prod(shape) * dtype.itemsize
        size = -(-used // 128) * 128
        if size > len(self._free):
            region = mmap.mmap(-1, max(size, _ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                region.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(region, dtype=torch.uint8)
        taken, self._free = self._free[:used], self._free[size:]
        return taken.view(dtype).view(shape)


class NativeLinear:
    """Sums in float32. Weights that bfloat16 holds exactly are stored in it."""

    def __init__(self, layer: DenseLinear, library: Library, arena: Arena) -> None:
        rows, inputs = layer.weight.shape
        outputs = rows // 2 if layer.gated else rows
        weight, weight_format = _packed(layer, library)
        self.weight, self.bias = arena.empty(weight.shape, weight.dtype).copy_(weight), layer.bias
        if layer.bias is not None:
            column = layer.bias.float()[:, None]
            self.bias = panels(column, library.lanes, layer.gated).contiguous()
        self._library = library
        self.struct = structs.LinearStruct(
            weight=structs.address(self.weight),
            bias=structs.address(self.bias),
            inputs=inputs,
            outputs=outputs,
            stride=outputs,
            format=weight_format,
            activation=structs.ACTIVATIONS[layer.activation],
            gated=layer.gated,
        )

    def __call__(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        return multiply(self._library, self.struct, x, added)


def multiply(
    library: Library, layer: structs.LinearStruct, x: Tensor, added: Tensor | None = None
) -> Tensor:
    if added is not None:
        plain = _unactivated(library, layer, x)
        return ops.activate(plain, _ACTIVATIONS[layer.activation], bool(layer.gated), added)
    rows = x.float().contiguous().view(len(x), layer.inputs)
    result = rows.new_empty(len(x), layer.stride)
    product = structs.ProductStruct(layer, rows.data_ptr(), result.data_ptr(), len(x))
    library.call("affix_linear", product)
    return result.to(x.dtype)


def _unactivated(library: Library, layer: structs.LinearStruct, x: Tensor) -> Tensor:
    plain, lanes = structs.LinearStruct.from_buffer_copy(layer), library.lanes
    plain.activation = plain.gated = 0
    if not layer.gated:
        return multiply(library, plain, x)
    plain.outputs = plain.stride = 2 * lanes * -(-layer.outputs // lanes)
    halves = torch.unflatten(multiply(library, plain, x), 1, (-1, 2, lanes)).transpose(1, 2)
    return halves.flatten(2)[:, :, : layer.outputs].flatten(1)


class PackedFormat(DenseFormat):
    """Packs each matrix as it is read, so a model is never in memory twice."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._arena = Arena()

    def linear(
        self, matrix: Tensor, bias: Tensor | None, activation: Activation | None, gated: bool
    ) -> Activated:
        if activation not in structs.ACTIVATIONS:
            return _ActivatedInTorch(self.linear(matrix, bias, None, False), activation, gated)
        dense = DenseLinear(matrix, bias, activation, gated)
        return NativeLinear(dense, self._library, self._arena)


class TwinFormat(DenseFormat):
    """Two copies: a packed one for the fast path, and another format's for the Python pass."""

    def __init__(self, library: Library, other: DenseFormat) -> None:
        self._formats = PackedFormat(library), other

    def linear(
        self, matrix: Tensor, bias: Tensor | None, activation: Activation | None, gated: bool
    ) -> Activated:
        return _Twins(*(each.linear(matrix, bias, activation, gated) for each in self._formats))


@dataclass(slots=True)
class _ActivatedInTorch:
    product: Linear
    activation: Activation | None
    gated: bool
    struct = None

    def __call__(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        return ops.activate(self.product(x), self.activation, self.gated, added)


@dataclass(slots=True)
class _Twins:
    packed: Linear
    other: Activated

    @property
    def struct(self) -> structs.LinearStruct | None:
        return self.packed.struct

    def __call__(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        return self.other(x, added)


def _packed(layer: DenseLinear, library: Library) -> tuple[Tensor, int]:
    """The weights in the order that native/tile.h reads them, and their format."""
    weight, lanes, halved = layer.weight, library.lanes, layer.weight.bfloat16()
    if library.paired and weight.dtype == halved.dtype:
        ordered = panels(pad(weight, (0, weight.shape[1] % 2)), lanes, layer.gated)
        return torch.unflatten(ordered, 3, (-1, 2)).permute(0, 3, 1, 2, 4), structs.PAIRS
    if weight.dtype == halved.dtype or torch.equal(halved.float(), weight.float()):
        ordered = panels(halved, lanes, layer.gated).permute(0, 3, 2, 1)
    else:
        ordered = panels(weight.float(), lanes, layer.gated).permute(0, 3, 1, 2)
    return ordered, structs.FORMATS[ordered.dtype]


def panels(matrix: Tensor, lanes: int, gated: bool) -> Tensor:
    """[panels, 2, lanes, inputs], padded with zeros. A gate shares a panel with what it scales."""
    if gated:
        halves = torch.unflatten(matrix, 0, (2, -1))
        halves = pad(halves, (0, 0, 0, -halves.shape[1] % lanes))
        return torch.unflatten(halves, 1, (-1, lanes)).transpose(0, 1)
    return torch.unflatten(pad(matrix, (0, 0, 0, -len(matrix) % (2 * lanes))), 0, (-1, 2, lanes))
