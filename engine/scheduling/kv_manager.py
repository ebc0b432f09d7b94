"""Gives jobs their pages: spans and prefixes from the cache, and private pages from the pool."""

from itertools import takewhile

import numpy as np

from affix.engine.decoding.context import Context
from affix.engine.decoding.passes import Pass
from affix.engine.decoding.sequence import Job
from affix.engine.requests.arrangement import encoding_offset
from affix.engine.requests.capacity import private_slots
from affix.engine.requests.layout import Shared
from affix.engine.scheduling.loads import Tiers
from affix.engine.status import EngineInfo
from affix.kvstore.device.cache import DeviceCache, Resident
from affix.kvstore.shape import Item
from affix.kvstore.transfer.transfers import Found

# How many pages of an answer are kept clear behind its prompt, so that it stays one run.
HEADROOM_PAGES = 32


class Supply:
    def __init__(self, cache: DeviceCache, tiers: Tiers, info: EngineInfo) -> None:
        self.encoders: dict[Resident, Pass] = {}
        """The spans being encoded. Each is encoded once, for all the jobs that hold it."""
        self._cache = cache
        self._pool = cache.pool
        self._tiers = tiers
        self._info = info

    def claim(self, job: Job, found: dict[bytes, Found], spare_pages: int) -> bool:
        """Gives a job all that its prompt needs, or nothing if that and the spare won't fit."""
        cache, residents = self._cache, self._cache.residents
        reusable = job.reusable_prefix()
        prefix = list(takewhile(lambda item: item.key in residents or item.key in found, reusable))
        items = prefix + job.arrangement.items
        private = self._private_pages(job) - len(prefix)
        if not cache.room_for(items, private + spare_pages):
            return False

        if not job.reported:
            cache.accounts.observe([cache.entry(item) for item in reusable + job.arrangement.items])
        # Held before anything is allocated, or making room could evict them.
        present = {item.key: residents[item.key] for item in items if item.key in residents}
        for resident in present.values():
            cache.accounts.hit(cache.entry(resident.item))
            cache.hold(resident)
            resident.doomed = False

        readers = {key: span for span, key in job.arrangement.keys.items()}
        for item in job.arrangement.items:
            key = item.key
            job.spans[key] = present.get(key) or self._start_span(
                item, readers[key], found.get(key)
            )
        absent = [item for item in prefix if item.key not in present]
        pages = cache.allocate(
            len(absent) + private,
            after=present[prefix[-1].key].pages[0] if prefix and not absent else None,
            headroom=min(HEADROOM_PAGES, self._pool.pages_for(job.answer.max_tokens)),
        )
        present |= self._load_pages(absent, pages, found)
        job.prefix = [present[item.key] for item in prefix]
        job.pages = [resident.pages[0] for resident in job.prefix] + pages[len(absent) :]
        return True

    def fit(self, job: Job, slots: int) -> bool:
        """Grows or trims a job's pages to hold `slots`. False if there is no room to grow."""
        missing = self._pool.pages_for(slots) - len(job.pages)
        if missing > self._cache.accounts.available:
            return False
        if missing > 0:
            after = job.pages[-1] if job.pages else None
            job.pages += self._cache.allocate(missing, after=after, headroom=HEADROOM_PAGES)
        elif missing < 0 and job.anchors is not None:
            self._cache.free(job.pages[missing:])
            del job.pages[missing:]
        return True

    def publish(self, job: Job) -> None:
        """Offers the job's newly filled pages to later requests with the same prefix."""
        cache = self._cache
        filled = job.context.computed // self._pool.page_size if job.context else 0
        for index in range(len(job.prefix), min(filled, len(job.chain.items))):
            item = job.chain.items[index]
            twin = cache.residents.get(item.key)
            if twin is None:
                twin = cache.adopt(item, [job.pages[index]], "computed")
                cache.filled(twin)
            elif twin.ready_at is None:
                return
            else:
                cache.hold(twin)
                cache.free([job.pages[index]])
                job.pages[index] = twin.pages[0]
            job.prefix.append(twin)

    def release(self, job: Job) -> None:
        self._cache.free(job.pages[len(job.prefix) :])
        # Tail first, so that the pages that more requests share look the more recently used.
        for resident in [*reversed(job.prefix), *job.spans.values()]:
            self._cache.release(resident)
            if resident.item.key not in self._cache.residents:
                self.encoders.pop(resident, None)
        job.spans, job.prefix, job.pages = {}, [], []
        job.context = job.program = job.work = None

    def finish_encodings(self) -> int:
        done = [resident for resident, work in self.encoders.items() if not work.rows]
        for resident in done:
            del self.encoders[resident]
            self._cache.filled(resident)
            self._tiers.write_through(resident)
        return len(done)

    def _private_pages(self, job: Job) -> int:
        if job.warming:
            return 0
        whole_answer = self._info.diffusion or job.scoring
        generated = job.answer.max_tokens if whole_answer else len(job.answer.tokens)
        return self._pool.pages_for(private_slots(job.request, generated))

    def _start_span(self, item: Item, span: Shared, found: Found | None) -> Resident:
        pages = self._cache.allocate(self._pool.pages_for(item.tokens))
        resident = self._cache.adopt(item, pages, found.tier if found else "computed")
        if found:
            self._tiers.load([(found, resident)])
        else:
            positions = np.arange(item.tokens)
            positions[span.encoding.head :] += encoding_offset(span, self._info)
            context = Context(self._pool, pages, np.array(span.encoding.tokens), positions)
            self.encoders[resident] = Pass(context, 0, item.tokens)
        return resident

    def _load_pages(
        self, items: list[Item], pages: list[int], found: dict[bytes, Found]
    ) -> dict[bytes, Resident]:
        loading = {
            item.key: self._cache.adopt(item, [page], found[item.key].tier)
            for item, page in zip(items, pages, strict=False)
        }
        self._tiers.load([(found[key], resident) for key, resident in loading.items()])
        return loading
