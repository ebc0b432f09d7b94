"""Pages and states for a model with recurrent layers, which can go on only from a kept state.

A running sequence has a slot in the state pool. At a few page boundaries its state is copied to
pages, as a cache entry whose parent is the page that ends there.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain, pairwise, takewhile

import numpy as np

from affix.engine.attention.interface import Scan
from affix.engine.decoding.passes import ForwardPass, Grants
from affix.engine.decoding.sequence import DecodingMode, SequenceState
from affix.engine.decoding.speculation import DecodePass
from affix.engine.execution.plan import SlotRanges, SpanEffect, StateCopy, StepPlan
from affix.engine.requests.layout import Encoding, Private, Shared
from affix.engine.requests.span_states import LEAST_TOKENS_A_STATE, SLOTS_A_SPAN
from affix.engine.scheduling.kv_manager import KVManager, waits_for_same_spans
from affix.engine.scheduling.offloading import Available, TierLoader
from affix.engine.status import EngineInfo, PageCounts
from affix.kvstore.device.cache import CachedBlock, DeviceCache, PageTable
from affix.kvstore.entries import CacheEntry, state_after, state_key
from affix.kvstore.transfer.connector import Found

# A history differs from the prompt before it in its last tokens, as when reasoning is dropped.
_ROWS_BEFORE_END = 16
# Besides the first, which ends the system message.
_LAST_TURNS = 3
_ZEROS = -1


@dataclass(eq=False)
class _Effect:
    """What an encoding of a span keeps track of."""

    rows: range
    origin: SlotRanges
    """Where the state before them lies, once they are over."""
    room: SlotRanges
    """For their transition."""
    slot: int = _ZEROS


@dataclass(eq=False)
class _Recurrence:
    """A sequence's or an encoding's way through the recurrent layers. All keys are rows."""

    slot: int | None = None
    origin: SlotRanges = ()
    """The stored state that it starts from, until that is loaded."""
    origin_key: bytes | None = None
    """A sequence holds that entry no longer than that."""
    spans: dict[int, CachedBlock] = field(default_factory=dict)
    """Those whose effects it takes, before these rows."""
    stops: set[int] = field(default_factory=set)
    """Before which its state is wanted."""
    room: SlotRanges = ()
    """An encoding's own slots for that state."""
    effect: _Effect | None = None
    last_kept: int = 0
    latest: CachedBlock | None = None
    """The state that it kept furthest into its answer, which the next one replaces."""

    # The rest lasts for a step.
    passed: dict[int, int] = field(default_factory=dict)
    """The slots that hold its state on the way: at stops, and before each drafted token."""
    incoming: dict[int, list[int]] = field(default_factory=dict)
    """The slots that take the state and the transition of each of `spans` in its chunk."""
    saved: dict[int, list[int]] = field(default_factory=dict)
    """Private pages with a copy, which is of use once the rows before it have been accepted."""


class RecurrentKVManager(KVManager):
    def __init__(
        self, mode: DecodingMode, cache: DeviceCache, loader: TierLoader, info: EngineInfo
    ) -> None:
        super().__init__(mode, cache, loader, info)
        self._free = list(reversed(range(info.state_slots)))
        # The rest serve spans, stops and drafts.
        self._most_running = info.state_slots - max(SLOTS_A_SPAN, info.state_slots // 4)
        self._sequences: dict[PageTable, tuple[SequenceState, _Recurrence]] = {}
        self._encoders: dict[ForwardPass, _Recurrence] = {}

    @property
    def state_slots(self) -> PageCounts:
        total, free = self._info.state_slots, len(self._free)
        return PageCounts(total, free, 0, total - free)

    def wanted_prefix(self, sequence: SequenceState, available: Available) -> list[CacheEntry]:
        """The pages up to the last that has a state, and then that state."""
        pages = _leading(sequence.chain.reusable, available)
        while pages and not available(state_key(pages[-1].key)):
            pages.pop()
        rows = len(pages) * self._info.page_size
        return pages and [*pages, state_after(pages[-1], self._info.state_tokens, rows)]

    def prefix_under_way(self, sequence: SequenceState, running: Iterable[SequenceState]) -> bool:
        """Also has the sequence that is worth waiting for keep its state where the two part."""
        size = self._info.page_size
        pages = sequence.chain.reusable[: self._prompt_stop(sequence) // size]
        if not (others := [each for each in running if pages and not each.reported]):
            return False
        usable = size * len(self.wanted_prefix(sequence, self._loader.is_cached)[:-1])
        for other in others:
            parting = size * _pages_in_common(pages, other.chain.items)
            done = other.context.computed if other.context else size * len(other.prefix)
            worth_it = done < parting and parting - usable >= LEAST_TOKENS_A_STATE
            if worth_it and waits_for_same_spans(sequence, other):
                self._sequences[other.pages][1].stops.add(parting)
                return True
        return False

    def claim(self, sequence: SequenceState, found: dict[bytes, Found], spare_pages: int) -> bool:
        if sequence.warming:
            return super().claim(sequence, found, spare_pages)
        if len(self._sequences) >= self._most_running or not self._free:
            return False
        wanted = self.wanted_prefix(sequence, lambda key: key in self._cache.blocks or key in found)
        prefix, states = wanted[:-1], wanted[-1:]
        if not self._claim(sequence, found, spare_pages, prefix, states):
            # Alone, it must fit whenever it would have with nothing cached.
            prefix = states = []
            if self._sequences or not self._claim(sequence, found, spare_pages, prefix):
                return False

        sequence.reused_pages = len(prefix)
        own = _Recurrence(self._free.pop(), stops=self._stops(sequence))
        for state in states:
            own.origin, own.origin_key = self._state_in(sequence.borrowed[state.key]), state.key
            own.last_kept = len(prefix) * self._info.page_size
        row = 0
        for segment in sequence.arrangement.segments:
            if isinstance(segment, Private):
                row += len(segment)
            elif row >= own.last_kept:
                own.spans[row] = sequence.blocks_of(segment)[0][0]
        self._sequences[sequence.pages] = sequence, own
        return True

    def allot(self, grants: Grants) -> Grants:
        """Finds slots for encodings, stops and spans. Where there is none, a chunk ends early."""
        allotted = {ready: rows for ready, rows in grants.items() if self._can_start(ready)}
        unused = sum(grants.values()) - sum(allotted.values())
        for ready, own in self._encoders.items():  # They must finish to free their slots.
            if unused and own.slot is not None and ready not in allotted and ready.computable(1):
                allotted[ready] = ready.computable(min(unused, ready.rows))
                unused -= allotted[ready]
        return {ready: self._rows_within_slots(ready, rows) for ready, rows in allotted.items()}

    def draft_room(self, budget: int) -> int:
        """A draft is rolled back by keeping the state before each of its tokens."""
        return min(budget, len(self._free))

    def plan(self, grants: Grants) -> StepPlan:
        chunks, loads, saves = [], list[StateCopy](), list[StateCopy | SpanEffect]()
        for ready, rows in grants.items():
            own, start, end = self._of(ready), ready.start, ready.start + rows
            assert own.slot is not None
            if isinstance(ready, DecodePass):
                own.passed = {row: self._free.pop() for row in range(start + 1, end)}
                own.stops.update(self._answer_stops(ready, own))
            cuts = sorted({start, *own.passed, *own.incoming, end})
            left = {row: own.passed.get(row, own.slot) for row in cuts}
            if not (start or own.origin):
                left[start] = _ZEROS
            scans = [_scan(own, at, to, left) for at, to in pairwise(cuts)]
            chunks.append(ready.next_chunk(rows)._replace(scans=scans))
            loads += self._loads(own, start)
            for row in sorted(own.stops.intersection([*own.passed, end])):
                if (effect := own.effect) and row == effect.rows.stop:
                    transition = StateCopy(effect.slot, effect.room, is_transition=True)
                    state = StateCopy(left[row], own.room)
                    saves.append(SpanEffect(state, transition, effect.origin))
                elif room := own.room or self._room_for_state(own, row):
                    saves.append(StateCopy(left[row], room))
        return StepPlan(chunks, loads, saves)

    def end_step(self) -> None:
        for sequence, own in self._sequences.values():
            if own.saved:
                self.publish(sequence)
            if sequence.context and (accepted := sequence.context.computed) in own.passed:
                assert own.slot is not None
                own.slot, own.passed[accepted] = own.passed[accepted], own.slot
            self._end_step(own)
            if own.origin_key and not own.origin:
                self._cache.release(sequence.borrowed.pop(own.origin_key))
                own.origin_key = None
        for own in self._encoders.values():
            self._end_step(own)
        self._forget_encoders()

    def publish(self, sequence: SequenceState) -> None:
        super().publish(sequence)
        own, cache, size = self._sequences[sequence.pages][1], self._cache, self._info.page_size
        for row in [row for row in own.saved if row <= len(sequence.prefix) * size]:
            page, pages = sequence.prefix[row // size - 1], own.saved.pop(row)
            state, own.last_kept = state_after(page.item, self._info.state_tokens, row), row
            if page.doomed or state.key in cache.blocks:
                cache.free(pages)
                continue
            block = cache.adopt(state, pages, "computed")
            cache.filled(block)
            cache.release(block)
            if row > sequence.arrangement.private_tokens:
                if own.latest and cache.blocks.get(own.latest.item.key) is own.latest:
                    cache.discard(own.latest)
                own.latest = block

    def release(self, sequence: SequenceState) -> None:
        if not sequence.warming:
            self._forget(self._sequences.pop(sequence.pages)[1])
        super().release(sequence)
        self._forget_encoders()

    def _start_lead_in(self, item: CacheEntry, encoding: Encoding) -> CachedBlock:
        block = super()._start_lead_in(item, encoding)
        own = _Recurrence(stops={len(encoding.tokens)}, room=self._state_in(block))
        self._encoders[self._encodings.passes[block]] = own
        return block

    def _start_span(
        self,
        item: CacheEntry,
        span: Shared,
        found: Found | None,
        lead_ins: Mapping[Encoding, CachedBlock],
    ) -> CachedBlock:
        block, encoding = super()._start_span(item, span, found, lead_ins), span.encoding
        if not found:
            own = self._encoders[self._encodings.passes[block]] = _Recurrence()
            if encoding.lead_in:
                own.origin = self._state_in(lead_ins[encoding.lead_in])
            if item.tokens > len(encoding.tokens):
                rows = range(encoding.head, len(encoding.tokens) - 1)
                own.room = self._state_in(block)
                # The state after a head waits in the room of the one that is made from it.
                origin = own.room if rows.start else own.origin
                own.effect = _Effect(rows, origin, self._transition_in(block))
                own.stops = {rows.start, rows.stop}
        return block

    def _of(self, ready: ForwardPass) -> _Recurrence:
        return self._encoders.get(ready) or self._sequences[ready.context.pages][1]

    def _state_in(self, block: CachedBlock) -> SlotRanges:
        """It fills an entry's last slots."""
        end, table = block.item.tokens, PageTable(self._info.page_size, block.pages)
        return table.slot_ranges(end - self._info.state_tokens, end)

    def _transition_in(self, span: CachedBlock) -> SlotRanges:
        end, table = span.item.tokens, PageTable(self._info.page_size, span.pages)
        return table.slot_ranges(end - self._info.effect_tokens, end - self._info.state_tokens)

    def _take_slots(self, count: int) -> list[int]:
        """All of them, or none."""
        return [self._free.pop() for _ in range(count)] if count <= len(self._free) else []

    def _can_start(self, ready: ForwardPass) -> bool:
        """Takes the slots that its first row needs."""
        own = self._of(ready)
        if ready.start in own.spans:
            if slots := self._take_slots(SLOTS_A_SPAN):
                own.incoming[ready.start] = slots
            return bool(slots)
        if own.slot is None and (slots := self._take_slots(SLOTS_A_SPAN if own.effect else 1)):
            own.slot = slots[0]
            if own.effect:
                own.effect.slot = slots[1]
        return own.slot is not None

    def _loads(self, own: _Recurrence, start: int) -> list[StateCopy]:
        assert own.slot is not None
        loads, own.origin = [StateCopy(own.slot, own.origin)] if own.origin else [], ()
        if own.effect and not start:
            loads.append(StateCopy(own.effect.slot, (), is_transition=True))
        for row, (state, transition) in own.incoming.items():
            span = own.spans.pop(row)
            loads.append(StateCopy(state, self._state_in(span)))
            loads.append(StateCopy(transition, self._transition_in(span), is_transition=True))
        return loads

    def _prompt_stop(self, sequence: SequenceState) -> int:
        size = self._info.page_size
        return max(0, sequence.arrangement.private_tokens - _ROWS_BEFORE_END) // size * size

    def _stops(self, sequence: SequenceState) -> set[int]:
        """Near the prompt's end, at turns' ends, and where it leaves the prompts before it."""
        size, pages = self._info.page_size, sequence.chain.reusable
        private = (each for each in sequence.arrangement.segments if isinstance(each, Private))
        tokens = np.concatenate([each.tokens for each in private])
        turns = np.flatnonzero(np.isin(tokens, self._info.turn_marker[:1])).tolist()
        known = _leading(pages, self._loader.is_cached)
        last = self._prompt_stop(sequence)
        rows = [min(row, last) for row in (*turns[:1], *turns[-_LAST_TURNS:], len(known) * size)]
        rows += [last, len(pages) * size] if sequence.answer.tokens else [last]
        return {row // size * size for row in rows if row // size <= len(pages)}

    def _answer_stops(self, ready: DecodePass, own: _Recurrence) -> list[int]:
        """Any token may be an answer's last, so its state is kept all along."""
        arrangement, size = (
            self._sequences[ready.context.pages][0].arrangement,
            self._info.page_size,
        )
        row = ready.end // size * size
        due = ready.start < row and row - own.last_kept >= LEAST_TOKENS_A_STATE
        return [row] if due and arrangement.exact_until == np.inf else []

    def _rows_within_slots(self, ready: ForwardPass, rows: int) -> int:
        own, start, end = self._of(ready), ready.start, ready.start + rows
        kept = own.last_kept
        for row in sorted(own.stops):
            if start < row and (own.room or row - kept >= LEAST_TOKENS_A_STATE):
                kept = row
            elif row <= end:
                own.stops.remove(row)
        for row in sorted(row for row in {*own.stops, *own.spans} if start < row < end):
            slots = self._take_slots((row in own.stops) + SLOTS_A_SPAN * (row in own.spans))
            if not slots:
                return row - start
            if row in own.stops:
                own.passed[row] = slots.pop()
            if slots:
                own.incoming[row] = slots
        return rows

    def _room_for_state(self, own: _Recurrence, row: int) -> SlotRanges | None:
        tokens = self._info.state_tokens
        if (count := self._allocator.pages_for(tokens)) > self._cache.accounts.available:
            return None
        pages = own.saved[row] = self._cache.allocate(count)
        return PageTable(self._info.page_size, pages).slot_ranges(0, tokens)

    def _end_step(self, own: _Recurrence) -> None:
        self._free += [*own.passed.values(), *chain(*own.incoming.values())]
        for pages in own.saved.values():
            self._cache.free(pages)
        own.passed, own.incoming, own.saved = {}, {}, {}

    def _forget(self, own: _Recurrence) -> None:
        self._end_step(own)
        if own.slot is not None:
            self._free += [own.slot, own.effect.slot] if own.effect else [own.slot]

    def _forget_encoders(self) -> None:
        """Those that are done, or that nobody waits for any more."""
        for gone in self._encoders.keys() - self._encodings.passes.values():
            self._forget(self._encoders.pop(gone))


def _scan(own: _Recurrence, at: int, to: int, left: Mapping[int, int]) -> Scan:
    """`left` has the slot of the state that reaches each cut."""
    if at in own.incoming:
        state, transition = own.incoming[at]
        return Scan(to - at, state, left[to], *((transition, left[at]) if left[at] >= 0 else ()))
    if own.effect and at in own.effect.rows:
        return Scan(to - at, left[at], left[to], own.effect.slot)
    return Scan(to - at, left[at], left[to])


def _leading(pages: Iterable[CacheEntry], available: Available) -> list[CacheEntry]:
    return [*takewhile(lambda page: available(page.key), pages)]


def _pages_in_common(one: list[CacheEntry], other: list[CacheEntry]) -> int:
    """A page's key covers all before it."""
    both = range(min(len(one), len(other)))
    return bisect_left(both, True, key=lambda index: one[index].key != other[index].key)
