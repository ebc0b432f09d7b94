"""Random integer weights."""

from dataclasses import replace

import torch

from affix.engine.models.formats.blocks import Blocks

KINDS = [(4, False), (4, True), (5, False), (5, True), (6, False), (8, False), (8, True)]


def random_blocks(rows, inputs, bits, offsets, shuffled=False):
    """Also gives their float64 values, worked out from the codes before they were packed."""
    generator = torch.Generator().manual_seed(rows + bits)
    group, count = 16 if bits == 6 else 32, -(-inputs // 32)
    codes = torch.randint(1 << bits, (rows, inputs), generator=generator, dtype=torch.uint8)
    scales = (torch.randn(rows, count * 32 // group, generator=generator) / (1 << bits)).half()
    added = torch.randn(rows, count, generator=generator).half() if offsets else None
    weights = (codes.double() - (1 << bits - 1)) * scales.repeat_interleave(group, 1)[:, :inputs]
    if offsets:
        weights += added.repeat_interleave(32, 1)[:, :inputs]
    blocks = Blocks.of_codes(codes, bits, scales, added)
    if not shuffled:
        return blocks, weights
    order = torch.randperm(inputs, generator=generator)
    return replace(blocks, order=order), torch.empty_like(weights).index_copy_(1, order, weights)
