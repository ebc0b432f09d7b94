"""How far one request's anchors are settled. They are chosen a group at a time, and only once."""

import math
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from affix.engine.requests.anchor_groups import AnchorGroup
from affix.engine.requests.arrangement import PreparedRequest
from affix.engine.requests.prefix_chain import PrefixChain
from affix.utils.memo import Memo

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
    """Anchors here are indices into the layout's tokens."""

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
