"""Moves KV between an engine's pages and a store, on background threads."""

import logging
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import TypeVar

import torch

from affix.kvstore.device.pool import KVPool
from affix.kvstore.items import Item
from affix.kvstore.status import Place, StoreError
from affix.kvstore.tiers.block import Block, Bytes
from affix.kvstore.tiers.store import Store
from affix.kvstore.transfer.connector import Found
from affix.kvstore.transfer.copier import copier_for
from affix.kvstore.transfer.costs import LoadCosts

log = logging.getLogger(__name__)

# Spills wait in the device's spare memory, so their backlog is in proportion to the pool.
_BACKLOG_SHARE = 32
_LEAST_BACKLOG_BYTES = 256 << 20
_SPILLS_PER_PUT = 32

Result = TypeVar("Result")


class Transfers:
    """The `KVConnector` of one pool. Call it from the engine's thread."""

    def __init__(
        self,
        pool: KVPool,
        store: Store,
        backlog_bytes: int | None = None,
        *,
        always_load: bool = False,
    ) -> None:
        backlog_bytes = backlog_bytes or max(_LEAST_BACKLOG_BYTES, pool.kv.nbytes // _BACKLOG_SHARE)
        self.costs = LoadCosts()
        self._always_load = always_load
        self._shape = pool.shape
        self._store = store
        self._copier = copier_for(pool)
        self._fetchers = ThreadPoolExecutor(4, "affix-kv-fetch")
        self._restorer = ThreadPoolExecutor(1, "affix-kv-restore")
        self._writer = ThreadPoolExecutor(1, "affix-kv-write")
        self._lock = threading.Lock()
        self._backlog: OrderedDict[bytes, tuple[Item, Callable[[], Bytes]]] = OrderedDict()
        self._backlog_room = backlog_bytes
        self._backlog_bytes = backlog_bytes
        self._draining = False

    def might_hold(self, key: bytes) -> bool:
        return key in self._backlog or bool(self._store.places(key))

    def fetch(
        self, items: Sequence[Item], seconds_per_token: float | None
    ) -> Future[dict[bytes, Found]]:
        wanted = list(items)
        return _submit(self._fetchers, lambda: self._fetch(wanted, seconds_per_token), {})

    def restore(self, pairs: Sequence[tuple[Found, Sequence[int]]]) -> Future[bool]:
        def restore() -> bool:
            if not all(block.readable() for block in blocks):
                return False
            start = time.perf_counter()
            write()
            size = sum(block.size for block in blocks)
            self.costs.record("copy", size, time.perf_counter() - start)
            return True

        blocks = [found.block for found, _ in pairs]
        write = self._copier.write([(found.block.bytes(), list(pages)) for found, pages in pairs])
        return _submit(self._restorer, restore, False)

    def write_through(self, item: Item, pages: Sequence[int]) -> Future[None]:
        def write() -> None:
            if self._store.wants(item, self._size(item)):
                self._store.put([Block.of_bytes(item, self._shape, read())])

        read = self._copier.read(list(pages), item.tokens)
        return _submit(self._writer, write, None)

    def spill(self, item: Item, pages: Sequence[int]) -> None:
        size = self._size(item)
        if size > self._backlog_bytes or self.might_hold(item.key):
            return
        if not self._store.wants(item, size):
            return
        with self._lock:
            # A chain is evicted from its end, and is useless without its start: the oldest go.
            while size > self._backlog_room:
                self._dequeue(next(iter(self._backlog)))
        try:
            read = cache(self._copier.snapshot(pages, item.tokens))
        except (MemoryError, torch.OutOfMemoryError):
            return
        with self._lock:
            self._backlog[item.key] = item, read
            self._backlog_room -= size
            if not self._draining:
                self._draining = True
                _submit(self._writer, self._drain, None)

    def drop(self, span_ids: Sequence[str], tenant: str = "") -> Future[None]:
        """Removes spans from the store, after any write of them that is queued."""
        with self._lock:
            for item, _ in list(self._backlog.values()):
                if item.tenant == tenant and not set(item.span_ids).isdisjoint(span_ids):
                    self._dequeue(item.key)
        return _submit(self._writer, lambda: self._store.drop(span_ids, tenant), None)

    def flush(self) -> None:
        """Blocks until everything queued has been offered to the store."""
        self._writer.submit(int).result()
        while self._draining:
            self._writer.submit(int).result()

    def close(self) -> None:
        """Finishes what is queued. The store stays open."""
        with suppress(RuntimeError):  # Closed already.
            self.flush()
        for threads in (self._fetchers, self._restorer, self._writer):
            threads.shutdown()

    def _fetch(self, items: list[Item], seconds_per_token: float | None) -> dict[bytes, Found]:
        found = {
            item.key: Found("host", Block.of_bytes(item, self._shape, spilled[1]()))
            for item in items
            if (spilled := self._backlog.get(item.key))
        }
        untried = {item.key: self._store.places(item.key) for item in items}
        while True:
            items = _usable(items, lambda key: key in found or bool(untried[key]))
            by_place = defaultdict(list)
            for item in items:
                if item.key not in found:
                    by_place[untried[item.key].pop(0)].append(item)
            if not by_place:
                return {item.key: found[item.key] for item in items}
            for place, group in by_place.items():
                found.update(self._load(group, place, seconds_per_token))

    def _load(
        self, items: Sequence[Item], place: Place, seconds_per_token: float | None
    ) -> dict[bytes, Found]:
        if seconds_per_token is not None and not self._always_load:
            tokens = sum(item.tokens for item in items)
            size = tokens * self._shape.bytes_per_token
            if not self.costs.worth_loading(place, size, tokens * seconds_per_token):
                return {}
        start = time.perf_counter()
        try:
            blocks = self._store.load([item.key for item in items], place)
        except StoreError as error:
            log.warning("can't load from the %s tier: %s", place.tier, error)
            return {}
        found = {
            item.key: Found(place.tier, block)
            for item, block in zip(items, blocks, strict=True)
            if block and (block.shape, block.item.tokens) == (self._shape, item.tokens)
        }
        size = sum(each.block.size for each in found.values())
        self.costs.record(place.route, size, time.perf_counter() - start)
        return found

    def _drain(self) -> None:
        """Puts one batch, and queues the next behind any writes that are holding pages."""
        with self._lock:
            batch = list(islice(self._backlog.values(), _SPILLS_PER_PUT))
        try:
            self._store.put([Block.of_bytes(item, self._shape, read()) for item, read in batch])
        finally:
            with self._lock:
                for item, _ in batch:
                    self._dequeue(item.key)
                if self._backlog:
                    _submit(self._writer, self._drain, None)
                else:
                    self._draining = False

    def _dequeue(self, key: bytes) -> None:
        if spilled := self._backlog.pop(key, None):
            self._backlog_room += self._size(spilled[0])

    def _size(self, item: Item) -> int:
        return item.tokens * self._shape.bytes_per_token


def _usable(items: Iterable[Item], available: Callable[[bytes], bool]) -> list[Item]:
    """Without what isn't available, and without the prefix pages that follow such a page."""
    usable, broken = [], set()
    for item in items:
        if item.parent in broken or not available(item.key):
            broken.add(item.key)
        else:
            usable.append(item)
    return usable


def _submit(
    threads: ThreadPoolExecutor, work: Callable[[], Result], otherwise: Result
) -> Future[Result]:
    """Losing cached KV costs only time, so a failure is logged and gives `otherwise`."""

    def guarded() -> Result:
        try:
            return work()
        except StoreError as error:
            log.warning("a KV transfer failed: %s", error)
        except Exception:
            log.exception("a KV transfer failed")
        return otherwise

    return threads.submit(guarded)
