"""Gives sequences their pages: spans and prefixes from the cache, and private pages besides."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile

from affix.engine.decoding.interface import DecodingMode
from affix.engine.decoding.sequence import SequenceState
from affix.engine.requests.arrangement import encoding_offset
from affix.engine.requests.capacity import private_slots
from affix.engine.requests.layout import Encoding, Shared
from affix.engine.scheduling.encodings import PendingEncodings
from affix.engine.scheduling.loads import TierLoader
from affix.engine.status import EngineInfo
from affix.kvstore.device.cache import DeviceCache, Resident
from affix.kvstore.items import Item, Retention, joined_sources
from affix.kvstore.transfer.connector import Found

# How many pages of an answer are kept clear behind its prompt, so that it stays one run.
HEADROOM_PAGES = 32


class KVManager:
    def __init__(
        self, mode: DecodingMode, cache: DeviceCache, loader: TierLoader, info: EngineInfo
    ) -> None:
        self._encodings = PendingEncodings(mode, cache)
        self._cache = cache
        self._allocator = cache.allocator
        self._loader = loader
        self._mode = mode
        self._info = info

    @property
    def tokens_to_encode(self) -> int:
        return self._encodings.tokens_left

    def is_ready(self, sequence: SequenceState) -> bool:
        """Whether all that it took from the cache has been encoded or loaded."""
        return all(resident.ready_at is not None for resident in sequence.held)

    def claim(self, sequence: SequenceState, found: dict[bytes, Found], spare_pages: int) -> bool:
        """Gives a sequence all that its prompt needs, or nothing if that leaves too few pages."""
        cache, residents = self._cache, self._cache.residents
        reusable = sequence.chain.reusable
        prefix = list(takewhile(lambda item: item.key in residents or item.key in found, reusable))
        items = prefix + sequence.arrangement.items
        private = self._private_pages(sequence) - len(prefix)
        wanted_lead_ins = _lead_ins_to_encode_behind(sequence, residents.keys(), found)
        needed = [*items, *wanted_lead_ins.values()]
        if not cache.room_for(needed, private + spare_pages):
            return False

        if not sequence.reported:
            asked = reusable + sequence.arrangement.items
            cache.accounts.observe([cache.entry(item) for item in asked])
        # Held before anything is allocated, or making room could evict them.
        present = {item.key: residents[item.key] for item in needed if item.key in residents}
        for resident in present.values():
            cache.accounts.hit(cache.entry(resident.item))
            cache.hold(resident)

        lead_ins = {
            encoding: present.get(item.key) or self._start_lead_in(item, encoding)
            for encoding, item in wanted_lead_ins.items()
        }
        for encoding, item in wanted_lead_ins.items():
            self._label(lead_ins[encoding], item, sequence, None)
        declared = set(sequence.request.reuse.declared)
        readers = {key: span for span, key in sequence.arrangement.keys.items()}
        for item in sequence.arrangement.items:
            key, before = item.key, _known(item.key, present, found)
            span = sequence.spans[key] = present.get(key) or self._start_span(
                item, readers[key], found.get(key), lead_ins
            )
            self._label(span, item, sequence, before, not declared.isdisjoint(item.span_ids))
            # The lower tiers must hear that it is to be kept for longer, or after all.
            if span.item.retention > before.retention if before else key in present:
                self._loader.writer.write_through(span)
        for lead_in in lead_ins.values():
            cache.release(lead_in)  # Its spans hold it now.
        sequence.encodings = [
            *filter(None, map(self._encodings.passes.get, sequence.spans.values()))
        ]
        absent = [item for item in prefix if item.key not in present]
        pages = cache.allocate(
            len(absent) + private,
            after=present[prefix[-1].key].pages[0] if prefix and not absent else None,
            headroom=min(HEADROOM_PAGES, self._allocator.pages_for(sequence.answer.max_tokens)),
        )
        loading = self._load_pages(absent, pages, found)
        for item in prefix:
            page = present.get(item.key) or loading[item.key]
            self._label(page, item, sequence, _known(item.key, present, found))
            sequence.prefix.append(page)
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
        elif missing < 0 and sequence.anchors.settled:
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
            before = twin.item if twin and not twin.doomed else None
            if twin is None:
                twin = cache.adopt(item, [pages[index]], "computed")
                cache.filled(twin)
            elif twin.ready_at is None:
                break
            else:
                cache.hold(twin)
                cache.free([pages[index]])
                pages[index] = twin.pages[0]
            self._label(twin, item, sequence, before)
            sequence.prefix.append(twin)
        sequence.pages.extend(pages)

    def release(self, sequence: SequenceState) -> None:
        sequence.anchors.forget_if(lambda ids: self._deleted(ids, sequence))
        self._cache.free(sequence.pages.truncate(0)[len(sequence.prefix) :])
        # Tail first, so that the pages that more requests share look the more recently used.
        for resident in [*reversed(sequence.prefix), *sequence.spans.values()]:
            self._encodings.release(resident)
        sequence.spans, sequence.prefix, sequence.encodings = {}, [], []
        sequence.context = sequence.program = sequence.current_pass = None

    def finish_encodings(self) -> int:
        done = self._encodings.finish()
        for resident in done:
            self._loader.writer.write_through(resident)
        return len(done)

    def _label(
        self,
        resident: Resident,
        item: Item,
        sequence: SequenceState,
        before: Item | None,
        declared: bool = False,
    ) -> None:
        """Settles how long an entry that the sequence holds may stay, and whose deletion ends it.

        `before` describes the KV if it was cached already. It then remains its first sender's,
        unless this request has it kept for longer.
        """
        reuse = sequence.request.reuse
        retention = Retention.EXPIRING if reuse.persist else Retention.MEMORY
        retention = Retention.DECLARED if declared else retention
        upstream = sequence.prefix[-1].item.sources if item.parent else frozenset[str]()
        if before is None or before.retention < retention:
            tags = [reuse.tag] if reuse.tag and not declared else []
            sources = joined_sources(upstream, item.sources, tags)
            labelled = replace(item, sources=sources, retention=retention)
        elif resident.item is before:
            return
        else:
            sources = joined_sources(upstream, item.sources, before.sources)
            labelled = replace(item, sources=sources, retention=before.retention)
        deleted = self._deleted(labelled.ids, sequence)
        if not (deleted and resident.item is before):  # That was cached anew, after the deletion.
            resident.item, resident.doomed = labelled, deleted

    def _deleted(self, ids: Iterable[str], sequence: SequenceState) -> bool:
        return self._cache.deleted_since(sequence.as_of, ids, sequence.request.reuse.tenant)

    def _private_pages(self, sequence: SequenceState) -> int:
        if sequence.warming:
            return 0
        generated = self._mode.reserved_tokens(sequence)
        return self._allocator.pages_for(private_slots(sequence.request, generated))

    def _start_lead_in(self, item: Item, encoding: Encoding) -> Resident:
        pages = self._cache.allocate(self._allocator.pages_for(item.tokens))
        resident = self._cache.adopt(item, pages, "computed")
        resident.device_only = True
        self._encodings.start(resident, encoding)
        return resident

    def _start_span(
        self, item: Item, span: Shared, found: Found | None, lead_ins: Mapping[Encoding, Resident]
    ) -> Resident:
        pages = self._cache.allocate(self._allocator.pages_for(item.tokens))
        resident = self._cache.adopt(item, pages, found.tier if found else "computed")
        if found:
            self._loader.load([(found, resident)])
        else:
            encoding, moved = span.encoding, encoding_offset(span, self._info)
            lead_in = lead_ins[encoding.lead_in] if encoding.lead_in else None
            self._encodings.start(resident, encoding, moved, lead_in)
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


def _known(
    key: bytes, present: Mapping[bytes, Resident], found: Mapping[bytes, Found]
) -> Item | None:
    """What the device or a lower tier says of some KV, unless that is on its way out."""
    if resident := present.get(key):
        return None if resident.doomed else resident.item
    return found[key].block.item if key in found else None


def _lead_ins_to_encode_behind(
    sequence: SequenceState, present: Container[bytes], found: Container[bytes]
) -> dict[Encoding, Item]:
    arrangement = sequence.arrangement
    return {
        lead_in: arrangement.lead_ins[lead_in]
        for span, key in arrangement.keys.items()
        if (lead_in := span.encoding.lead_in) and key not in present and key not in found
    }
