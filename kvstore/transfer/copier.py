"""Copies between the page pool and host memory."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, cycle
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from affix.kvstore.device.cache import PageTable
from affix.kvstore.device.pool import KVPool
from affix.kvstore.shapes import KVShape, stored_shape
from affix.kvstore.threads import WORKERS, spread
from affix.kvstore.tiers.block import Bytes, byte_dimensions, empty_bytes

STAGING_BYTES = 32 << 20

Loads = Sequence[tuple[Bytes, Sequence[int]]]
Slots = NDArray[np.int64]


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


def copier_for(*pools: KVPool) -> Copier:
    copiers = [DirectCopier(pool) if pool.kv.is_cpu else StagedCopier(pool) for pool in pools]
    return copiers[0] if len(copiers) == 1 else PackingCopier(copiers)


class PackingCopier:
    """For several pools, whose pages make one block: see `stored_shape`."""

    def __init__(self, copiers: Sequence[Copier]) -> None:
        self.shape = stored_shape([copier.shape for copier in copiers])
        self._copiers = copiers

    def read(self, pages: Sequence[int], tokens: int) -> Callable[[], Bytes]:
        return self._packed([copier.read(pages, tokens) for copier in self._copiers], tokens)

    def snapshot(self, pages: Sequence[int], tokens: int) -> Callable[[], Bytes]:
        return self._packed([copier.snapshot(pages, tokens) for copier in self._copiers], tokens)

    def write(self, loads: Loads) -> Callable[[], None]:
        def scatter() -> None:
            for write in writes:
                write()

        parts = [([*self._views(data)], pages) for data, pages in loads]
        writes = [
            copier.write([(views[index], pages) for views, pages in parts])
            for index, copier in enumerate(self._copiers)
        ]
        return scatter

    def _packed(self, reads: Sequence[Callable[[], Bytes]], tokens: int) -> Callable[[], Bytes]:
        def gather() -> Bytes:
            data = empty_bytes(self.shape, tokens)
            for view, read in zip(self._views(data), reads, strict=True):
                view[:] = read()
            return data

        return gather

    def _views(self, data: Bytes) -> Iterator[Bytes]:
        """Each pool's part of a block, in that pool's order of axes."""
        rows, start = data[0, 0, 0], 0
        for shape in (copier.shape for copier in self._copiers):
            own = rows[:, start : (start := start + shape.bytes_per_token)]
            yield np.moveaxis(
                own.reshape(len(rows), shape.layers, shape.parts, -1, shape.row_bytes), 0, 3
            )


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
        # Each piece is gathered only as its turn comes, on the side stream.
        pieces = self._pieces(pages, tokens)
        return self._download(lambda: map(self._gather, pieces), tokens)

    def snapshot(self, pages: Sequence[int], tokens: int) -> Callable[[], Bytes]:
        # Gathered on the engine's stream, so before whatever next writes to these pages.
        gathered = [self._gather(slots) for slots in self._pieces(pages, tokens)]
        return self._download(lambda: gathered, tokens)

    def write(self, loads: Loads) -> Callable[[], None]:
        def upload() -> None:
            slots = [self._slots(pages, data.shape[3]) for data, pages in loads]
            with self._up.after(ready), torch.inference_mode():
                targets = self._on_device(np.concatenate(slots))
                for parts in _in_pieces([data for data, _ in loads], self._piece):
                    starts = [0, *accumulate(part.shape[3] for part in parts)]
                    staged, sent = self._up.buffer(tokens := starts[-1])
                    _copy([*zip(np.split(staged.numpy(), starts[1:-1], 3), parts, strict=True)])
                    packed = staged.to(self._kv.device, non_blocking=True)
                    sent.record(self._up.stream)
                    _move(self._kv, targets[:tokens], packed, into_pool=True)
                    targets = targets[tokens:]

        ready = self._mark()
        return upload

    def _slots(self, pages: Sequence[int], tokens: int) -> Slots:
        size = self._pool.page_size
        return (np.array(pages, np.int64)[:, None] * size + np.arange(size)).ravel()[:tokens]

    def _pieces(self, pages: Sequence[int], tokens: int) -> list[Slots]:
        return np.split(self._slots(pages, tokens), range(self._piece, tokens, self._piece))

    def _on_device(self, slots: Slots) -> torch.Tensor:
        host = torch.from_numpy(slots)
        return (
            host.pin_memory().to(self._kv.device, non_blocking=True) if self._kv.is_cuda else host
        )

    def _gather(self, slots: Slots) -> torch.Tensor:
        packed = self._kv.new_empty(byte_dimensions(self.shape, len(slots)))
        _move(self._kv, self._on_device(slots), packed, into_pool=False)
        return packed

    def _download(
        self, pieces: Callable[[], Iterable[torch.Tensor]], tokens: int
    ) -> Callable[[], Bytes]:
        def download() -> Bytes:
            data, done = empty_bytes(self._pool.shape, tokens), 0
            with self._down.after(ready), torch.inference_mode():
                for piece in pieces():
                    staged, arrived = self._down.buffer(count := piece.shape[3])
                    staged.copy_(piece, non_blocking=True)
                    arrived.record(self._down.stream)
                    arrived.synchronize()
                    _copy([(data[..., done : done + count, :], staged.numpy())])
                    done += count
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


def _runs(pool: KVPool, pages: Sequence[int], tokens: int) -> Iterator[tuple[slice, slice]]:
    """Stretches of an item's tokens, each with the consecutive slots that hold it."""
    done = 0
    for slot, length in PageTable(pool.page_size, pages).slot_ranges(0, tokens):
        yield slice(done, done + length), slice(slot, slot + length)
        done += length


def _in_pieces(arrays: Iterable[Bytes], tokens: int) -> Iterator[list[Bytes]]:
    """Their tokens in order, this many at a time, so that small items travel together."""
    parts, room = [], tokens
    for data in arrays:
        while data.shape[3]:
            parts.append(part := data[..., :room, :])
            data, room = data[..., room:, :], room - part.shape[3]
            if not room:
                yield parts
                parts, room = [], tokens
    if parts:
        yield parts


def _move(kv: torch.Tensor, slots: torch.Tensor, packed: torch.Tensor, *, into_pool: bool) -> None:
    if kv.is_cuda:
        from affix.kvstore.transfer.slots_triton import move_slots

        move_slots(kv, slots, packed, into_pool=into_pool)
    elif into_pool:
        kv.index_copy_(3, slots, packed)
    else:
        torch.index_select(kv, 3, slots, out=packed)


def _copy(pairs: Sequence[tuple[Bytes, Bytes]]) -> None:
    """Copies each second array into the first, dividing the layers among the workers."""

    def copy_layers(layers: slice) -> None:
        for target, source in pairs:
            np.copyto(target[layers], source[layers])

    count = len(pairs[0][0]) if pairs else 0
    shares = [slice(count * n // WORKERS, count * (n + 1) // WORKERS) for n in range(WORKERS)]
    spread(copy_layers, shares, sum(source.size for _, source in pairs))
