"""The cache entries that a request would use. The router and the engine both go by these."""

import math
from array import array
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from affix.engine.requests.arrangement import (
    AnchorGroup,
    Arrangement,
    PreparedRequest,
    arrange_alone,
    items_of,
)
from affix.engine.requests.layout import Shared
from affix.engine.requests.request import Reuse
from affix.engine.status import EngineInfo
from affix.kvstore.entries import CacheEntry, page_key, state_key
from affix.policies.routing.routers import Piece, StatefulPiece
from affix.utils.memo import Memo


class Fork(NamedTuple):
    """Where a prompt first reads KV that was kept from others, and so leaves the exact chain."""

    position: int
    digest: bytes
    sources: frozenset[str]


class PrefixChain:
    """Names each full page of a request's rows by all that comes before its end.

    The rows are its private tokens and its anchors, in order. So the chain reaches only as far as
    the first span whose anchors are yet to be chosen. In a block-causal model, a page also
    depends on the rest of its last row's block, and has no name until that is known.
    """

    def __init__(
        self,
        arrangement: Arrangement,
        tenant: str,
        page_size: int,
        block: int = 1,
        fork: Fork | None = None,
    ) -> None:
        self.items: list[CacheEntry] = []
        """Each has as its sources just the spans that begin since the page before."""
        self.anchor_rows: list[int] = []
        self._arrangement = arrangement
        self._tenant = tenant
        self._page_size = page_size
        self._block = block
        self._fork = fork
        self._tokens = array("I")
        self._positions = array("I")
        self._spans_ahead = deque(arrangement.shared)
        self._unlisted = deque(arrangement.sources)
        self._inputs_ahead = deque(arrangement.inputs)
        self._segments_ahead = deque(arrangement.segments)
        self._index = 0
        """That of the first segment ahead, among the layout's tokens."""
        groups = arrangement.anchor_groups
        self.settle((), groups[0].start if groups else math.inf)

    def copy(self) -> "PrefixChain":
        other = copy(self)
        other.items, other.anchor_rows = self.items[:], self.anchor_rows[:]
        other._tokens, other._positions = self._tokens[:], self._positions[:]
        other._spans_ahead, other._unlisted = self._spans_ahead.copy(), self._unlisted.copy()
        other._segments_ahead = self._segments_ahead.copy()
        other._inputs_ahead = self._inputs_ahead.copy()
        return other

    @property
    def reusable(self) -> list[CacheEntry]:
        """The pages that may come from the cache: the last known token has to be computed."""
        rows = len(self._tokens) - (not self._segments_ahead)
        return self.items[: max(0, rows) // self._page_size]

    def settle(self, anchors: Sequence[int], until: float = math.inf) -> None:
        """Goes on to a span's position, given the anchors before it as rising layout indices."""
        ahead, until = self._segments_ahead, min(until, self._arrangement.exact_until)
        while ahead and ahead[0].position < until:
            segment, first = ahead.popleft(), self._index
            self._index += len(segment)
            known = ahead[0].position if ahead else segment.position + len(segment)
            if not isinstance(segment, Shared):
                self._append(
                    segment.tokens, range(segment.position, segment.position + len(segment)), known
                )
                continue
            own = anchors[bisect_left(anchors, first) : bisect_left(anchors, self._index)]
            self.anchor_rows += range(len(self._tokens), len(self._tokens) + len(own))
            self._append(
                [segment.encoding.tokens[segment.start + index - first] for index in own],
                [segment.position + index - first for index in own],
                known,
            )

    def extend(self, generated: Sequence[int], position: int) -> None:
        """Adds tokens of the answer, if the chain reaches that far."""
        if not self._segments_ahead:
            end = position + len(generated)
            self._append(generated, range(position, end), end)

    def _append(self, tokens: Sequence[int], positions: Sequence[int], known: int) -> None:
        """With these, the chain has every row before the position `known`."""
        self._tokens.extend(tokens)
        self._positions.extend(positions)
        size, block = self._page_size, self._block
        for start in range(len(self.items) * size, len(self._tokens) - size + 1, size):
            last = self._positions[start + size - 1]
            if (unseen := last - last % block + block) > known:
                return
            seen = slice(start, bisect_left(self._positions, unseen, start + size))
            self._name_page(
                self._tokens[seen], self._positions[seen], last if block == 1 else unseen
            )

    def _name_page(self, tokens: "array[int]", positions: "array[int]", spans_before: int) -> None:
        spans = b""
        while self._spans_ahead and self._spans_ahead[0].position < spans_before:
            span = self._spans_ahead.popleft()
            place = array("I", (span.start, span.end, span.position))
            spans += self._arrangement.keys[span] + place.tobytes() + self._arrangement.calibration
        while self._inputs_ahead and self._inputs_ahead[0].start <= positions[-1]:
            spans += b"with " + self._inputs_ahead.popleft().digest
        sources: list[str] = []
        if self._fork and self._fork.position < spans_before:
            spans, sources, self._fork = spans + self._fork.digest, [*self._fork.sources], None
        layers, first = self._arrangement.anchor_layers, self.anchor_rows[:1]
        if layers and first and first[0] // self._page_size == len(self.items):
            spans += b"anchors in %d layers" % layers
        parent = self.items[-1].key if self.items else None
        root = parent or self._arrangement.scope
        key = page_key(root, tokens.tobytes(), positions.tobytes(), spans)
        # The key leaves out a span whose first token is the page's last row.
        while self._unlisted and self._unlisted[0][0] <= max(spans_before - 1, positions[-1]):
            sources.append(self._unlisted.popleft()[1])
        self.items.append(
            CacheEntry(
                key, self._page_size, (), parent, tenant=self._tenant, sources=frozenset(sources)
            )
        )


MEMO_ANCHORS = 4_000_000


@dataclass(frozen=True, slots=True)
class _MemoKey:
    group: bytes
    tenant: str
    ids: frozenset[str] = field(compare=False)
    """The spans and the response of the request that chose."""


class AnchorMemo(Memo[_MemoKey, Sequence[int]]):
    """Earlier requests' choices. Losing one costs only its probe."""

    def __init__(self) -> None:
        super().__init__(MEMO_ANCHORS)

    def remember(self, request: PreparedRequest, anchors: Sequence[int]) -> None:
        """Takes the anchors that a replica reported for a request."""
        chosen = iter(request.arrangement.chosen(anchors))
        for group, key in _keyed_groups(request):
            self.put(key, group.budget + len(key.ids), array("I", islice(chosen, group.budget)))

    def drop(self, ids: Iterable[str], tenant: str) -> None:
        deleted = set(ids)
        self.forget(lambda key: key.tenant == tenant and not deleted.isdisjoint(key.ids))


def _keyed_groups(request: PreparedRequest) -> list[tuple[AnchorGroup, _MemoKey]]:
    groups, reuse = request.arrangement.anchor_groups, request.reuse
    ids = frozenset(
        [reuse.tag, *(span.span_id for span in request.layout.shared)] if groups else ()
    )
    return [(group, _MemoKey(group.key, reuse.tenant, ids)) for group in groups]


class AnchorChoice:
    """Settles a request's anchors a group at a time, as indices into the layout's tokens."""

    def __init__(
        self, request: PreparedRequest, chain: PrefixChain, memo: AnchorMemo | None
    ) -> None:
        self.chosen: list[int] = []
        """Rising."""
        self._chain = chain
        self._memo = memo
        self._always = request.arrangement.always_recomputed
        self._keys = dict(_keyed_groups(request))
        self._unsettled = deque(self._keys)
        if request.resume.anchors is not None:
            self.chosen = request.arrangement.chosen(request.resume.anchors)
            self._unsettled.clear()
            chain.settle(self.chosen)
        self.next_group()

    @property
    def settled(self) -> bool:
        return not self._unsettled

    @property
    def all(self) -> tuple[int, ...]:
        """With the span tokens that are recomputed whatever is chosen."""
        return tuple(sorted((*self.chosen, *self._always)))

    def next_group(self) -> AnchorGroup | None:
        """The first group that has to be chosen, after settling those that are remembered."""
        while self._unsettled and self._memo:
            if (anchors := self._memo.find(self._keys[self._unsettled[0]])) is None:
                break
            self.settle(anchors)
        return self._unsettled[0] if self._unsettled else None

    def forget_if(self, deleted: Callable[[frozenset[str]], bool]) -> None:
        """Takes the choices back out of the memo, if what they were made from is deleted."""
        keys = self._keys.values()
        if self._memo and keys and deleted(next(iter(keys)).ids):
            self._memo.forget(set(keys).__contains__)

    def settle(self, anchors: Sequence[int]) -> None:
        """Takes the next group's anchors, rising."""
        group = self._unsettled.popleft()
        if self._memo:
            key = self._keys[group]
            self._memo.put(key, len(anchors) + len(key.ids), array("I", anchors))
        self.chosen += anchors
        self._chain.settle(anchors, self._unsettled[0].start if self._unsettled else math.inf)


@dataclass(frozen=True, slots=True)
class CacheDemand:
    spans: list[CacheEntry]
    prefix: Sequence[Piece]
    """The whole pages of private tokens that an exact prefix could serve, in order."""
    private_tokens: int
    """What there is to compute with every span cached and no prefix: anchors count."""


def cache_demand(
    request: PreparedRequest, info: EngineInfo, anchors: AnchorMemo | None = None
) -> CacheDemand:
    """With the `anchors` of earlier turns, the prefix reaches through a conversation's history."""
    arrangement = request.arrangement
    chain = PrefixChain(arrangement, request.reuse.tenant, info.page_size, info.causal_block)
    AnchorChoice(request, chain, anchors)
    private = arrangement.private_tokens + arrangement.anchor_budget
    prefix: Sequence[Piece] = chain.reusable
    if info.recurrent:
        prefix = [
            StatefulPiece(page.key, page.tokens, state_key(page.key)) for page in chain.reusable
        ]
    return CacheDemand(arrangement.items, prefix, private)


def excerpt_pages(arrangement: Arrangement, page_size: int) -> dict[bytes, dict[int, CacheEntry]]:
    """For each encoding that is read only in excerpts, entries for the pages that those lie in."""
    read = defaultdict[bytes, set[int]](set)
    for span, key in arrangement.keys.items():
        read[key].update(range(span.start // page_size, -(-span.end // page_size)))
    whole = {key for span, key in arrangement.keys.items() if not span.excerpt}
    return {
        item.key: {
            number: CacheEntry(
                page_key(item.key, b"", b"%d" % number, b"excerpt"),
                min(page_size, item.tokens - number * page_size),
                tenant=item.tenant,
                sources=frozenset(item.span_ids),
            )
            for number in sorted(read[item.key])
        }
        for item in arrangement.items
        if item.key not in whole and len(read[item.key]) * page_size < item.tokens
    }


def span_items(spans: Sequence[Shared], reuse: Reuse, info: EngineInfo) -> list[CacheEntry]:
    keys: dict[Shared, bytes] = {}
    for span in spans:
        keys |= arrange_alone(span, reuse, info).keys
    return items_of(keys, reuse.tenant, info)
