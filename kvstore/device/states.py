"""The recurrent states that are being computed on, and their copies in ordinary pages."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from affix.kvstore.device.pool import KVPool
from affix.kvstore.shapes import LayerCache, RecurrentState

SlotRanges = Sequence[tuple[int, int]]


class StatePool:
    """A stored state is just bytes in as many tokens' slots as it fills, so any tier holds it."""

    def __init__(self, caches: Sequence[LayerCache], slots: int, pools: Sequence[KVPool]) -> None:
        self._pools = pools
        self.layers = {
            layer: pools[0].kv.new_empty((slots, cache.size), dtype=torch.float32)
            for layer, cache in enumerate(caches)
            if isinstance(cache, RecurrentState)
        }
        """By layer, [state slots, size]."""

    def save(self, slot: int, ranges: SlotRanges) -> None:
        data, parts = self._buffer(ranges)
        for part, state in zip(parts, self.layers.values(), strict=True):
            part.copy_(state[slot])
        for own, paged in self._pairs(data, ranges):
            paged.copy_(own)

    def load(self, slot: int, ranges: SlotRanges) -> None:
        data, parts = self._buffer(ranges)
        for own, paged in self._pairs(data, ranges):
            own.copy_(paged)
        for part, state in zip(parts, self.layers.values(), strict=True):
            state[slot].copy_(part)

    def _buffer(self, ranges: SlotRanges) -> tuple[Tensor, Sequence[Tensor]]:
        """As many bytes as those slots hold, and each layer's part of them."""
        token_bytes = sum(pool.shape.bytes_per_token for pool in self._pools)
        size = token_bytes * sum(length for _, length in ranges)
        data = self._pools[0].kv.new_empty(size, dtype=torch.uint8)
        sizes = [state.shape[1] for state in self.layers.values()]
        data[4 * sum(sizes) :] = 0  # Or the lower tiers would get whatever was there.
        return data, torch.split(data[: 4 * sum(sizes)].view(torch.float32), sizes)

    def _pairs(self, data: Tensor, ranges: SlotRanges) -> Iterator[tuple[Tensor, Tensor]]:
        """Pieces of the bytes, each with its place in a pool. The ranges don't affect the order."""
        lengths = [length for _, length in ranges]
        shares = [pool.shape.bytes_per_token * sum(lengths) for pool in self._pools]
        for pool, share in zip(self._pools, torch.split(data, shares), strict=True):
            kv = pool.kv.view(torch.uint8)
            pieces = torch.split(share.view(*kv.shape[:3], -1, kv.shape[4]), lengths, 3)
            for piece, (first, length) in zip(pieces, ranges, strict=True):
                yield piece, kv[..., first : first + length, :]
