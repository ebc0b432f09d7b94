"""Integer weights, which stay packed, beside whatever floating-point ones a checkpoint has."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from affix.engine.errors import ModelError
from affix.engine.kernels import structs
from affix.engine.kernels.library import Library
from affix.engine.models import ops
from affix.engine.models.formats.block_panels import NativeBlockLinear, NativeChain, Panels
from affix.engine.models.formats.blocks import Blocks, rounded, row_slices, stack
from affix.engine.models.formats.interface import (
    Activated,
    GroupedLinear,
    Table,
    TensorSource,
    WeightFormat,
    runs_triton,
)
from affix.engine.models.formats.packed import Arena
from affix.engine.models.spec import Activation

BlockSource = Callable[[str, int, int], Blocks | None]
"""Gives a module's [rows, columns] on the CPU, if it is stored in integers."""


@dataclass(slots=True)
class Parts:
    """A matrix, as stretches of rows that each have one format."""

    stretches: list[Blocks | Tensor]
    table: "_BlockTable | None" = None
    """If it is an embedding. A head that is tied to it multiplies the same memory."""


class IntegerFormat(WeightFormat[Parts]):
    def __init__(
        self,
        floats: WeightFormat[Any],
        stored: BlockSource | None,
        rounding: int | None,
        device: torch.device,
        dtype: torch.dtype,
        library: Library | None,
    ) -> None:
        """Floating-point matrices are rounded to `rounding` bits, or else left to `floats`."""
        self._floats, self._stored, self._rounding = floats, stored, rounding
        self._device, self._dtype, self._library = device, dtype, library
        self._arena = Arena()

    def load(
        self, source: TensorSource, module: str, rows: int, columns: int, transposed: bool = False
    ) -> Parts:
        blocks = self._stored(module, rows, columns) if self._stored else None
        if blocks is None:
            matrix = self._floats.load(source, module, rows, columns, transposed)
            if not self._rounding:
                return Parts([matrix])
            blocks = rounded(matrix, self._rounding)
        if not blocks.factors.isfinite().all():
            raise ModelError(f"{module} has scales that aren't finite in float16; is it damaged?")
        return Parts([blocks])

    def fuse(self, parts: Sequence[Parts], order: Tensor | None = None) -> Parts:
        groups: list[list[Any]] = []
        for stretch in (stretch for part in parts for stretch in part.stretches):
            if groups and _alike(groups[-1][0], stretch):
                groups[-1].append(stretch)
            else:
                groups.append([stretch])
        fused = [stack(own) if isinstance(own[0], Blocks) else torch.cat(own) for own in groups]
        if order is None:
            return Parts(fused)
        taken: list[Blocks | Tensor] = []
        for whole in fused:
            rows = _rows(whole)
            own, order = order[order < rows], order[order >= rows] - rows
            taken.append(whole.take(own) if isinstance(whole, Blocks) else whole[own])
        return Parts(taken)

    def columns(self, matrix: Parts, part: range) -> tuple[Parts, Tensor | None]:
        [whole] = matrix.stretches
        if not isinstance(whole, Blocks):
            return Parts([self._floats.columns(whole, part)[0]]), None
        inputs = None if whole.order is None else whole.order[part.start : part.stop]
        return Parts([whole.columns(part)]), inputs

    def linear(
        self, matrix: Parts, bias: Tensor | None, activation: Activation | None, gated: bool
    ) -> Activated:
        stretches = matrix.stretches
        blocks = [stretch for stretch in stretches if isinstance(stretch, Blocks)]
        if not blocks:
            return self._floats.linear(stretches[0], bias, activation, gated)
        if (library := self._library) and activation in structs.ACTIVATIONS:
            if len(stretches) == 1:
                laid_out = Panels(blocks[0], gated, library.lanes, self._arena)
                if matrix.table:
                    matrix.table.rows = laid_out
                # Rounding would magnify the last-bit differences between batches and cache states.
                rounds_inputs = self._dtype != torch.float32
                return NativeBlockLinear(laid_out, bias, activation, library, rounds_inputs)
            if not gated:
                rows = list(map(_rows, stretches))
                biases = [None] * len(rows) if bias is None else torch.split(bias, rows)
                pairs = zip(stretches, biases, strict=True)
                links = [
                    self.linear(Parts([own]), added, activation, False) for own, added in pairs
                ]
                return NativeChain(links, library)
        if len(stretches) == 1 and not self._library:
            placed = matrix.table.rows if matrix.table else None
            on_device = placed if isinstance(placed, Blocks) else blocks[0]
            products: list[Callable[[Tensor], Tensor]] = [_product(on_device.to(self._device))]
        else:
            products = [self.linear(Parts([own]), None, None, False) for own in stretches]
        return _SideBySide(products, bias, activation, gated)

    def embedding(self, matrix: Parts) -> Table:
        [whole] = matrix.stretches
        if not isinstance(whole, Blocks):
            return self._floats.embedding(whole)
        matrix.table = _BlockTable(whole.to(self._device), self._device, self._dtype)
        return matrix.table

    def grouped(
        self, matrices: Iterable[Parts], activation: Activation | None, gated: bool
    ) -> GroupedLinear:
        if not runs_triton(self._device):
            return super().grouped(matrices, activation, gated)
        from affix.engine.models.formats.grouped_triton import TritonGrouped

        listed = list(matrices)
        whole, *unlike = self.fuse(listed).stretches
        if unlike or (isinstance(whole, Blocks) and whole.order is not None):
            return super().grouped(listed, activation, gated)
        return TritonGrouped(whole.to(self._device), _rows(whole) // len(listed), activation, gated)

    def of_floats(self, weights: Tensor) -> Parts:
        return Parts([self._floats.of_floats(weights)])

    def rounding_to(self, bits: int | None) -> "IntegerFormat":
        other = copy(self)
        other._rounding = bits
        return other


@dataclass(slots=True)
class _BlockTable:
    rows: Panels | Blocks
    device: torch.device
    dtype: torch.dtype

    def __getitem__(self, indices: Tensor) -> Tensor:
        return self.rows.take(indices).widened().to(self.dtype).contiguous()


@dataclass(slots=True)
class _SideBySide:
    products: Sequence[Callable[[Tensor], Tensor]]
    bias: Tensor | None
    activation: Activation | None
    gated: bool
    struct = None

    def __call__(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        results = [product(x) for product in self.products]
        y = results[0] if len(results) == 1 else torch.cat(results, 1)
        y = y if self.bias is None else y + self.bias
        return ops.activate(y, self.activation, self.gated, added)


def _rows(stretch: Blocks | Tensor) -> int:
    return stretch.rows if isinstance(stretch, Blocks) else len(stretch)


def _alike(first: Blocks | Tensor, second: Blocks | Tensor) -> bool:
    if isinstance(first, Blocks) and isinstance(second, Blocks):
        return first.stacks_with(second)
    return isinstance(first, Tensor) and isinstance(second, Tensor)


def _product(blocks: Blocks) -> Callable[[Tensor], Tensor]:
    if blocks.words.is_cuda:
        from affix.engine.models.formats.block_triton import triton_product

        return lambda x: triton_product(x, blocks)

    def in_torch(x: Tensor) -> Tensor:
        wide, slices = x.float(), row_slices(blocks.rows, blocks.inputs)
        results = [functional.linear(wide, blocks.take(rows).widened()) for rows in slices]
        return torch.cat(results, 1).to(x.dtype)

    return in_torch
