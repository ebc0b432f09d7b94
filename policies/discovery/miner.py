"""Finds token sequences that recur across requests at any position, and promotes them to spans.

A sketch notices chunks that were seen before. A run of them is compared with its earlier sighting,
so a span's ends are exact, not chunk edges. That sighting is found among recent requests, or among
candidates: runs that have recurred but aren't spans yet, which one-off text can't push out.
"""

import hashlib
import time
from array import array
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from affix.policies.discovery.sketches import Chunks, FrequencySketch, RecentPrefixes, Tokens

MIN_TOKENS = 48
MAX_TOKENS = 4096
SLACK = 16
"""How many tokens a request may lack at each end of a span, such as a separator."""

_USE_COST = 16
"""What reading one more span costs a request, in tokens of prefill."""
_MIN_RUN = 16
_COMPARISONS_PER_TOKEN = 16
_LAPSES_KEPT = 1024


@dataclass(slots=True, eq=False, weakref_slot=True)
class Recurring:
    """A span, or text that may become one."""

    scope: Hashable
    tokens: Tokens = field(repr=False)
    chunks: dict[int, int] = field(repr=False)
    """Where each chunk starts, by hash."""
    uses: int
    created: float
    last_used: float


class MinedMatch(NamedTuple):
    """A request holds `found.tokens[offset:]` at `part`."""

    found: Recurring
    offset: int
    part: range

    @property
    def missing_at_end(self) -> int:
        return len(self.found.tokens) - self.offset - len(self.part)


class SpanMiner:
    """Not thread-safe. Requests only ever match what their own scope has sent.

    No span holds one of the `boundaries`. `exact_prefixes` says that a prefix cache serves text
    that recurs behind the same tokens. `max_tokens` bounds the spans; other text that is
    kept takes half as much again.
    """

    def __init__(
        self,
        *,
        boundaries: Collection[int] = (),
        head_tokens: int = 0,
        anchor_ratio: float = 0.2,
        exact_prefixes: bool = True,
        ttl: float = 600.0,
        max_tokens: int = 2**21,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.ttl = ttl
        self._is_boundary = np.zeros(max(boundaries, default=0) + 2, dtype=bool)
        self._is_boundary[list(boundaries)] = True
        self._head_tokens = head_tokens
        self._anchor_ratio = anchor_ratio
        self._exact_prefixes = exact_prefixes
        self._clock = clock
        self._sketch = FrequencySketch()
        self._prefixes = RecentPrefixes()
        self._recent = _ChunkIndex(max_tokens // 4)
        self._candidates = _ChunkIndex(max_tokens // 4)
        self._spans = _ChunkIndex(max_tokens)
        self._lapsed: deque[Recurring] = deque(maxlen=_LAPSES_KEPT)

    def scan(
        self, scope: Hashable, tokens: Sequence[int], open_parts: Sequence[range], prompt_end: int
    ) -> list[MinedMatch]:
        """Learns from a request, and returns the spans in its `open_parts`, in order."""
        if len(tokens) < MIN_TOKENS:
            return []
        request = _ScannedRequest(scope, np.frombuffer(array("I", tokens), np.uint32), self._trim())
        history = self._note_history(request, prompt_end)
        matches: list[MinedMatch] = []
        for part in self._split(request.tokens, open_parts):
            known = list(self._use_spans(request, part))
            matches += known
            for gap in _gaps(part, [match.part for match in known]):
                in_history = min(history, gap.stop) if gap.start < prompt_end else 0
                if len(new := range(max(gap.start, in_history), gap.stop)) >= MIN_TOKENS:
                    matches += self._learn(request, new)
        self._trim()
        return sorted(matches, key=lambda match: match.part.start)

    def spans(self) -> list[Recurring]:
        self._trim()
        return list(self._spans.entries)

    def forget(self, span: Recurring) -> None:
        self._spans.remove(span)

    def lapsed(self) -> list[Recurring]:
        """The spans that expired or made room since the last call; the latest, if very many."""
        self._trim()
        return [self._lapsed.popleft() for _ in range(len(self._lapsed))]

    def _trim(self) -> float:
        now = self._clock()
        self._recent.trim(now - self.ttl)
        self._candidates.trim(now - self.ttl)
        self._lapsed += self._spans.trim(now - self.ttl)
        return now

    def _note_history(self, request: "_ScannedRequest", prompt_end: int) -> int:
        """How much of the prompt only repeats an earlier one's start, as a growing chat does."""
        prefixes = request.chunks.prefixes
        history = self._prefixes.longest(prefixes[:prompt_end])
        self._prefixes.add(prefixes[:prompt_end][-1:])
        if self._exact_prefixes:
            self._prefixes.add(request.chunks.prefixes_at_cuts)
        return history

    def _split(self, tokens: Tokens, parts: Sequence[range]) -> Iterator[range]:
        for part in parts:
            marks = self._is_boundary.take(tokens[part.start : part.stop], mode="clip")
            edges = [part.start + mark for mark in marks.nonzero()[0].tolist()]
            yield from _gaps(part, [range(edge, edge + 1) for edge in edges])

    def _use_spans(self, request: "_ScannedRequest", part: range) -> Iterator[MinedMatch]:
        for key, start in request.chunk_starts(part):
            if start < part.start or (span := self._spans.index.get(key)) is None:
                continue
            match = request.align(span, key, start, part)
            if match and max(match.offset, match.missing_at_end) <= SLACK:
                self._spans.touch(span, request.now)
                yield match
                part = range(match.part.stop, part.stop)

    def _learn(self, request: "_ScannedRequest", gap: range) -> Iterator[MinedMatch]:
        inside = request.chunks.within(gap)
        seen = self._sketch.add(request.chunks.hashes[inside]) > 0
        # Chunk i is cuts[i + 1] to cuts[i + 2]; the gap's ragged ends stand as chunks too.
        cuts = [gap.start, *request.chunks.cuts[inside.start : inside.stop + 1], gap.stop]
        edges = np.diff(seen, prepend=False, append=False).nonzero()[0].tolist()
        rest = gap
        for first, stop in zip(edges[::2], edges[1::2], strict=True):
            run = range(max(cuts[first + 1], rest.start), cuts[stop + 1])
            while len(run) >= _MIN_RUN and (match := self._find_earlier(request, run, rest)):
                yield from self._sight(request, match)
                run, rest = range(match.part.stop, run.stop), range(match.part.stop, gap.stop)
            # Seen too long ago to compare with. Its true ends lie in the chunks beside it.
            around = range(max(cuts[max(first - 1, 0)], rest.start), cuts[stop : stop + 4][-1])
            if len(run) >= _MIN_RUN and len(around) >= MIN_TOKENS:
                self._candidates.add(request.keep(around, uses=2))
        self._recent.add(request.keep(gap, uses=1))

    def _find_earlier(
        self, request: "_ScannedRequest", run: range, gap: range
    ) -> MinedMatch | None:
        for key, start in request.chunk_starts(run):
            for library in (self._candidates, self._recent):
                earlier = library.index.get(key)
                if earlier is None or earlier in request.kept:
                    continue
                match = request.align(earlier, key, start, gap)
                if match and len(match.part) >= MIN_TOKENS:
                    return match
        return None

    def _sight(self, request: "_ScannedRequest", match: MinedMatch) -> Iterator[MinedMatch]:
        """Promotes what two sightings share, if as many uses again would repay it."""
        if match.found in self._candidates.entries:
            self._candidates.remove(match.found)
        part, repeats = match.part, match.found.uses
        # This request must compute these tokens anyway, so encoding them adds only the head.
        per_use = self._anchor_ratio * len(part) + _USE_COST
        if repeats * (len(part) - per_use) < self._head_tokens + per_use:
            self._candidates.add(request.keep(part, uses=repeats + 1))
            return
        pieces = -(-len(part) // MAX_TOKENS)
        edges = [part.start + len(part) * index // pieces for index in range(pieces + 1)]
        for start, stop in pairwise(edges):
            span = request.keep(range(start, stop), uses=1)
            self._spans.add(span)
            yield MinedMatch(span, 0, range(start, stop))


class _ScannedRequest:
    def __init__(self, scope: Hashable, tokens: Tokens, now: float) -> None:
        self.scope = scope
        self.tokens = tokens
        self.now = now
        seed = hashlib.blake2b(repr(scope).encode(), digest_size=8).digest()
        self.chunks = Chunks(tokens, int.from_bytes(seed))
        self.kept: set[Recurring] = set()
        self._tried: set[tuple[Recurring, int]] = set()
        # Periodic text aligns in many ways, and trying them all would take quadratic time.
        self._comparisons_left = _COMPARISONS_PER_TOKEN * len(tokens)

    def chunk_starts(self, part: range) -> Iterator[tuple[int, int]]:
        inside = self.chunks.within(part)
        return zip(self.chunks.hashes[inside].tolist(), self.chunks.cuts[inside], strict=True)

    def keep(self, part: range, uses: int) -> Recurring:
        chunks = {key: start - part.start for key, start in self.chunk_starts(part)}
        tokens = self.tokens[part.start : part.stop].copy()
        kept = Recurring(self.scope, tokens, chunks, uses, self.now, self.now)
        self.kept.add(kept)
        return kept

    def align(self, other: Recurring, key: int, start: int, part: range) -> MinedMatch | None:
        """The longest stretch of `part` around a common chunk that equals `other`."""
        origin = start - other.chunks[key]
        if other.scope != self.scope or (other, origin) in self._tried:
            return None
        low, high = max(origin, part.start), min(origin + len(other.tokens), part.stop)
        self._comparisons_left -= high - low
        if self._comparisons_left < 0:
            return None
        self._tried.add((other, origin))
        ours, theirs = self.tokens[low:high], other.tokens[low - origin : high - origin]
        differ = (ours != theirs).nonzero()[0]
        after = bisect_left(differ, start - low)
        high = low + int(differ[after]) if after < len(differ) else high
        low = low + int(differ[after - 1]) + 1 if after else low
        return MinedMatch(other, low - origin, range(low, high))


class _ChunkIndex:
    """Sequences in order of last use, found by any of their chunks."""

    def __init__(self, max_tokens: int) -> None:
        self._room = max_tokens
        self.entries: OrderedDict[Recurring, None] = OrderedDict()
        self.index: dict[int, Recurring] = {}

    def add(self, entry: Recurring) -> None:
        self.entries[entry] = None
        self.index.update(dict.fromkeys(entry.chunks, entry))
        self._room -= len(entry.tokens)

    def touch(self, entry: Recurring, now: float) -> None:
        entry.uses += 1
        entry.last_used = now
        self.entries.move_to_end(entry)

    def remove(self, entry: Recurring) -> None:
        del self.entries[entry]
        self._room += len(entry.tokens)
        for key in entry.chunks:
            if self.index.get(key) is entry:
                del self.index[key]

    def trim(self, oldest: float) -> list[Recurring]:
        removed = []
        while self.entries:
            entry = next(iter(self.entries))
            if self._room >= 0 and entry.last_used > oldest:
                break
            self.remove(entry)
            removed.append(entry)
        return removed


def _gaps(whole: range, taken: list[range]) -> Iterator[range]:
    """What is left of `whole`, where long enough to hold a span."""
    starts = [whole.start, *(part.stop for part in taken)]
    stops = [*(part.start for part in taken), whole.stop]
    return (
        range(*gap)
        for gap in zip(starts, stops, strict=True)
        if gap[1] - gap[0] >= MIN_TOKENS - SLACK
    )
