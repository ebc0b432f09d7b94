"""The device's KV memory, handed out as pages in long runs."""

import mmap
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from affix.kvstore.shape import KVShape


class PagePool:
    """Owns the KV tensor and knows which pages are free.

    Attention reads consecutive slots in place, so the pool keeps free pages as merged extents and
    splits an allocation only when no single extent can hold it.
    """

    def __init__(
        self,
        shape: KVShape,
        pages: int,
        page_size: int,
        device: torch.device,
        scratch_pages: int = 0,
    ) -> None:
        """`scratch_pages` follow the others, and are never handed out."""
        self.shape = shape
        self.pages = pages
        self.page_size = page_size
        self.free = 0
        self.kv = _uncleared_kv(shape, (pages + scratch_pages) * page_size, device)
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._by_length: list[tuple[int, int]] = []
        self._add(0, pages)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def allocate(self, count: int, *, after: int | None = None, headroom: int = 0) -> list[int]:
        """Takes `count` free pages, going on from page `after` if its neighbour is free.

        `headroom` is how many more the owner may ask for: they stay free, but the pages are placed
        so that others tend not to take them.
        """
        if count > self.free:
            raise MemoryError(f"{count} pages wanted, {self.free} free")
        taken: list[int] = []
        if after is not None and after + 1 in self._end_of:
            taken += self._take(after + 1, count)
        while (missing := count - len(taken)) > 0:
            fit = bisect_left(self._by_length, (missing + headroom, 0))
            length, start = self._by_length[min(fit, len(self._by_length) - 1)]
            # From the extent's far end, since the owner of the page before it may still grow.
            taken += self._take(start, missing, skip=max(0, length - missing - headroom))
        return taken

    def release(self, pages: Sequence[int]) -> None:
        for start, count in page_runs(pages):
            end = start + count
            if start in self._start_of:
                start = self._start_of[start]
                self._remove(start)
            if end in self._end_of:
                end = self._remove(end)
            self._add(start, end)

    def slot_ranges(self, pages: Sequence[int], start: int, end: int) -> list[tuple[int, int]]:
        """(first slot, length) of each run that holds tokens [start, end) of `pages`."""
        size = self.page_size
        skipped = start // size
        ranges = []
        token = skipped * size
        for page, count in page_runs(pages[skipped : self.pages_for(end)]):
            low, high = max(token, start), min(token + count * size, end)
            if high > low:
                ranges.append((page * size + low - token, high - low))
            token += count * size
        return ranges

    def _take(self, extent: int, count: int, skip: int = 0) -> range:
        end = self._remove(extent)
        taken = range(extent + skip, min(extent + skip + count, end))
        self._add(extent, taken.start)
        self._add(taken.stop, end)
        return taken

    def _add(self, start: int, end: int) -> None:
        if end > start:
            self._end_of[start] = end
            self._start_of[end] = start
            insort(self._by_length, (end - start, start))
            self.free += end - start

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_length[bisect_left(self._by_length, (end - start, start))]
        self.free -= end - start
        return end


def page_runs(pages: Sequence[int]) -> Iterator[tuple[int, int]]:
    """(first page, count) of each stretch of consecutive pages."""
    start = 0
    for index in range(1, len(pages) + 1):
        if index == len(pages) or pages[index] != pages[index - 1] + 1:
            yield pages[start], index - start
            start = index


def _uncleared_kv(shape: KVShape, slots: int, device: torch.device) -> torch.Tensor:
    """Only written slots are ever read, and what a CPU never touches takes no memory."""
    size = shape.layers, 2, shape.kv_heads, slots, shape.head_dim
    dtype = getattr(torch, shape.dtype)
    if device.type != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=dtype, device=device)
    # Decoding streams through the whole context at each step, and huge pages spare it TLB misses.
    region = mmap.mmap(-1, slots * shape.bytes_per_token, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=dtype).view(size)
