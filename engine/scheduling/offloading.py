"""The engine's side of the host and disk tiers. Nothing here waits for them."""

import time
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from affix.engine.decoding.sequence import SequenceState
from affix.kvstore.device.cache import CachedBlock, DeviceCache
from affix.kvstore.entries import CacheEntry
from affix.kvstore.threads import allowance
from affix.kvstore.transfer.connector import Found, KVConnector, Writing, one_batch

Available = Callable[[bytes], bool]
WantedPrefix = Callable[[SequenceState, Available], Sequence[CacheEntry]]


class TierWriter:
    """Pages are held only while they are copied, never for the store."""

    def __init__(
        self, cache: DeviceCache, connector: KVConnector | None, wake: Callable[[], None]
    ) -> None:
        self.connector = connector
        self._cache = cache
        self._wake = wake
        cache.on_evict = self.spill
        self._unwritten: dict[CachedBlock, None] = {}
        self._batch: dict[CachedBlock, CacheEntry] = {}
        self._held: list[CachedBlock] = []
        self._writing: Writing | None = None

    @property
    def busy(self) -> bool:
        return bool(self._unwritten or self._writing)

    def write_through(self, span: CachedBlock) -> None:
        if self.connector and self._batch.get(span) is not span.item:
            self._unwritten[span] = None

    def writing(self, span: CachedBlock) -> bool:
        return span in self._unwritten or span in self._batch

    def spill(self, block: CachedBlock) -> None:
        """Offers the tiers a prefix page, or a span that is evicted before its turn came."""
        wanted = block in self._unwritten or not (block.item.is_span or block.device_only)
        self._unwritten.pop(block, None)
        if self.connector and wanted:
            self.connector.spill(self._chain(block))

    def poll(self) -> None:
        if self._writing and self._writing.copied.done():
            while self._held:
                self._cache.release(self._held.pop())
            if self._writing.stored.done():
                self._writing, self._batch = None, {}

    def start_batch(self) -> None:
        """One at a time, so that spans gather while the store is at work."""
        if self._writing or not self._unwritten or not self.connector:
            return
        cache = self._cache
        present = cache.blocks.get
        due = (
            span for span in self._unwritten if span.ready_at or present(span.item.key) is not span
        )
        if not (batch := one_batch(due, lambda span: len(span.pages) * cache.page_bytes)):
            return
        for span in batch:
            del self._unwritten[span]
            if cache.blocks.get(span.item.key) is span and not span.doomed:
                cache.hold(span)
                self._held.append(span)
        self._batch = {span: span.item for span in self._held}
        self._writing = self.connector.write_through([(s.item, s.pages) for s in self._held])
        for future in self._writing:
            future.add_done_callback(lambda _: self._wake())

    def _chain(self, last: CachedBlock) -> Iterator[tuple[CacheEntry, list[int]]]:
        """An entry, and then the pages before it, which will be evicted next."""
        block: CachedBlock | None = last
        while block and block.ready_at is not None and not block.doomed:
            yield replace(block.item, used_at=block.used_at), block.pages
            block = self._cache.blocks.get(block.item.parent or b"")


_COPY_SECONDS = 30.0


@dataclass
class _Search:
    asked: set[bytes] = field(default_factory=set)
    found: dict[bytes, Found] = field(default_factory=dict)
    pending: Future[dict[bytes, Found]] | None = None


class TierLoader:
    """Finds what a waiting sequence lacks, and holds pages while they are copied in."""

    def __init__(
        self, cache: DeviceCache, connector: KVConnector | None, wake: Callable[[], None]
    ) -> None:
        self._connector = connector
        self._cache = cache
        self._wake = wake
        self.writer = TierWriter(cache, connector, wake)
        self._searches: dict[SequenceState, _Search] = {}
        self._loads: dict[Future[bool], Sequence[CachedBlock]] = {}
        self._oldest_load: Future[bool] | None = None
        self._oldest_since = 0.0
        self._prefetches: dict[Future[dict[bytes, Found]], Sequence[CacheEntry]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._loads or self._prefetches or self.writer.busy)

    def search(
        self, sequence: SequenceState, wanted_prefix: WantedPrefix, seconds_per_token: float | None
    ) -> dict[bytes, Found] | None:
        """What the tiers have for a sequence, or None while they are being asked."""
        if not self._connector:
            return {}
        search = self._searches.setdefault(sequence, _Search())
        if search.pending:
            if not search.pending.done():
                return None
            search.found |= search.pending.result()
            search.pending = None

        def available(key: bytes) -> bool:
            return self.is_cached(key, search.found if key in search.asked else None)

        prefix = self._absent(wanted_prefix(sequence, available), search.asked)
        if prefix and not self._connector.might_hold(prefix[0].key):
            prefix = []
        excerpted = self.excerpted(sequence, ())
        spans = [item for item in sequence.arrangement.items if item.key not in excerpted]
        apart = self._absent([*spans, *sequence.kept_pages], search.asked)
        wanted = [item for item in apart if self._connector.might_hold(item.key)] + prefix
        if not wanted:
            return search.found
        search.asked.update(item.key for item in wanted)
        search.pending = self._watched(self._connector.fetch(wanted, seconds_per_token))
        return None

    def excerpted(self, sequence: SequenceState, found: Container[bytes]) -> set[bytes]:
        """The encodings that are off the device, and needn't come to it whole."""
        blocks = self._cache.blocks
        return {
            key
            for key, pages in sequence.excerpts.items()
            if key not in blocks
            if key in found or all(page.key in blocks for page in pages.values())
        }

    def is_cached(self, key: bytes, found: Container[bytes] | None = None) -> bool:
        """Whether the device has it, or else it is among what was `found`, or may yet be."""
        if block := self._cache.blocks.get(key):
            return not block.doomed
        if found is not None:
            return key in found
        return bool(self._connector and self._connector.might_hold(key))

    def end_search(self, sequence: SequenceState) -> None:
        self._searches.pop(sequence, None)

    def distrust(self, sequence: SequenceState, items: Sequence[CacheEntry]) -> None:
        """After a load that failed, the sequence computes these itself."""
        self._searches[sequence] = _Search(asked={item.key for item in items})

    def load(self, pairs: Sequence[tuple[Found, CachedBlock]]) -> None:
        if self._connector and pairs:
            copies = [(found, block.pages) for found, block in pairs]
            self._loads[self._watched(self._connector.restore(copies))] = [r for _, r in pairs]
            for _, block in pairs:
                self._cache.hold(block)

    def cancel_prefetches(self) -> None:
        self._prefetches.clear()

    def disconnect(self) -> None:
        self._connector = self.writer.connector = None

    def prefetch(self, items: Sequence[CacheEntry]) -> None:
        """Brings spans that may be wanted soon into pages that nothing is using."""
        if not self._connector or self._prefetches:
            return
        wanted, room = [], self._cache.allocator.free
        for item in self._absent(items, set()):
            pages = self._cache.allocator.pages_for(item.tokens)
            if pages <= room and self._connector.might_hold(item.key):
                wanted.append(item)
                room -= pages
        if wanted:
            self._prefetches[self._watched(self._connector.fetch(wanted, None))] = wanted

    def poll(self) -> set[CachedBlock]:
        """Settles finished transfers. Returns the entries whose load failed."""
        failed: set[CachedBlock] = set()
        for load in [load for load in self._loads if load.done()]:
            for block in self._loads.pop(load):
                if load.result():
                    self._cache.filled(block)
                else:
                    failed.add(block)
                self._cache.release(block)
        self._check_oldest_load()
        self.writer.poll()
        for fetch in [fetch for fetch in self._prefetches if fetch.done()]:
            self._load_into_idle_room(self._prefetches.pop(fetch), fetch.result())
        return failed

    def _check_oldest_load(self) -> None:
        """A stuck copy may yet write to its pages, so it can't be given up: the engine must end."""
        oldest = next(iter(self._loads), None)
        if oldest is not self._oldest_load:
            self._oldest_load, self._oldest_since = oldest, time.monotonic()
        elif oldest and (waited := time.monotonic() - self._oldest_since) > _COPY_SECONDS:
            size = sum(len(each.pages) for each in self._loads[oldest]) * self._cache.page_bytes
            if waited > allowance(_COPY_SECONDS, size):
                raise TimeoutError(f"a copy into the device cache has taken {waited:.0f} s")

    def _load_into_idle_room(self, items: Sequence[CacheEntry], found: dict[bytes, Found]) -> None:
        cache = self._cache
        for item in self._absent(items, set()):
            pages = cache.allocator.pages_for(item.tokens)
            if item.key in found and pages <= cache.allocator.free:
                stored = found[item.key].block.item
                block = cache.adopt(stored, cache.allocate(pages), found[item.key].tier)
                self.load([(found[item.key], block)])
                cache.release(block)

    def _absent(self, items: Sequence[CacheEntry], asked: set[bytes]) -> list[CacheEntry]:
        blocks = self._cache.blocks
        return [item for item in items if item.key not in blocks and item.key not in asked]

    def _watched(self, future: Future[Any]) -> Future[Any]:
        future.add_done_callback(lambda _: self._wake())
        return future
