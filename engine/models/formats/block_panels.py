"""Integer weights laid out for the native kernels: see native/blocks.h."""

import ctypes
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from affix.engine.kernels import structs
from affix.engine.kernels.library import Library
from affix.engine.models.formats.blocks import Blocks
from affix.engine.models.formats.interface import Linear
from affix.engine.models.formats.packed import Arena, multiply, panels
from affix.engine.models.spec import Activation


class Panels:
    def __init__(self, blocks: Blocks, gated: bool, lanes: int, arena: Arena) -> None:
        self.rows, self.inputs, self.order = blocks.rows, blocks.inputs, blocks.order
        self.bits, self.has_offsets, self.gated = blocks.bits, blocks.has_offsets, gated
        self.codebook = blocks.codebook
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
        return Blocks(self._words[at], self._factors[at], self.inputs, self.order, self.codebook)


class NativeBlockLinear:
    def __init__(
        self,
        weights: Panels,
        bias: Tensor | None,
        activation: Activation | None,
        library: Library,
        rounds_inputs: bool,
    ) -> None:
        self._library, self._weights, self._bias = library, weights, bias
        outputs = weights.rows // 2 if weights.gated else weights.rows
        if bias is not None:
            self._bias = panels(bias.float()[:, None], library.lanes, weights.gated).contiguous()
        self.struct = structs.LinearStruct(
            weight=structs.address(weights.memory),
            bias=structs.address(self._bias),
            order=structs.address(weights.order),
            inputs=weights.inputs,
            outputs=outputs,
            format=structs.ROUNDED_BLOCKS if rounds_inputs else structs.WIDENED_BLOCKS,
            activation=structs.ACTIVATIONS[activation],
            stride=outputs,
            bits=weights.bits,
            offsets=weights.has_offsets,
            codebook=weights.codebook,
            gated=weights.gated,
        )

    def __call__(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        return multiply(self._library, self.struct, x, added)


class NativeChain:
    """Native products of one input, whose outputs lie side by side."""

    def __init__(self, parts: Sequence[Linear], library: Library) -> None:
        self._library, self._parts = library, parts
        links = [part.struct for part in parts if part.struct]
        assert len(links) == len(parts)
        for link in links:
            link.stride = sum(each.outputs for each in links)
        for earlier, later in pairwise(links):
            earlier.next = ctypes.addressof(later)
        self.struct = links[0]

    def __call__(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        return multiply(self._library, self.struct, x, added)
