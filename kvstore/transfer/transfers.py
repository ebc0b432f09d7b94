"""Moves KV between an engine's pages and a store, on background threads."""

import logging
import math
import statistics
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, islice
from typing import Literal, NamedTuple, TypeVar

import torch

from affix.kvstore.device.pool import KVPool
from affix.kvstore.entries import CacheEntry, deleted_with
from affix.kvstore.status import Place, StoreError, TierName
from affix.kvstore.threads import Deadline
from affix.kvstore.tiers.block import Block, Bytes, Keys
from affix.kvstore.tiers.files import unchanged
from affix.kvstore.tiers.store import Store
from affix.kvstore.transfer.connector import Found, Writing, one_batch
from affix.kvstore.transfer.copier import Copier, copier_for

Route = tuple[TierName, bool] | Literal["copy"]
"""From a tier, on another node or not, into this process; or from there into pages."""

PRIOR_BYTES_PER_SECOND: dict[Route, float] = {
    ("host", False): 100e9,
    ("disk", False): 2e9,
    ("host", True): 1e9,
    ("disk", True): 0.5e9,
    "copy": 8e9,
}
# A load overlaps other requests' steps, whereas computing holds them up. So a near tie loads.
MARGIN_SECONDS = 0.05
# A route that is avoided gets no new samples, so old ones must lapse.
SAMPLE_LIFE_SECONDS = 60.0
_SAMPLES = 9
_ENOUGH_SAMPLES = 3
_TELLING_BYTES = 4 << 20


class LoadCosts:
    """Whether loading KV is quicker than computing it again, from what recent loads took."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._samples: defaultdict[Route, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=_SAMPLES)
        )

    def record(self, route: Route, size: int, seconds: float) -> None:
        if not size:
            return
        # A small, quick load mostly shows the latency of a call: it can only lower an estimate.
        telling = size >= _TELLING_BYTES or seconds > MARGIN_SECONDS
        if not telling:
            seconds = min(seconds, self.seconds(route, size))
        with self._lock:
            self._samples[route].append((self._clock(), seconds / size))

    def seconds(self, route: Route, size: int) -> float:
        oldest = self._clock() - SAMPLE_LIFE_SECONDS
        with self._lock:
            rates = [rate for when, rate in self._samples[route] if when >= oldest]
        if len(rates) < _ENOUGH_SAMPLES:
            return size / PRIOR_BYTES_PER_SECOND[route]
        return size * statistics.median(rates)

    def worth_loading(self, place: Place, size: int, compute_seconds: float) -> bool:
        load_seconds = self.seconds(place.route, size) + self.seconds("copy", size)
        return load_seconds <= compute_seconds + MARGIN_SECONDS


class Spilled(NamedTuple):
    item: CacheEntry
    keys: Keys
    size: int
    read: Callable[[], Block]


class Backlog:
    """Evicted KV that is on its way to the store. Safe to use from several threads."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self._room = capacity
        self._queue: dict[bytes, Spilled] = {}
        self._by_key: dict[bytes, Spilled] = {}
        self._lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self._queue)

    def find(self, key: bytes) -> Spilled | None:
        return self._by_key.get(key)

    def make_room(self, size: int) -> None:
        """A chain is evicted from its end, and is useless without its start: the oldest go."""
        with self._lock:
            while size > self._room:
                self.remove(next(iter(self._queue.values())))

    def add(self, spilled: Spilled) -> None:
        with self._lock:
            self._queue[spilled.item.key] = spilled
            self._by_key.update(dict.fromkeys(spilled.keys, spilled))
            self._room -= spilled.size

    def oldest_first(self) -> list[Spilled]:
        with self._lock:
            return list(self._queue.values())

    def remove(self, spilled: Spilled) -> None:
        with self._lock:
            if self._queue.get(spilled.item.key) is spilled:
                del self._queue[spilled.item.key]
                self._room += spilled.size
                for key in spilled.keys:
                    del self._by_key[key]


log = logging.getLogger(__name__)

# Spills wait in the device's spare memory, so their backlog is in proportion to the pool.
_BACKLOG_SHARE = 32
_LEAST_BACKLOG_BYTES = 256 << 20
# A run is one object or file. It is evicted whole, so several must fit a tier.
_RUN_BYTES = 16 << 20
_RUN_PAGES = 64
_RUNS_PER_TIER = 4
# Longer than the stores' own deadlines, which know better what went wrong.
_LOAD_SECONDS = 8.0
_WRITE_SECONDS = 35.0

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
        copier: Copier | None = None,
    ) -> None:
        self.costs = LoadCosts()
        self._always_load = always_load
        self._store = store
        self._copier = copier or copier_for(pool)
        self._shape = self._copier.shape
        size = pool.pages * pool.page_size * self._shape.bytes_per_token
        backlog_bytes = backlog_bytes or max(_LEAST_BACKLOG_BYTES, size // _BACKLOG_SHARE)
        self._fetchers = ThreadPoolExecutor(4, "affix-kv-fetch")
        self._restorer = ThreadPoolExecutor(1, "affix-kv-restore")
        self._writer = ThreadPoolExecutor(1, "affix-kv-write")
        self._reader = ThreadPoolExecutor(1, "affix-kv-read")
        self._backlog = Backlog(backlog_bytes)
        self._lock = threading.Lock()
        self._draining = False
        self._drops: list[Future[None]] = []
        self._write_deadline = Deadline("the store", _WRITE_SECONDS)
        self._load_deadlines = cache(
            lambda place: Deadline(f"the {place.tier} tier", _LOAD_SECONDS)
        )

    def might_hold(self, key: bytes) -> bool:
        return bool(self._backlog.find(key) or self._store.places(key))

    def fetch(
        self, items: Sequence[CacheEntry], seconds_per_token: float | None
    ) -> Future[dict[bytes, Found]]:
        def fetch() -> dict[bytes, Found]:
            # Or it could bring back what has been deleted.
            dropping = wait(drops, _LOAD_SECONDS).not_done
            return {} if dropping else self._fetch(wanted, seconds_per_token)

        wanted, drops = list(items), self._drops
        return _submit(self._fetchers, fetch, {})

    def restore(self, pairs: Sequence[tuple[Found, Sequence[int]]]) -> Future[bool]:
        def restore() -> bool:
            if not all(block.readable() for block in blocks.values()):
                return False
            start = time.perf_counter()
            write()
            if not unchanged(blocks.values()):
                log.warning("a KV file changed while it was being loaded")
                return False
            size = sum(data.size for data, _ in loads)
            self.costs.record("copy", size, time.perf_counter() - start)
            return True

        blocks = {id(found.block): found.block for found, _ in pairs}
        write = self._copier.write(loads := _in_runs(pairs))
        return _submit(self._restorer, restore, False)

    def write_through(self, spans: Sequence[tuple[CacheEntry, Sequence[int]]]) -> Writing:
        def copy() -> list[Block]:
            return [
                Block.of_bytes(item, self._shape, read())
                for item, read in reads
                if dropping or self._store.wants(item, self._size(item))
            ]

        dropping = not all(drop.done() for drop in self._drops)  # What it has may be about to go.
        reads = [(item, self._copier.read(list(pages), item.tokens)) for item, pages in spans]
        copied = _submit(self._reader, copy, list[Block]())
        return Writing(copied, _submit(self._writer, lambda: self._put(copied.result()), None))

    def spill(self, chain: Iterable[tuple[CacheEntry, Sequence[int]]]) -> None:
        if not (run := self._run_of(chain)):
            return
        keys = tuple(item.key for item, _ in run)
        tokens = sum(item.tokens for item, _ in run)
        item = replace(run[-1][0], tokens=tokens, parent=run[0][0].parent)
        self._backlog.make_room(size := self._size(item))
        try:
            read = self._copier.snapshot([page for _, pages in run for page in pages], tokens)
        except (MemoryError, torch.OutOfMemoryError):
            return
        block = cache(lambda: Block.of_bytes(item, self._shape, read(), keys))
        self._backlog.add(Spilled(item, keys, size, block))
        with self._lock:
            if not self._draining:
                self._draining = True
                _submit(self._writer, self._drain, None)

    def drop(self, ids: Sequence[str], tenant: str = "") -> Future[None]:
        """Removes spans or responses from the store, after any write of them that is queued.

        Unlike the other futures, this one fails if the store does: the KV may still be there.
        """

        def drop() -> None:
            try:
                self._write_deadline.run(partial(self._store.drop, ids, tenant))
            except Exception:
                log.exception("KV couldn't be deleted from the store")
                raise

        deleted = deleted_with(ids, tenant)
        for spilled in self._backlog.oldest_first():
            if deleted(spilled.item):
                self._backlog.remove(spilled)
        self._drops = [self._writer.submit(drop)]  # The last ends last.
        return self._drops[0]

    def flush(self) -> None:
        """Blocks until everything queued has been offered to the store."""
        self._writer.submit(int).result()
        while self._draining:
            self._writer.submit(int).result()

    def close(self) -> None:
        """Finishes what is queued. The store stays open."""
        with suppress(RuntimeError):  # Closed already.
            self.flush()
        for threads in (self._fetchers, self._restorer, self._reader, self._writer):
            threads.shutdown()

    def _fetch(
        self, items: list[CacheEntry], seconds_per_token: float | None
    ) -> dict[bytes, Found]:
        found = {
            item.key: Found("host", spilled.read(), spilled.keys.index(item.key))
            for item in items
            if (spilled := self._backlog.find(item.key))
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
        self, items: Sequence[CacheEntry], place: Place, seconds_per_token: float | None
    ) -> dict[bytes, Found]:
        tokens = sum(item.tokens for item in items)
        size = tokens * self._shape.bytes_per_token
        compute_seconds = math.inf if seconds_per_token is None else tokens * seconds_per_token
        if not (self._always_load or self.costs.worth_loading(place, size, compute_seconds)):
            return {}
        load = partial(self._store.load, [item.key for item in items], place)
        start = time.perf_counter()
        try:
            blocks = self._load_deadlines(place).run(load, size)
        except StoreError as error:
            log.warning("can't load from the %s tier: %s", place.tier, error)
            return {}
        found = {
            item.key: Found(place.tier, block, block.keys.index(item.key))
            for item, block in zip(items, blocks, strict=True)
            if block and item.key in block.keys
            if (block.shape, block.tokens_per_key) == (self._shape, item.tokens)
        }
        size = sum(self._size(item) for item in items if item.key in found)
        self.costs.record(place.route, size, time.perf_counter() - start)
        return found

    def _run_of(
        self, chain: Iterable[tuple[CacheEntry, Sequence[int]]]
    ) -> list[tuple[CacheEntry, Sequence[int]]]:
        """As much of a chain as is worth storing together, in the prompt's order."""
        run: list[tuple[CacheEntry, Sequence[int]]] = []
        size = 0
        for item, pages in islice(chain, _RUN_PAGES):
            size += self._size(item)
            if size > self._backlog.capacity or (run and size > _RUN_BYTES):
                break
            room = _RUNS_PER_TIER * size if run else size
            elsewhere = any(place.node for place in self._store.places(item.key))
            if elsewhere or self._backlog.find(item.key) or not self._store.wants(item, room):
                break
            if run and (item.sources, item.retention) != (run[0][0].sources, run[0][0].retention):
                break  # A run is deleted whole.
            if run and item.tokens != run[0][0].tokens:
                break  # A state is stored alone.
            run.append((item, pages))
        return run[::-1]

    def _put(self, blocks: Sequence[Block]) -> None:
        if blocks:
            size = sum(block.size for block in blocks)
            self._write_deadline.run(partial(self._store.put, blocks), size)

    def _drain(self) -> None:
        """Puts one batch, and queues the next behind any other writes."""
        batch = one_batch(self._backlog.oldest_first(), lambda spilled: spilled.size)
        try:
            self._put([spilled.read() for spilled in batch])
        finally:
            for spilled in batch:
                self._backlog.remove(spilled)
            with self._lock:
                if self._backlog:
                    _submit(self._writer, self._drain, None)
                else:
                    self._draining = False

    def _size(self, item: CacheEntry) -> int:
        return item.tokens * self._shape.bytes_per_token


def _in_runs(pairs: Sequence[tuple[Found, Sequence[int]]]) -> list[tuple[Bytes, list[int]]]:
    """Joins the pages that follow each other in one block."""
    loads = []
    places = groupby(enumerate(pairs), lambda at: (id(at[1][0].block), at[1][0].index - at[0]))
    for _, group in places:
        run = [pair for _, pair in group]
        block, first = run[0][0].block, run[0][0].index
        size = run[0][0].page_size or block.tokens_per_key
        tokens = slice(first * size, (first + len(run)) * size)
        loads.append((block.bytes()[..., tokens, :], [page for _, pages in run for page in pages]))
    return loads


def _usable(items: Iterable[CacheEntry], available: Callable[[bytes], bool]) -> list[CacheEntry]:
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
