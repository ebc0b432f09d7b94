"""How far one request's anchors are settled. They are chosen a group at a time, and only once."""

import math
from array import array
from collections import deque
from collections.abc import Sequence

from affix.engine.memo import Memo
from affix.engine.requests.anchor_groups import AnchorGroup
from affix.engine.requests.arrangement import PreparedRequest
from affix.engine.requests.prefix_chain import PrefixChain

AnchorMemo = Memo[bytes, Sequence[int]]
"""Earlier requests' choices, by their group's key. Losing one costs only its probe."""
MEMO_ANCHORS = 4_000_000


def remember(memo: AnchorMemo, request: PreparedRequest, anchors: Sequence[int]) -> None:
    """Takes the anchors that a replica reported for a request."""
    chosen = request.arrangement.chosen(anchors)
    start = 0
    for group in request.arrangement.anchor_groups:
        memo.put(group.key, group.budget, array("I", chosen[start : start + group.budget]))
        start += group.budget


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
        self._unsettled = deque(request.arrangement.anchor_groups)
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
            if (anchors := self._memo.find(self._unsettled[0].key)) is None:
                break
            self.settle(anchors)
        return self._unsettled[0] if self._unsettled else None

    def settle(self, anchors: Sequence[int]) -> None:
        """Takes the next group's anchors, rising."""
        group = self._unsettled.popleft()
        if self._memo:
            self._memo.put(group.key, len(anchors), array("I", anchors))
        self.chosen += anchors
        self._chain.settle(anchors, self._unsettled[0].start if self._unsettled else math.inf)
