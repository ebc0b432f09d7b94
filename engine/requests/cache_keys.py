"""The cache entries that a request would use. The router and the engine both go by these."""

from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from affix.engine.requests.arrangement import Arrangement, PreparedRequest, arrange_alone, items_of
from affix.engine.requests.layout import Shared
from affix.engine.requests.request import Reuse
from affix.engine.status import EngineInfo
from affix.kvstore.items import Item, page_key


@dataclass(frozen=True, slots=True)
class CacheDemand:
    spans: list[Item]
    prefix: list[Item]
    """The whole pages of private tokens that an exact prefix could serve, in order."""
    private_tokens: int
    """What there is to compute with every span cached and no prefix: anchors count."""


def cache_demand(request: PreparedRequest, info: EngineInfo) -> CacheDemand:
    arrangement = request.arrangement
    chain = PrefixChain(arrangement, request.reuse.tenant, info.page_size)
    private = arrangement.private_tokens + arrangement.anchor_budget
    return CacheDemand(arrangement.items, chain.before(arrangement.private_tokens - 1), private)


def span_items(spans: Sequence[Shared], reuse: Reuse, info: EngineInfo) -> list[Item]:
    keys: dict[Shared, bytes] = {}
    for span in spans:
        keys |= arrange_alone(span, reuse, info).keys
    return items_of(keys, reuse.tenant)


class PrefixChain:
    """Names each full page of a request's private tokens by all that comes before its end."""

    def __init__(self, arrangement: Arrangement, tenant: str, page_size: int) -> None:
        self.items: list[Item] = []
        self._arrangement = arrangement
        self._tenant = tenant
        self._page_size = page_size
        self._tokens = array("I")
        self._positions = array("I")
        self._spans_ahead = deque(arrangement.shared)
        for segment in arrangement.segments:
            if not isinstance(segment, Shared):
                self.extend(segment.tokens, segment.position)

    def before(self, tokens: int) -> list[Item]:
        """The pages that lie within the first `tokens` private tokens."""
        return self.items[: max(0, tokens) // self._page_size]

    def extend(self, tokens: Sequence[int], position: int) -> None:
        count = int(min(len(tokens), self._arrangement.exact_until - position))
        if count <= 0:
            return
        self._tokens.extend(tokens[:count])
        self._positions.extend(range(position, position + count))
        size = self._page_size
        for start in range(len(self.items) * size, len(self._tokens) - size + 1, size):
            self._name_page(
                self._tokens[start : start + size], self._positions[start : start + size]
            )

    def _name_page(self, tokens: "array[int]", positions: "array[int]") -> None:
        spans = b""
        while self._spans_ahead and self._spans_ahead[0].position < positions[-1]:
            span = self._spans_ahead.popleft()
            place = array("I", (span.start, span.end, span.position))
            spans += self._arrangement.keys[span] + place.tobytes()
        parent = self.items[-1].key if self.items else None
        root = parent or self._arrangement.scope
        key = page_key(root, tokens.tobytes(), positions.tobytes(), spans)
        self.items.append(Item(key, self._page_size, parent=parent, tenant=self._tenant))
