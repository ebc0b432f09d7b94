"""The device tier: which pages hold what, who is reading them, and what to evict."""

import time
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, cast

from affix.kvstore.entries import ANY_SOURCE, CacheEntry, deleted_with
from affix.kvstore.pins import Pins
from affix.policies import make_policy
from affix.policies.cache import Cache, Entry


class PageAllocator:
    """Hands pages out in long runs.

    Attention reads consecutive slots in place, so free pages are kept as merged extents, and an
    allocation is split only when no single extent can hold it.
    """

    def __init__(self, pages: int, page_size: int, first: int = 0) -> None:
        self.pages = pages
        self.page_size = page_size
        self.free = 0
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._by_length: list[tuple[int, int]] = []
        self._add(first, first + pages)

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


Origin = Literal["host", "disk", "computed"]
# Pins may not take the whole pool, or no request could run.
PINNABLE_SHARE = 0.75


@dataclass(eq=False)
class CachedBlock:
    item: CacheEntry
    pages: list[int]
    origin: Origin
    ready_at: int | None = None
    """When its pages were filled, on the cache's clock."""
    doomed: bool = False
    """It leaves as soon as nothing holds it."""
    device_only: bool = False
    """It never goes to the lower tiers."""
    used_at: float = field(default_factory=time.time)


class DeviceCache:
    """Shares a pool between cache entries, which are counted references, and private pages."""

    def __init__(
        self,
        allocator: PageAllocator,
        bytes_per_token: int,
        eviction: str,
        *,
        leaves_first: bool = True,
    ) -> None:
        self.allocator = allocator
        self.blocks: dict[bytes, CachedBlock] = {}
        self.contents: dict[bytes, CacheEntry] = {}
        """The blocks whose pages are filled."""
        self.version = 0
        """Changes whenever the contents do."""
        self.on_evict: Callable[[CachedBlock], None] = lambda block: None
        """Called while an evicted entry's pages still hold its KV."""
        self.accounts = Cache(
            allocator.pages,
            make_policy(eviction, allocator.pages),
            self._evicted,
            leaves_first=leaves_first,
            name=eviction,
        )
        self._clock = 0
        self._deletions: dict[tuple[str, str], float] = {}
        """When each tenant's id was deleted, for the requests that were under way then."""
        self.page_bytes = allocator.page_size * bytes_per_token
        self._pins = Pins(int(allocator.pages * PINNABLE_SHARE) * self.page_bytes, "device")

    def now(self) -> int:
        self._clock += 1
        return self._clock

    def entry(self, item: CacheEntry) -> Entry:
        pages = self.allocator.pages_for(item.tokens)
        return Entry(item.key, pages, float(item.cost or item.tokens), item.parent, item.union)

    def room_for(self, items: Sequence[CacheEntry], private_pages: int) -> bool:
        """Whether all the items could be held at once, beside that many new private pages."""
        accounts = self.accounts
        unprotected = sum(
            self.allocator.pages_for(item.tokens)
            for item in items
            if not (accounts.in_use(item.key) or accounts.is_pinned(item.key))
        )
        return unprotected + private_pages <= accounts.available

    def allocate(self, count: int, *, after: int | None = None, headroom: int = 0) -> list[int]:
        """Private pages, evicting for them. There must be room."""
        if not self.accounts.reserve(count):
            raise MemoryError(f"{count} pages wanted, {self.accounts.available} available")
        return self.allocator.allocate(count, after=after, headroom=headroom)

    def free(self, pages: Sequence[int]) -> None:
        self.allocator.release(pages)
        self.accounts.unreserve(len(pages))

    def adopt(self, item: CacheEntry, pages: list[int], origin: Origin) -> CachedBlock:
        """Turns private pages into an entry, not yet filled, that the caller holds."""
        self.accounts.unreserve(len(pages))
        self.accounts.admit(self.entry(item), held=True)
        block = self.blocks[item.key] = CachedBlock(item, pages, origin)
        return block

    def filled(self, block: CachedBlock) -> None:
        block.ready_at = self.now()
        self.contents[block.item.key] = block.item
        self.version += 1
        if block.item.key in self._pins:
            self.accounts.pin(block.item.key)

    def hold(self, block: CachedBlock) -> None:
        self.accounts.acquire(block.item.key)

    def release(self, block: CachedBlock) -> None:
        self.accounts.release(block.item.key)
        block.used_at = time.time()
        abandoned = block.ready_at is None and not self.accounts.in_use(block.item.key)
        if block.doomed or abandoned:
            self.discard(block)

    def discard(self, block: CachedBlock) -> None:
        """Removes an entry now, or once its last holder lets go."""
        if self.accounts.in_use(block.item.key):
            block.doomed = True
        else:
            self.accounts.remove(block.item.key)
            self._forget(block)

    def drop(self, ids: Collection[str], tenant: str) -> None:
        """Discards the KV of spans or responses, with all that is downstream."""
        self._deletions |= dict.fromkeys(((tenant, id) for id in (*ids, ANY_SOURCE)), time.time())
        deleted = deleted_with(ids, tenant)
        for block in [each for each in self.blocks.values() if deleted(each.item)]:
            self.discard(block)

    def deleted_since(self, moment: float, ids: Iterable[str], tenant: str) -> bool:
        if self._deletions.get((tenant, ANY_SOURCE), 0) <= moment:
            return False
        return any(self._deletions.get((tenant, id), 0) > moment for id in ids)

    def expire(self, unused_since: float, oldest_request: float) -> None:
        """Discards idle KV of undeclared text, and forgets deletions that no request predates."""
        self._deletions = {id: at for id, at in self._deletions.items() if at > oldest_request}
        for block in list(self.blocks.values()):
            stale = block.used_at < unused_since and block.item.expires
            if stale and not self.accounts.is_protected(block.item.key):
                self.discard(block)

    def pin(self, owner: str, items: Collection[CacheEntry]) -> None:
        """Makes these the owner's pins. One that isn't here yet is pinned when it arrives."""
        sizes = {item.key: self.entry(item).size * self.page_bytes for item in items}
        for key in self._pins.set(owner, sizes):
            if key in self.contents:
                (self.accounts.pin if key in self._pins else self.accounts.unpin)(key)

    def pin_owners(self) -> set[str]:
        return set(self._pins.owners)

    def idle_pinned_pages(self) -> int:
        return sum(
            len(self.blocks[key].pages)
            for key in self._pins
            if self.accounts.is_pinned(key) and not self.accounts.in_use(key)
        )

    def _evicted(self, entry: Entry) -> None:
        block = self.blocks[cast(bytes, entry.key)]
        self.on_evict(block)
        self._forget(block)

    def _forget(self, block: CachedBlock) -> None:
        del self.blocks[block.item.key]
        self.contents.pop(block.item.key, None)
        self.allocator.release(block.pages)
        self.version += 1
