"""Copies between the page pool and host memory."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any, Protocol

import numpy as np
import torch

from affix.kvstore.device.allocator import PageTable
from affix.kvstore.device.pool import KVPool
from affix.kvstore.items import KVShape
from affix.kvstore.tiers.block import Bytes, byte_dimensions, empty_bytes
from affix.kvstore.workers import WORKERS, spread

STAGING_BYTES = 32 << 20

Loads = Sequence[tuple[Bytes, Sequence[int]]]


class Copier(Protocol):
    """Call each method on the engine's thread, and what it returns on any other.

    The copy is then ordered after the device work that the engine had queued.
    """

    shape: KVShape

    def read(self, pages: Sequence[int], tokens: int) -> Callable[[], Bytes]:
        """The pages must stay as they are until the copy has returned."""

    def snapshot(self, pages: Sequence[int], tokens: int) -> Callable[[], Bytes]:
        """The pages may be reused at once."""

    def write(self, loads: Loads) -> Callable[[], None]: ...


def copier_for(pool: KVPool) -> Copier:
    return DirectCopier(pool) if pool.kv.device.type == "cpu" else StagedCopier(pool)


class DirectCopier:
    """For a pool in host memory: one copy, straight between the block and its slots."""

    def __init__(self, pool: KVPool) -> None:
        self.shape, self._pool = pool.shape, pool
        self._kv = pool.kv.view(torch.uint8).numpy()

    def read(self, pages: Sequence[int], tokens: int) -> Callable[[], Bytes]:
        def gather() -> Bytes:
            data = empty_bytes(self._pool.shape, tokens)
            # On one thread, as nothing waits for it.
            for own, slots in _runs(self._pool, pages, tokens):
                data[..., own, :] = self._kv[..., slots, :]
            return data

        return gather

    def snapshot(self, pages: Sequence[int], tokens: int) -> Callable[[], Bytes]:
        data = self.read(pages, tokens)()
        return lambda: data

    def write(self, loads: Loads) -> Callable[[], None]:
        return lambda: _copy(
            [
                (self._kv[..., slots, :], data[..., own, :])
                for data, pages in loads
                for own, slots in _runs(self._pool, pages, data.shape[3])
            ]
        )


class StagedCopier:
    """For a pool on a GPU: through pinned buffers on side streams, one for each direction."""

    def __init__(self, pool: KVPool, staging_bytes: int = STAGING_BYTES) -> None:
        self.shape, self._pool = pool.shape, pool
        self._kv = pool.kv.view(torch.uint8)
        self._runtime: Any = torch.get_device_module(pool.kv.device)
        self._piece = max(1, staging_bytes // pool.shape.bytes_per_token)
        self._up = _Lane(pool, self._piece)
        self._down = _Lane(pool, self._piece)

    def read(self, pages: Sequence[int], tokens: int) -> Callable[[], Bytes]:
        runs = _runs(self._pool, pages, tokens, self._piece)
        return self._download([(own, self._kv[..., slots, :]) for own, slots in runs], tokens)

    def snapshot(self, pages: Sequence[int], tokens: int) -> Callable[[], Bytes]:
        # Cloned on the engine's stream, so before whatever next writes to these pages.
        runs = _runs(self._pool, pages, tokens, self._piece)
        pieces = [(own, self._kv[..., slots, :].clone()) for own, slots in runs]
        return self._download(pieces, tokens)

    def write(self, loads: Loads) -> Callable[[], None]:
        def upload() -> None:
            with self._up.after(ready), torch.inference_mode():
                for data, pages in loads:
                    for own, slots in _runs(self._pool, pages, data.shape[3], self._piece):
                        staged, sent = self._up.buffer(own.stop - own.start)
                        _copy([(staged.numpy(), data[..., own, :])])
                        self._kv[..., slots, :].copy_(staged, non_blocking=True)
                        sent.record(self._up.stream)

        ready = self._mark()
        return upload

    def _download(
        self, pieces: Sequence[tuple[slice, torch.Tensor]], tokens: int
    ) -> Callable[[], Bytes]:
        def download() -> Bytes:
            data = empty_bytes(self._pool.shape, tokens)
            with self._down.after(ready), torch.inference_mode():
                for own, piece in pieces:
                    staged, arrived = self._down.buffer(own.stop - own.start)
                    staged.copy_(piece, non_blocking=True)
                    arrived.record(self._down.stream)
                    arrived.synchronize()
                    data[..., own, :] = staged.numpy()
            return data

        ready = self._mark()
        return download

    def _mark(self) -> Any:
        event = self._runtime.Event()
        event.record(self._runtime.current_stream(self._kv.device))
        return event


class _Lane:
    """A side stream, and two pinned buffers so that one can be filled while the other is sent."""

    def __init__(self, pool: KVPool, tokens: int) -> None:
        device = pool.kv.device
        self._shape = pool.shape
        self._runtime: Any = torch.get_device_module(device)
        self._lock = threading.Lock()
        self.stream = self._runtime.Stream(device)
        size, pinned = tokens * pool.shape.bytes_per_token, device.type == "cuda"
        self._buffers = cycle(
            [
                (torch.empty(size, dtype=torch.uint8, pin_memory=pinned), self._runtime.Event())
                for _ in range(2)
            ]
        )

    @contextmanager
    def after(self, ready: Any) -> Iterator[None]:
        """Runs a block's work on the stream after `ready`, and waits until that work is done."""
        with self._lock, self._runtime.stream(self.stream):
            ready.wait(self.stream)
            try:
                yield
            finally:
                done = self._runtime.Event()
                done.record(self.stream)
                done.synchronize()

    def buffer(self, tokens: int) -> tuple[torch.Tensor, Any]:
        """A free buffer, and the event to record once the stream has finished with it."""
        buffer, last_use = next(self._buffers)
        last_use.synchronize()
        size = tokens * self._shape.bytes_per_token
        return buffer[:size].view(byte_dimensions(self._shape, tokens)), last_use


def _runs(
    pool: KVPool, pages: Sequence[int], tokens: int, longest: int | None = None
) -> Iterator[tuple[slice, slice]]:
    """Stretches of an item's tokens, each with the consecutive slots that hold it."""
    done = 0
    for slot, length in PageTable(pool.page_size, pages).slot_ranges(0, tokens):
        for start in range(0, length, longest or length):
            end = min(length, start + (longest or length))
            yield slice(done + start, done + end), slice(slot + start, slot + end)
        done += length


def _copy(pairs: Sequence[tuple[Bytes, Bytes]]) -> None:
    """Copies each second array into the first, dividing the layers among the workers."""

    def copy_layers(layers: slice) -> None:
        for target, source in pairs:
            np.copyto(target[layers], source[layers])

    count = len(pairs[0][0]) if pairs else 0
    shares = [slice(count * n // WORKERS, count * (n + 1) // WORKERS) for n in range(WORKERS)]
    spread(copy_layers, shares, sum(source.size for _, source in pairs))
