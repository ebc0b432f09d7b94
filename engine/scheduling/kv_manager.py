"""Gives sequences their pages: spans and prefixes from the cache, and private pages besides."""

from itertools import takewhile

import numpy as np

from affix.engine.decoding.interface import DecodingMode
from affix.engine.decoding.passes import ForwardPass
from affix.engine.decoding.sequence import SequenceState
from affix.engine.requests.arrangement import encoding_offset
from affix.engine.requests.capacity import private_slots
from affix.engine.requests.layout import Shared
from affix.engine.scheduling.loads import TierLoader
from affix.engine.status import EngineInfo
from affix.kvstore.device.allocator import PageTable
from affix.kvstore.device.cache import DeviceCache, Resident
from affix.kvstore.items import Item
from affix.kvstore.transfer.connector import Found

# How many pages of an answer are kept clear behind its prompt, so that it stays one run.
HEADROOM_PAGES = 32


class KVManager:
    def __init__(
        self, mode: DecodingMode, cache: DeviceCache, loader: TierLoader, info: EngineInfo
    ) -> None:
        self._encodings: dict[Resident, ForwardPass] = {}
        """The spans being encoded. Each is encoded once, for all the sequences that hold it."""
        self._cache = cache
        self._allocator = cache.allocator
        self._loader = loader
        self._mode = mode
        self._info = info

    @property
    def tokens_to_encode(self) -> int:
        return sum(encoding.rows for encoding in self._encodings.values())

    def is_ready(self, sequence: SequenceState) -> bool:
        """Whether all that it took from the cache has been encoded or loaded."""
        return all(resident.ready_at is not None for resident in sequence.held)

    def claim(self, sequence: SequenceState, found: dict[bytes, Found], spare_pages: int) -> bool:
        """Gives a sequence all that its prompt needs, or nothing if that leaves too few pages."""
        cache, residents = self._cache, self._cache.residents
        reusable = sequence.reusable_prefix()
        prefix = list(takewhile(lambda item: item.key in residents or item.key in found, reusable))
        items = prefix + sequence.arrangement.items
        private = self._private_pages(sequence) - len(prefix)
        if not cache.room_for(items, private + spare_pages):
            return False

        if not sequence.reported:
            cache.accounts.observe(
                [cache.entry(item) for item in reusable + sequence.arrangement.items]
            )
        # Held before anything is allocated, or making room could evict them.
        present = {item.key: residents[item.key] for item in items if item.key in residents}
        for resident in present.values():
            cache.accounts.hit(cache.entry(resident.item))
            cache.hold(resident)
            resident.doomed = False

        readers = {key: span for span, key in sequence.arrangement.keys.items()}
        for item in sequence.arrangement.items:
            key = item.key
            sequence.spans[key] = present.get(key) or self._start_span(
                item, readers[key], found.get(key)
            )
        encodings = map(self._encodings.get, sequence.spans.values())
        sequence.encodings = [*filter(None, encodings)]
        absent = [item for item in prefix if item.key not in present]
        pages = cache.allocate(
            len(absent) + private,
            after=present[prefix[-1].key].pages[0] if prefix and not absent else None,
            headroom=min(HEADROOM_PAGES, self._allocator.pages_for(sequence.answer.max_tokens)),
        )
        present |= self._load_pages(absent, pages, found)
        sequence.prefix = [present[item.key] for item in prefix]
        sequence.pages.extend(resident.pages[0] for resident in sequence.prefix)
        sequence.pages.extend(pages[len(absent) :])
        return True

    def fit(self, sequence: SequenceState, slots: int) -> bool:
        """Grows or trims a sequence's pages to hold `slots`. False if there is no room to grow."""
        missing = self._allocator.pages_for(slots) - len(sequence.pages)
        if missing > self._cache.accounts.available:
            return False
        if missing > 0:
            after = sequence.pages[-1] if sequence.pages else None
            sequence.pages.extend(
                self._cache.allocate(missing, after=after, headroom=HEADROOM_PAGES)
            )
        elif missing < 0 and sequence.anchors is not None:
            self._cache.free(sequence.pages.truncate(len(sequence.pages) + missing))
        return True

    def publish(self, sequence: SequenceState) -> None:
        """Offers the sequence's newly filled pages to later requests with the same prefix."""
        filled = sequence.context.computed // self._allocator.page_size if sequence.context else 0
        items = sequence.chain.items[len(sequence.prefix) : filled]
        if not items:
            return
        cache, pages = self._cache, sequence.pages.truncate(len(sequence.prefix))
        for index, item in enumerate(items):
            twin = cache.residents.get(item.key)
            if twin is None:
                twin = cache.adopt(item, [pages[index]], "computed")
                cache.filled(twin)
            elif twin.ready_at is None:
                break
            else:
                cache.hold(twin)
                cache.free([pages[index]])
                pages[index] = twin.pages[0]
            sequence.prefix.append(twin)
        sequence.pages.extend(pages)

    def release(self, sequence: SequenceState) -> None:
        self._cache.free(sequence.pages.truncate(0)[len(sequence.prefix) :])
        # Tail first, so that the pages that more requests share look the more recently used.
        for resident in [*reversed(sequence.prefix), *sequence.spans.values()]:
            self._cache.release(resident)
            if resident.item.key not in self._cache.residents:
                self._encodings.pop(resident, None)
        sequence.spans, sequence.prefix, sequence.encodings = {}, [], []
        sequence.context = sequence.program = sequence.current_pass = None

    def finish_encodings(self) -> int:
        done = [resident for resident, encoding in self._encodings.items() if not encoding.rows]
        for resident in done:
            del self._encodings[resident]
            self._cache.filled(resident)
            self._loader.write_through(resident)
        return len(done)

    def _private_pages(self, sequence: SequenceState) -> int:
        if sequence.warming:
            return 0
        generated = self._mode.reserved_tokens(sequence)
        return self._allocator.pages_for(private_slots(sequence.request, generated))

    def _start_span(self, item: Item, span: Shared, found: Found | None) -> Resident:
        pages = self._cache.allocate(self._allocator.pages_for(item.tokens))
        resident = self._cache.adopt(item, pages, found.tier if found else "computed")
        if found:
            self._loader.load([(found, resident)])
        else:
            positions = np.arange(item.tokens)
            positions[span.encoding.head :] += encoding_offset(span, self._info)
            table = PageTable(self._allocator.page_size, pages)
            tokens = np.array(span.encoding.tokens)
            self._encodings[resident] = self._mode.encode(table, tokens, positions)
        return resident

    def _load_pages(
        self, items: list[Item], pages: list[int], found: dict[bytes, Found]
    ) -> dict[bytes, Resident]:
        loading = {
            item.key: self._cache.adopt(item, [page], found[item.key].tier)
            for item, page in zip(items, pages, strict=False)
        }
        self._loader.load([(found[key], resident) for key, resident in loading.items()])
        return loading
