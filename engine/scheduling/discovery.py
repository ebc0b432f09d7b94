"""`--discover`: text that an earlier request computed is read from its pages, wherever it returns.

Kept KV was shaped by a context that has since changed. So a few tokens are computed after each
seam, and at the prompt's end; and KV that has drifted too far isn't moved again.
"""

import time
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise, takewhile
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from affix.engine.decoding.sequence import SequenceState
from affix.engine.execution.image_rows import rotary_times
from affix.engine.requests.arrangement import Arrangement
from affix.engine.requests.cache_keys import Fork, PrefixChain
from affix.engine.requests.kept import (
    KeptKV,
    KeptRun,
    RowMap,
    discoverable,
    marks_of,
    token_fingerprints,
    wants_discovery,
)
from affix.engine.requests.layout import Private, Segment
from affix.engine.requests.run_index import MIN_RUN_TOKENS, CommonRun, RunIndex, common_length
from affix.engine.scheduling.offloading import Available
from affix.engine.status import EngineInfo
from affix.kvstore.entries import ANY_SOURCE, CacheEntry, Retention, joined_sources

# By `affix eval edits`, four times the seam or three times the end gains nothing.
SEAM_TOKENS = 8
END_TOKENS = 32
MOST_DRIFT = 0.25

# Two pages, since the exact prefix leaves up to one of any conversation, which must stay exact.
_LEAST_PAGES_KEPT = 2
_TOKENS_REMEMBERED = {True: 2**22, False: 2**19}
_NEIGHBOURS = 2
_SCOPE_BYTES = 32

Tokens = NDArray[np.uint32]


@dataclass(slots=True, eq=False)
class History:
    """An earlier prompt with its answer."""

    text: bytes
    """Its scope, and then its tokens."""
    rows: RowMap
    request: str
    tenant: str
    sources: frozenset[str]
    marks: Sequence[bytes]
    used_at: float

    @property
    def tokens(self) -> Tokens:
        return np.frombuffer(self.text, np.uint32, offset=_SCOPE_BYTES)


class Discovery:
    """While it is off, it changes no request, and only counts what it would have kept."""

    def __init__(self, info: EngineInfo, ttl: float, thin: Container[bytes] = ()) -> None:
        """`thin` has the keys of thin pages, which serve only an exact prefix."""
        self._thin = thin
        self.marks = Counter[bytes]()
        self.version = 0
        """Changes whenever the histories do."""
        self._info = info
        self._ttl = ttl
        self._index = RunIndex[History]()
        self._by_use = OrderedDict[History, None]()
        self._by_text: list[History] = []
        self._tokens = 0

    def plan(self, sequence: SequenceState, available: Available) -> None:
        """Settles what a waiting sequence keeps, of the pages that are `available`."""
        info, before, first = self._info, sequence.kept, sequence.planned_at is None
        sequence.planned_at = self.version
        if not (before or ((first or info.discover) and wants_discovery(sequence.request, info))):
            return
        uncut = before.uncut if before else sequence.arrangement
        exact_pages = before.exact_pages if before else sequence.chain.reusable
        kept = self._find(sequence, uncut, exact_pages, cache(available))
        if not info.discover:
            sequence.discoverable_tokens = sum(r.end - r.start for r in kept.runs) if kept else 0
        elif kept or before:
            self._rearrange(sequence, uncut, kept)

    def record(self, sequence: SequenceState, deleted: Callable[[Iterable[str]], bool]) -> None:
        """Remembers where the KV of a running sequence lies, as far as that is cached."""
        request, size = sequence.request, self._info.page_size
        layout, kept = request.layout, sequence.kept
        if not (kept or (sequence.prefix and discoverable(request, self._info))):
            return
        tokens = _symbols(sequence, sequence.answer.tokens)
        scope = request.arrangement.scope
        # For a mere count, a history that holds all but a short run of it will do.
        for shared, earlier in () if self._info.discover else self._neighbours(scope, tokens)[:1]:
            if len(tokens) - shared < MIN_RUN_TOKENS:
                return self._touch(earlier)
        rows = RowMap.empty(len(tokens))
        if kept:
            rows.pages += kept.rows.pages
            for name in ("rows", "positions", "drift"):
                getattr(rows, name)[: layout.extent] = getattr(kept.rows, name)
        answer = np.arange(layout.extent, len(tokens))
        own = np.concatenate((_private_positions(request.arrangement), answer))
        own = own[: len(sequence.prefix) * size]
        rows.rows[own] = len(rows.pages) * size + np.arange(len(own))
        rows.positions[own] = rotary_times(request.arrangement.inputs, len(tokens))[own]
        rows.pages += [block.item for block in sequence.prefix]
        named = [request.reuse.tag, *(span.span_id for span in layout.shared)]
        sources = joined_sources(frozenset(filter(None, named)), rows.sources)
        stored = np.flatnonzero(rows.rows >= 0)
        if len(stored) < MIN_RUN_TOKENS or deleted(sources):
            return
        tokens = tokens[: stored[-1] + 1]
        found = token_fingerprints(tokens, scope)
        found = found.where(rows.rows[found.offsets] >= 0)
        marks = [*marks_of(found).values()] if self._info.discover else []
        text, tenant = scope + tokens.tobytes(), request.reuse.tenant
        history = History(text, rows, request.id, tenant, sources, marks, time.time())
        self._make_room(scope, tokens)
        self._index.add([history], found.where(rows.drift[found.offsets] < MOST_DRIFT))
        insort(self._by_text, history, key=attrgetter("text"))
        self._by_use[history] = None
        self._tokens += len(tokens)
        self.marks.update(marks)
        self.version += 1

    def drop(self, ids: Iterable[str], tenant: str) -> None:
        deleted = {*ids, ANY_SOURCE}
        self.forget(lambda each: each.tenant == tenant and not deleted.isdisjoint(each.sources))

    def expire(self, available: Available) -> None:
        """Forgets those that are too old, and those whose KV has left every tier."""
        oldest = time.time() - self._ttl
        self.forget(
            lambda each: (
                each.used_at < oldest or not any(available(page.key) for page in each.rows.pages)
            )
        )

    def forget(self, unwanted: Callable[[History], bool]) -> None:
        for history in [*filter(unwanted, self._by_use)]:
            self._remove(history)

    def _find(
        self,
        sequence: SequenceState,
        uncut: Arrangement,
        exact_pages: list[CacheEntry],
        available: Available,
    ) -> KeptKV | None:
        size = self._info.page_size
        keys = (page.key for page in exact_pages)
        exact = size * len([*takewhile(lambda key: key in self._thin or available(key), keys)])
        if uncut.private_tokens - exact <= _LEAST_PAGES_KEPT * size:
            return None
        tokens = _symbols(sequence, [])
        keeper = _Keeper(tokens, _private_positions(uncut)[exact:-1], size, available)
        oldest = time.time() - self._ttl

        def tokens_of(history: History) -> Tokens | None:
            usable = history.used_at >= oldest and history.text.startswith(uncut.scope)
            return history.tokens if usable else None

        # A later turn goes on from its conversation as it is, however that came about.
        for length, history in self._neighbours(uncut.scope, tokens):
            if tokens_of(history) is not None:
                keeper.keep(history, CommonRun(0, length, 0))
        found = token_fingerprints(tokens, uncut.scope)
        found = found.where(keeper.wanted[found.offsets])
        for history, run in self._index.runs(tokens, found, tokens_of, keeper.worth):
            keeper.keep(history, run)

        runs = keeper.runs()
        if sum(run.end - run.start for run in runs) < _LEAST_PAGES_KEPT * size:
            return None
        for history in keeper.histories:
            self._touch(history)
        return KeptKV(keeper.rows, runs, uncut, exact_pages)

    def _rearrange(self, sequence: SequenceState, uncut: Arrangement, kept: KeptKV | None) -> None:
        request, arrangement, fork = sequence.request, uncut, None
        if kept:
            arrangement = replace(uncut, segments=tuple(_without(uncut.segments, kept.rows)))
            fork = Fork(kept.runs[0].start, kept.rows.digest, kept.rows.sources)
            if any(page.retention is Retention.MEMORY for page in kept.rows.pages):
                request = replace(request, reuse=replace(request.reuse, persist=False))
        sequence.request, sequence.kept = replace(request, arrangement=arrangement), kept
        size = self._info.page_size
        sequence.chain = PrefixChain(arrangement, request.reuse.tenant, size, fork=fork)
        sequence.chain.extend(sequence.answer.tokens, request.layout.prompt_end)

    def _neighbours(self, scope: bytes, tokens: Tokens) -> list[tuple[int, History]]:
        """Those that open most like them, with how many tokens they share, the longest first."""
        place = bisect_left(self._by_text, scope + tokens.tobytes(), key=attrgetter("text"))
        near = self._by_text[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]
        found = [(common_length(tokens, h.tokens), h) for h in near if h.text.startswith(scope)]
        return sorted(found, key=lambda pair: (-pair[0], -pair[1].used_at))

    def _touch(self, history: History) -> None:
        history.used_at = time.time()
        self._by_use.move_to_end(history)

    def _make_room(self, scope: bytes, tokens: Tokens) -> None:
        for length, earlier in self._neighbours(scope, tokens):
            if length == len(earlier.tokens):
                self._remove(earlier)
            elif length > 0.9 * len(earlier.tokens):
                self._by_use.move_to_end(earlier, last=False)
        room = _TOKENS_REMEMBERED[self._info.discover] - len(tokens)
        while self._by_use and self._tokens > room:
            self._remove(next(iter(self._by_use)))

    def _remove(self, history: History) -> None:
        self._index.remove(history)
        del self._by_use[history]
        first = bisect_left(self._by_text, history.text, key=attrgetter("text"))
        del self._by_text[self._by_text.index(history, first)]
        self._tokens -= len(history.tokens)
        for mark in history.marks:
            self.marks[mark] -= 1
            if not self.marks[mark]:
                del self.marks[mark]
        self.version += 1


class _Keeper:
    """Gathers the rows that one prompt keeps, run by run."""

    def __init__(
        self, tokens: Tokens, wanted: NDArray[np.intp], page_size: int, available: Available
    ) -> None:
        self.rows = RowMap.empty(len(tokens))
        self.histories: list[History] = []
        self.wanted = np.zeros(len(tokens), bool)
        self.wanted[wanted] = True
        self._tokens = tokens
        self._page_size = page_size
        self._available = available
        self._history_of = np.full(len(tokens), -1, np.int32)
        self._page_numbers: dict[bytes, int] = {}
        self._in_common: dict[History, int] = {}
        """How many of the tokens so far the prompt shares with each."""

    def worth(self, history: History, run: CommonRun) -> float:
        if run.end - run.start < MIN_RUN_TOKENS:
            return 0
        return float((1 / (1 + self._usable(history, run)[1])).sum())

    def keep(self, history: History, run: CommonRun) -> None:
        tokens, drift = self._usable(history, run)
        if run.start or run.shift:
            self._in_common[history] += run.end - run.start
        if len(tokens) < self._page_size:
            return
        size, theirs = self._page_size, history.rows
        page, row = np.divmod(theirs.rows[tokens + run.shift], size)
        used, which = np.unique(page, return_inverse=True)
        numbers = np.array([self._number(theirs.pages[each]) for each in used.tolist()])
        self.rows.rows[tokens] = numbers[which] * size + row
        self.rows.positions[tokens] = theirs.positions[tokens + run.shift]
        self.rows.drift[tokens] = drift
        self._history_of[tokens], self.wanted[tokens] = len(self.histories), False
        self.histories.append(history)

    def runs(self) -> list[KeptRun]:
        return [
            KeptRun(start, end, self.histories[self._history_of[start]].request)
            for start, end in _stretches(self._history_of)
            if self._history_of[start] >= 0
        ]

    def _usable(
        self, history: History, run: CommonRun
    ) -> tuple[NDArray[np.intp], NDArray[np.floating[Any]]]:
        """The tokens of a run that can be kept, and the drift that they would then have."""
        if history not in self._in_common:
            self._in_common[history] = common_length(self._tokens, history.tokens)
        theirs, there = history.rows, run.start + run.shift
        changed = run.start + there - 2 * min(self._in_common[history], run.start, there)
        moved = bool(run.start or there)
        start = run.start + SEAM_TOKENS * moved
        tokens = start + np.flatnonzero(self.wanted[start : run.end])
        rows, before = theirs.rows[tokens + run.shift], theirs.drift[tokens + run.shift]
        drift = before + np.float32(max(changed, moved)) / (2 * tokens + run.shift + 1)
        usable = (rows >= 0) & ((before < MOST_DRIFT) | (not moved))
        usable &= (tokens < len(self._tokens) - END_TOKENS) | (drift == 0)
        pages, which = np.unique(rows[usable] // self._page_size, return_inverse=True)
        held = [self._available(theirs.pages[page].key) for page in pages.tolist()]
        usable[usable] = np.array(held, bool)[which]
        return tokens[usable], drift[usable]

    def _number(self, page: CacheEntry) -> int:
        if page.key not in self._page_numbers:
            self._page_numbers[page.key] = len(self.rows.pages)
            self.rows.pages.append(page)
        return self._page_numbers[page.key]


def _symbols(sequence: SequenceState, answer: list[int]) -> Tokens:
    """Its tokens, but different images have different placeholders, so that they count as edits."""
    tokens = np.array(sequence.request.layout.tokens + answer, np.uint32)
    for each in sequence.arrangement.inputs:
        tokens[each.start : each.end] = int.from_bytes(each.identity[:4]) | 1 << 31
    return tokens


def _private_positions(arrangement: Arrangement) -> NDArray[np.intp]:
    private = (each for each in arrangement.segments if isinstance(each, Private))
    return np.concatenate([each.position + np.arange(len(each)) for each in private])


def _without(segments: Iterable[Segment], kept: RowMap) -> Iterator[Segment]:
    for segment in segments:
        if not isinstance(segment, Private):
            yield segment
            continue
        left = kept.rows[segment.position : segment.position + len(segment)] < 0
        for start, end in _stretches(left):
            if left[start]:
                yield Private(segment.tokens[start:end], segment.position + start)


def _stretches(values: NDArray[np.generic]) -> Iterator[tuple[int, int]]:
    return pairwise([0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)])
