"""Random integer weights."""

from dataclasses import replace

import torch
from gguf.quants import IQ4_NL

from affix.engine.models.formats.blocks import IQ4, Blocks

KINDS = [(4, False), (4, True), (5, False), (5, True), (6, False), (8, False), (8, True)]
KINDS += [(2, True), (3, False), ("MXFP4", False), ("IQ4", False)]


def random_blocks(rows, inputs, bits, offsets, shuffled=False):
    """Also gives their float64 values, worked out from the codes before they were packed."""
    if bits == "MXFP4":
        blocks, weights = _mxfp4(rows, inputs)
    elif bits == "IQ4":
        blocks, weights = _iq4(rows, inputs)
    else:
        blocks, weights = _integers(rows, inputs, bits, offsets)
    if not shuffled:
        return blocks, weights
    order = torch.randperm(inputs, generator=torch.Generator().manual_seed(rows))
    return replace(blocks, order=order), torch.empty_like(weights).index_copy_(1, order, weights)


def _mxfp4(rows, inputs):
    generator = torch.Generator().manual_seed(rows)
    codes = torch.randint(16, (rows, inputs), generator=generator, dtype=torch.uint8)
    exponents = torch.randint(121, 127, (rows, -(-inputs // 32)), generator=generator)
    sign, power, half = (part.double() for part in (codes >> 3, codes >> 1 & 3, codes & 1))
    numbers = (1 - 2 * sign) * torch.where(power > 0, 2**power * (2 + half) / 4, half / 2)
    scales = 2 ** (exponents.double() - 127).repeat_interleave(32, 1)[:, :inputs]
    return Blocks.of_mxfp4(codes, exponents.to(torch.uint8)), numbers * scales


def _iq4(rows, inputs):
    generator = torch.Generator().manual_seed(rows)
    codes = torch.randint(16, (rows, inputs), generator=generator, dtype=torch.uint8)
    scales = (torch.randn(rows, -(-inputs // 32), generator=generator) / 256).half()
    numbers = torch.tensor(IQ4_NL.kvalues).double()[codes.int()]
    weights = numbers * scales.repeat_interleave(32, 1)[:, :inputs]
    return replace(Blocks.of_codes(codes, 4, scales), codebook=IQ4), weights


def _integers(rows, inputs, bits, offsets):
    generator = torch.Generator().manual_seed(rows + bits)
    group, count = 16 if bits in (2, 3, 6) else 32, -(-inputs // 32)
    codes = torch.randint(1 << bits, (rows, inputs), generator=generator, dtype=torch.uint8)
    scales = (torch.randn(rows, count * 32 // group, generator=generator) / (1 << bits)).half()
    added = torch.randn(scales.shape, generator=generator).half() if offsets else None
    weights = (codes.double() - (1 << bits - 1)) * scales.repeat_interleave(group, 1)[:, :inputs]
    if offsets:
        weights += added.repeat_interleave(group, 1)[:, :inputs]
    return Blocks.of_codes(codes, bits, scales, added), weights
