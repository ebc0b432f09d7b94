"""The engine's side of the host and disk tiers. Nothing here waits for them."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from affix.engine.decoding.sequence import SequenceState
from affix.engine.scheduling.writes import TierWriter
from affix.kvstore.deadline import allowance
from affix.kvstore.device.cache import DeviceCache, Resident
from affix.kvstore.items import Item
from affix.kvstore.transfer.connector import Found, KVConnector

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
        self._loads: dict[Future[bool], Sequence[Resident]] = {}
        self._oldest_load: Future[bool] | None = None
        self._oldest_since = 0.0
        self._prefetches: dict[Future[dict[bytes, Found]], Sequence[Item]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._loads or self._prefetches or self.writer.busy)

    def search(
        self, sequence: SequenceState, seconds_per_token: float | None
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
        prefix = self._absent(sequence.chain.reusable, search.asked)
        if prefix and not self._connector.might_hold(prefix[0].key):
            prefix = []
        spans = self._absent(sequence.arrangement.items, search.asked)
        wanted = [item for item in spans if self._connector.might_hold(item.key)] + prefix
        if not wanted:
            return search.found
        search.asked.update(item.key for item in wanted)
        search.pending = self._watched(self._connector.fetch(wanted, seconds_per_token))
        return None

    def end_search(self, sequence: SequenceState) -> None:
        self._searches.pop(sequence, None)

    def distrust(self, sequence: SequenceState, items: Sequence[Item]) -> None:
        """After a load that failed, the sequence computes these itself."""
        self._searches[sequence] = _Search(asked={item.key for item in items})

    def load(self, pairs: Sequence[tuple[Found, Resident]]) -> None:
        if self._connector and pairs:
            copies = [(found, resident.pages) for found, resident in pairs]
            self._loads[self._watched(self._connector.restore(copies))] = [r for _, r in pairs]
            for _, resident in pairs:
                self._cache.hold(resident)

    def cancel_prefetches(self) -> None:
        self._prefetches.clear()

    def disconnect(self) -> None:
        self._connector = self.writer.connector = None

    def prefetch(self, items: Sequence[Item]) -> None:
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

    def poll(self) -> set[Resident]:
        """Settles finished transfers. Returns the entries whose load failed."""
        failed: set[Resident] = set()
        for load in [load for load in self._loads if load.done()]:
            for resident in self._loads.pop(load):
                if load.result():
                    self._cache.filled(resident)
                else:
                    failed.add(resident)
                self._cache.release(resident)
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

    def _load_into_idle_room(self, items: Sequence[Item], found: dict[bytes, Found]) -> None:
        cache = self._cache
        for item in self._absent(items, set()):
            pages = cache.allocator.pages_for(item.tokens)
            if item.key in found and pages <= cache.allocator.free:
                stored = found[item.key].block.item
                resident = cache.adopt(stored, cache.allocate(pages), found[item.key].tier)
                self.load([(found[item.key], resident)])
                cache.release(resident)

    def _absent(self, items: Sequence[Item], asked: set[bytes]) -> list[Item]:
        residents = self._cache.residents
        return [item for item in items if item.key not in residents and item.key not in asked]

    def _watched(self, future: Future[Any]) -> Future[Any]:
        future.add_done_callback(lambda _: self._wake())
        return future
