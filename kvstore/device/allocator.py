"""Which pages of the pool are free, and which a sequence has. Numbers only: no tensor."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator, Sequence


class PageAllocator:
    """Hands pages out in long runs.

    Attention reads consecutive slots in place, so free pages are kept as merged extents, and an
    allocation is split only when no single extent can hold it.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages = pages
        self.page_size = page_size
        self.free = 0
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


class PageTable:
    """One sequence's pages in order. Finding its slots costs as much as it has runs, not pages."""

    def __init__(self, page_size: int, pages: Iterable[int] = ()) -> None:
        self.page_size = page_size
        self._pages: list[int] = []
        self._run_starts: list[int] = []
        """The index of each page that doesn't follow the one before it."""
        self.extend(pages)

    def __len__(self) -> int:
        return len(self._pages)

    def __getitem__(self, index: int) -> int:
        return self._pages[index]

    def extend(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._pages or page != self._pages[-1] + 1:
                self._run_starts.append(len(self._pages))
            self._pages.append(page)

    def truncate(self, count: int) -> list[int]:
        """Keeps the first `count` pages, and returns the others."""
        removed = self._pages[count:]
        del self._pages[count:], self._run_starts[bisect_left(self._run_starts, count) :]
        return removed

    def slot_ranges(self, start: int, end: int) -> list[tuple[int, int]]:
        """(first slot, length) of each run that holds tokens [start, end)."""
        size, starts = self.page_size, self._run_starts
        if end > len(self) * size:
            raise ValueError(f"{len(self)} pages can't hold {end} tokens")
        ranges = []
        following = bisect_right(starts, start // size)
        while start < end:
            stop = min(end, starts[following] * size) if following < len(starts) else end
            ranges.append((self._pages[start // size] * size + start % size, stop - start))
            start, following = stop, following + 1
        return ranges


def page_runs(pages: Sequence[int]) -> Iterator[tuple[int, int]]:
    """(first page, count) of each stretch of consecutive pages."""
    start = 0
    for index in range(1, len(pages) + 1):
        if index == len(pages) or pages[index] != pages[index - 1] + 1:
            yield pages[start], index - start
            start = index
