"""Gives sequences their pages: spans and prefixes from the cache, and private pages besides."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice, takewhile

import numpy as np

from affix.engine.attention.interface import KVRun
from affix.engine.decoding.passes import ForwardPass, Grants, embeddings_of, images_of
from affix.engine.decoding.sequence import DecodingMode, SequenceState
from affix.engine.execution.plan import Adapted, StepPlan
from affix.engine.requests.arrangement import encoding_offset
from affix.engine.requests.layout import Encoding, Shared
from affix.engine.requests.validation import private_slots
from affix.engine.scheduling.offloading import Available, TierLoader
from affix.engine.status import EngineInfo, PageCounts
from affix.kvstore.device.cache import CachedBlock, DeviceCache, PageTable
from affix.kvstore.entries import CacheEntry, Retention, joined_sources
from affix.kvstore.transfer.connector import Found


class PendingEncodings:
    """The spans that are being encoded. Each is computed once, for all who hold it."""

    def __init__(self, mode: DecodingMode, cache: DeviceCache) -> None:
        self.passes: dict[CachedBlock, ForwardPass] = {}
        self._mode = mode
        self._cache = cache
        self._lead_ins: dict[CachedBlock, CachedBlock] = {}
        """The lead-in that each of them holds until it is done."""

    @property
    def tokens_left(self) -> int:
        return sum(encoding.rows for encoding in self.passes.values())

    def start(
        self,
        block: CachedBlock,
        encoding: Encoding,
        moved: int = 0,
        lead_in: CachedBlock | None = None,
    ) -> None:
        """The tokens after the head are encoded `moved` positions later."""
        positions = encoding.offset + np.arange(len(encoding.tokens))
        positions[encoding.head :] += moved
        tokens = np.array(encoding.tokens)
        filling = self.passes[block] = self._mode.encode(self._table(block), tokens, positions)
        filling.context.embeddings = embeddings_of(encoding.inputs, encoding.offset + moved)
        filling.context.adapters = [
            Adapted(each.adapter) for each in encoding.inputs if each.adapter
        ]
        filling.context.images = images_of(encoding.inputs, encoding.offset + moved)
        if lead_in:
            self._cache.hold(lead_in)
            self._lead_ins[block] = lead_in
            filling.after = self.passes.get(lead_in)
            ranges = self._table(lead_in).slot_ranges(0, encoding.offset)
            filling.context.shared = KVRun.over(ranges, position=0)

    def finish(self) -> list[CachedBlock]:
        """Returns the spans that the last step completed."""
        done = [block for block, filling in self.passes.items() if not filling.rows]
        for block in done:
            self._cache.filled(block)
            self._forget(block)
        return [block for block in done if block.item.is_span]

    def release(self, block: CachedBlock) -> None:
        """Lets go of a cache entry, and gives up encoding it if nothing else holds it."""
        self._cache.release(block)
        if block.item.key not in self._cache.blocks:
            self._forget(block)

    def _forget(self, block: CachedBlock) -> None:
        self.passes.pop(block, None)
        if lead_in := self._lead_ins.pop(block, None):
            self.release(lead_in)

    def _table(self, block: CachedBlock) -> PageTable:
        return PageTable(self._cache.allocator.page_size, block.pages)


# How many pages of an answer are kept clear behind its prompt, so that it stays one run.
HEADROOM_PAGES = 32


class KVManager:
    """A step is `allot`, `plan`, `publish` for each sequence that it moved on, and `end_step`."""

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

    @property
    def state_slots(self) -> PageCounts | None:
        return None

    def is_ready(self, sequence: SequenceState) -> bool:
        """Whether all that it took from the cache has been encoded or loaded."""
        return all(block.ready_at is not None for block in sequence.held)

    def wanted_prefix(self, sequence: SequenceState, available: Available) -> list[CacheEntry]:
        """What to look for in the lower tiers, up to the first that none has."""
        return sequence.chain.reusable

    def prefix_under_way(self, sequence: SequenceState, running: Iterable[SequenceState]) -> bool:
        """Whether a running sequence is about to fill the first prefix page that this one lacks."""
        for index, item in enumerate(sequence.chain.reusable):
            if item.key not in self._cache.blocks:
                return any(
                    not other.reported
                    and len(other.prefix) <= index < len(other.chain.items)
                    and other.chain.items[index].key == item.key
                    and waits_for_same_spans(sequence, other)
                    for other in running
                )
        return False

    def claim(self, sequence: SequenceState, found: dict[bytes, Found], spare_pages: int) -> bool:
        """Gives a sequence all that its prompt needs, or nothing if that leaves too few pages."""
        blocks, reusable = self._cache.blocks, sequence.chain.reusable
        prefix = list(takewhile(lambda item: item.key in blocks or item.key in found, reusable))
        return self._claim(sequence, found, spare_pages, prefix)

    def allot(self, grants: Grants) -> Grants:
        """As much of them as can be computed in this step."""
        return grants

    def draft_room(self, budget: int) -> int:
        return budget

    def plan(self, grants: Grants) -> StepPlan:
        return StepPlan([granted.next_chunk(rows) for granted, rows in grants.items()])

    def end_step(self) -> None:
        """Every sequence has taken its result, or has been released."""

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
            twin = cache.blocks.get(item.key)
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
        sequence.anchors.forget_if(lambda ids: self.deleted(ids, sequence))
        self._cache.free(sequence.pages.truncate(0)[len(sequence.prefix) :])
        # Tail first, so that the pages that more requests share look the more recently used.
        pages = reversed([*sequence.prefix, *sequence.borrowed.values()])
        for block in [*pages, *sequence.spans.values()]:
            self._encodings.release(block)
        sequence.spans, sequence.prefix, sequence.encodings, sequence.borrowed = {}, [], [], {}
        sequence.context = sequence.program = sequence.current_pass = None

    def finish_encodings(self) -> int:
        done = self._encodings.finish()
        for block in done:
            self._loader.writer.write_through(block)
        return len(done)

    def _claim(
        self,
        sequence: SequenceState,
        found: dict[bytes, Found],
        spare_pages: int,
        prefix: list[CacheEntry],
        states: Sequence[CacheEntry] = (),
        later: int = 0,
    ) -> bool:
        """`prefix` follows any pages that it has, and `later` of its own are left for later."""
        cache, blocks, reusable = self._cache, self._cache.blocks, sequence.chain.reusable
        excerpted = self._loader.excerpted(sequence, found)
        spans = [item for item in sequence.arrangement.items if item.key not in excerpted]
        borrowed = _pages_to_borrow(sequence, excerpted, found, self._allocator.page_size)
        borrowed |= {state: found.get(state.key) for state in states}
        private = self._private_pages(sequence) - len(sequence.pages) - len(prefix) - later
        wanted_lead_ins = _lead_ins_to_encode_behind(sequence, blocks, found.keys() | excerpted)
        needed = [*prefix, *spans, *wanted_lead_ins.values()]
        if not cache.room_for([*needed, *borrowed], private + spare_pages):
            return False

        if not sequence.reported:
            cache.accounts.observe([*map(cache.entry, (*reusable, *spans, *borrowed))])
        # Held before anything is allocated, or making room could evict them.
        present = {item.key: blocks[item.key] for item in needed if item.key in blocks}
        sequence.borrowed = {page.key: blocks[page.key] for page in borrowed if page.key in blocks}
        for block in (*present.values(), *sequence.borrowed.values()):
            cache.accounts.hit(cache.entry(block.item))
            cache.hold(block)

        lead_ins = {
            encoding: present.get(item.key) or self._start_lead_in(item, encoding)
            for encoding, item in wanted_lead_ins.items()
        }
        for encoding, item in wanted_lead_ins.items():
            self._label(lead_ins[encoding], item, sequence, None)
        declared = set(sequence.request.reuse.declared)
        readers = {key: span for span, key in sequence.arrangement.keys.items()}
        for item in spans:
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
        sequence.pages.extend(block.pages[0] for block in sequence.prefix[len(sequence.pages) :])
        sequence.pages.extend(pages[len(absent) :])
        self._load_borrowed(sequence, borrowed)
        return True

    def _label(
        self,
        block: CachedBlock,
        item: CacheEntry,
        sequence: SequenceState,
        before: CacheEntry | None,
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
        elif block.item is before:
            return
        else:
            sources = joined_sources(upstream, item.sources, before.sources)
            labelled = replace(item, sources=sources, retention=before.retention)
        deleted = self.deleted(labelled.ids, sequence)
        if not (deleted and block.item is before):  # That was cached anew, after the deletion.
            block.item, block.doomed = labelled, deleted

    def deleted(self, ids: Iterable[str], sequence: SequenceState) -> bool:
        return self._cache.deleted_since(sequence.as_of, ids, sequence.request.reuse.tenant)

    def _private_pages(self, sequence: SequenceState) -> int:
        if sequence.warming:
            return 0
        generated = self._mode.reserved_tokens(sequence)
        return self._allocator.pages_for(private_slots(sequence.request, generated))

    def _start_lead_in(self, item: CacheEntry, encoding: Encoding) -> CachedBlock:
        pages = self._cache.allocate(self._allocator.pages_for(item.tokens))
        block = self._cache.adopt(item, pages, "computed")
        block.device_only = True
        self._encodings.start(block, encoding)
        return block

    def _start_span(
        self,
        item: CacheEntry,
        span: Shared,
        found: Found | None,
        lead_ins: Mapping[Encoding, CachedBlock],
    ) -> CachedBlock:
        pages = self._cache.allocate(self._allocator.pages_for(item.tokens))
        block = self._cache.adopt(item, pages, found.tier if found else "computed")
        if found:
            self._loader.load([(found, block)])
        else:
            encoding, moved = span.encoding, encoding_offset(span, self._info)
            lead_in = lead_ins[encoding.lead_in] if encoding.lead_in else None
            self._encodings.start(block, encoding, moved, lead_in)
        return block

    def _load_borrowed(
        self, sequence: SequenceState, borrowed: Mapping[CacheEntry, Found | None]
    ) -> None:
        cache, absent = self._cache, list[tuple[CacheEntry, Found]]()
        for page, found in borrowed.items():
            if page.key in sequence.borrowed:
                continue
            if block := cache.blocks.get(page.key):  # It is in the sequence's prefix too.
                cache.hold(block)
                sequence.borrowed[page.key] = block
            elif found:
                absent.append((page, found))
        loads = []
        sizes = [self._allocator.pages_for(page.tokens) for page, _ in absent]
        numbers = iter(cache.allocate(sum(sizes)))
        for (page, found), size in zip(absent, sizes, strict=True):
            stored = replace(
                page, sources=found.block.item.ids, retention=found.block.item.retention
            )
            block = sequence.borrowed[page.key] = cache.adopt(
                stored, [*islice(numbers, size)], found.tier
            )
            block.device_only = bool(found.page_size)
            block.doomed = self.deleted(stored.ids, sequence)
            loads.append((found, block))
        self._loader.load(loads)

    def _load_pages(
        self, items: list[CacheEntry], pages: list[int], found: dict[bytes, Found]
    ) -> dict[bytes, CachedBlock]:
        loading = {
            item.key: self._cache.adopt(item, [page], found[item.key].tier)
            for item, page in zip(items, pages, strict=False)
        }
        self._loader.load([(found[key], block) for key, block in loading.items()])
        return loading


def waits_for_same_spans(sequence: SequenceState, other: SequenceState) -> bool:
    """One that first waits for spans of no use to this one isn't worth waiting for."""
    spans = {item.key for item in sequence.arrangement.items}
    return all(block.ready_at or key in spans for key, block in other.spans.items())


def _known(
    key: bytes, present: Mapping[bytes, CachedBlock], found: Mapping[bytes, Found]
) -> CacheEntry | None:
    """What the device or a lower tier says of some KV, unless that is on its way out."""
    if block := present.get(key):
        return None if block.doomed else block.item
    return found[key].block.item if key in found else None


def _pages_to_borrow(
    sequence: SequenceState, excerpted: Iterable[bytes], found: Mapping[bytes, Found], size: int
) -> dict[CacheEntry, Found | None]:
    """Each with its copy in a lower tier, if one was found."""
    pages = {page: found.get(page.key) for page in sequence.kept_pages}
    for key in excerpted:
        whole = found.get(key)
        for number, page in sequence.excerpts[key].items():
            pages[page] = whole and replace(whole, index=number, page_size=size)
    return pages


def _lead_ins_to_encode_behind(
    sequence: SequenceState, present: Container[bytes], found: Container[bytes]
) -> dict[Encoding, CacheEntry]:
    arrangement = sequence.arrangement
    return {
        lead_in: arrangement.lead_ins[lead_in]
        for span, key in arrangement.keys.items()
        if (lead_in := span.encoding.lead_in) and key not in present and key not in found
    }
