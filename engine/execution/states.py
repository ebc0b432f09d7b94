"""The recurrent states that are being computed on, and their copies in ordinary pages."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from affix.engine.execution.plan import SlotRanges, SpanEffect, StateCopy
from affix.engine.models.recurrent import mapped, matrices_in, transition_in
from affix.engine.models.spec import ModelSpec
from affix.kvstore.device.pool import KVPool
from affix.kvstore.shapes import RecurrentState


class StatePool:
    """What is stored is just bytes in as many tokens' slots as it fills, so any tier holds it."""

    def __init__(self, spec: ModelSpec, slots: int, pools: Sequence[KVPool]) -> None:
        self._sizes, self._pools = spec.recurrence, pools
        self.layers = {
            layer: pools[0].kv.new_empty((slots, cache.size), dtype=torch.float32)
            for layer, cache in enumerate(spec.caches)
            if isinstance(cache, RecurrentState)
        }
        """By layer, [state slots, size]."""

    def load(self, copy: StateCopy) -> None:
        if not copy.is_transition:
            self._read(self._states(copy.slot), copy.ranges, torch.float32)
        elif copy.ranges:
            self._read(self._transitions(copy.slot), copy.ranges, torch.float16)
        else:
            for state in self._states(copy.slot):
                state.zero_()
            for corner in self._transitions(copy.slot):
                corner.diagonal(0, 1, 2).fill_(1)

    def save(self, copy: StateCopy | SpanEffect) -> None:
        if isinstance(copy, SpanEffect):
            self._save_effect(copy)
        else:
            self._write(self._states(copy.slot), copy.ranges)

    def _save_effect(self, effect: SpanEffect) -> None:
        """The state makes up for the transition's rounding, so from its origin it stays exact."""
        sizes, spare = self._sizes, self._states(effect.transition.slot)
        assert sizes
        rounded = [each.half() for each in self._transitions(effect.transition.slot)]
        self._write(rounded, effect.transition.ranges)
        ends = self._states(effect.state.slot)
        if effect.origin:
            self._read(spare, effect.origin, torch.float32)
            for own, end, transition in zip(spare, ends, rounded, strict=True):
                left = mapped(transition.float(), own, sizes)
                matrices_in(own.copy_(end), sizes).sub_(left)
        self._write(spare if effect.origin else ends, effect.state.ranges)

    def _states(self, slot: int) -> list[Tensor]:
        return [states[slot] for states in self.layers.values()]

    def _transitions(self, slot: int) -> list[Tensor]:
        assert self._sizes
        return [transition_in(state, self._sizes) for state in self._states(slot)]

    def _write(self, tensors: Sequence[Tensor], ranges: SlotRanges) -> None:
        data, parts = self._buffer(tensors, ranges, tensors[0].dtype)
        for part, tensor in zip(parts, tensors, strict=True):
            part.copy_(tensor)
        for own, paged in self._pairs(data, ranges):
            paged.copy_(own)

    def _read(self, tensors: Sequence[Tensor], ranges: SlotRanges, stored: torch.dtype) -> None:
        data, parts = self._buffer(tensors, ranges, stored)
        for own, paged in self._pairs(data, ranges):
            own.copy_(paged)
        for part, tensor in zip(parts, tensors, strict=True):
            tensor.copy_(part)

    def _buffer(
        self, tensors: Sequence[Tensor], ranges: SlotRanges, stored: torch.dtype
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """As many bytes as those slots hold, and each layer's part of them."""
        token_bytes = sum(pool.shape.bytes_per_token for pool in self._pools)
        size = token_bytes * sum(length for _, length in ranges)
        data = self._pools[0].kv.new_empty(size, dtype=torch.uint8)
        used = len(tensors) * tensors[0].numel() * stored.itemsize
        data[used:] = 0  # Or the lower tiers would get whatever was there.
        return data, data[:used].view(stored).view(-1, *tensors[0].shape).unbind()

    def _pairs(self, data: Tensor, ranges: SlotRanges) -> Iterator[tuple[Tensor, Tensor]]:
        """Pieces of the bytes, each with its place in a pool. The ranges don't affect the order."""
        lengths = [length for _, length in ranges]
        shares = [pool.shape.bytes_per_token * sum(lengths) for pool in self._pools]
        for pool, share in zip(self._pools, torch.split(data, shares), strict=True):
            kv = pool.kv.view(torch.uint8)
            pieces = torch.split(share.view(*kv.shape[:3], -1, kv.shape[4]), lengths, 3)
            for piece, (first, length) in zip(pieces, ranges, strict=True):
                yield piece, kv[..., first : first + length, :]
