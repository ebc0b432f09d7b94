"""Integer weights laid out for the native kernels: see native/blocks.h."""

import ctypes
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from affix.engine.kernels import structs
from affix.engine.kernels.library import Library
from affix.engine.models.formats.blocks import Blocks
from affix.engine.models.formats.packed import Arena, multiply, panels
from affix.engine.models.spec import Activation


class Panels:
    def __init__(self, blocks: Blocks, gated: bool, lanes: int, arena: Arena) -> None:
        self.rows, self.inputs, self.order = blocks.rows, blocks.inputs, blocks.order
        self.bits, self.has_offsets, self.gated = blocks.bits, blocks.has_offsets, gated
        self.e2m1 = blocks.e2m1
        count, planes = blocks.factors.shape[1:]
        words = panels(blocks.words.flatten(1), lanes, gated)
        factors = panels(blocks.factors.flatten(1), lanes, gated)
        self.memory = arena.empty((len(words), count, 2 * self.bits + planes, lanes), torch.int32)
        codes, halves = self.memory.tensor_split([2 * self.bits], 2)
        # Views that are indexed [panel, vector, lane, block, word or plane].
        self._words = torch.unflatten(codes, 2, (2, -1)).permute(0, 2, 4, 1, 3)
        halves = torch.unflatten(halves.view(torch.float16), 3, (2, -1))
        self._factors = halves.permute(0, 3, 4, 1, 2)
        self._words.copy_(torch.unflatten(words, 3, (count, -1)))
        self._factors.copy_(torch.unflatten(factors, 3, (count, -1)))

    def take(self, rows: Tensor) -> Blocks:
        """Not for gated panels."""
        lanes = self.memory.shape[3]
        at = rows // (2 * lanes), rows // lanes % 2, rows % lanes
        return Blocks(self._words[at], self._factors[at], self.inputs, self.order, self.e2m1)


class NativeBlockLinear:
    """Several parts give their outputs side by side. Only a lone one may be gated."""

    def __init__(
        self,
        parts: Sequence[Panels],
        bias: Tensor | None,
        activation: Activation | None,
        library: Library,
        rounds_inputs: bool,
    ) -> None:
        self._library, self._parts = library, parts
        widths = [part.rows // 2 if part.gated else part.rows for part in parts]
        self._biases: list[Tensor | None] = [None] * len(parts)
        if bias is not None:
            columns = torch.split(bias.float()[:, None], [part.rows for part in parts])
            self._biases = [
                panels(own, library.lanes, parts[0].gated).contiguous() for own in columns
            ]
        self._structs = [
            structs.LinearStruct(
                weight=structs.address(part.memory),
                bias=structs.address(own_bias),
                order=structs.address(part.order),
                inputs=part.inputs,
                outputs=width,
                format=structs.ROUNDED_BLOCKS if rounds_inputs else structs.WIDENED_BLOCKS,
                activation=structs.ACTIVATIONS[activation],
                stride=sum(widths),
                bits=part.bits,
                offsets=part.has_offsets,
                e2m1=part.e2m1,
                gated=part.gated,
            )
            for part, own_bias, width in zip(parts, self._biases, widths, strict=True)
        ]
        for earlier, later in pairwise(self._structs):
            earlier.next = ctypes.addressof(later)
        self.struct = self._structs[0]

    def __call__(self, x: Tensor) -> Tensor:
        return multiply(self._library, self.struct, x)
