"""Sends KV to the lower tiers. Pages are held only while they are copied, never for the store."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from affix.kvstore.device.cache import DeviceCache, Resident
from affix.kvstore.items import Item
from affix.kvstore.transfer.connector import KVConnector, Writing, one_batch


class TierWriter:
    def __init__(
        self, cache: DeviceCache, connector: KVConnector | None, wake: Callable[[], None]
    ) -> None:
        self.connector = connector
        self._cache = cache
        self._wake = wake
        cache.on_evict = self.spill
        self._unwritten: dict[Resident, None] = {}
        self._batch: dict[Resident, Item] = {}
        self._held: list[Resident] = []
        self._writing: Writing | None = None

    @property
    def busy(self) -> bool:
        return bool(self._unwritten or self._writing)

    def write_through(self, span: Resident) -> None:
        if self.connector and self._batch.get(span) is not span.item:
            self._unwritten[span] = None

    def writing(self, span: Resident) -> bool:
        return span in self._unwritten or span in self._batch

    def spill(self, resident: Resident) -> None:
        """Offers the tiers a prefix page, or a span that is evicted before its turn came."""
        wanted = resident in self._unwritten or not (resident.item.is_span or resident.device_only)
        self._unwritten.pop(resident, None)
        if self.connector and wanted:
            self.connector.spill(self._chain(resident))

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
        present = cache.residents.get
        due = (
            span for span in self._unwritten if span.ready_at or present(span.item.key) is not span
        )
        if not (batch := one_batch(due, lambda span: len(span.pages) * cache.page_bytes)):
            return
        for span in batch:
            del self._unwritten[span]
            if cache.residents.get(span.item.key) is span and not span.doomed:
                cache.hold(span)
                self._held.append(span)
        self._batch = {span: span.item for span in self._held}
        self._writing = self.connector.write_through([(s.item, s.pages) for s in self._held])
        for future in self._writing:
            future.add_done_callback(lambda _: self._wake())

    def _chain(self, last: Resident) -> Iterator[tuple[Item, list[int]]]:
        """An entry, and then the pages before it, which will be evicted next."""
        resident: Resident | None = last
        while resident and resident.ready_at is not None and not resident.doomed:
            yield replace(resident.item, used_at=resident.used_at), resident.pages
            resident = self._cache.residents.get(resident.item.parent or b"")
