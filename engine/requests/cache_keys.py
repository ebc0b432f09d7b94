"""The cache entries that a request would use. The router and the engine both go by these."""

from collections.abc import Sequence
from dataclasses import dataclass

from affix.engine.requests.anchor_choice import AnchorChoice, AnchorMemo
from affix.engine.requests.arrangement import PreparedRequest, arrange_alone, items_of
from affix.engine.requests.layout import Shared
from affix.engine.requests.prefix_chain import PrefixChain
from affix.engine.requests.request import Reuse
from affix.engine.status import EngineInfo
from affix.kvstore.items import Item


@dataclass(frozen=True, slots=True)
class CacheDemand:
    spans: list[Item]
    prefix: list[Item]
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
    return CacheDemand(arrangement.items, chain.reusable, private)


def span_items(spans: Sequence[Shared], reuse: Reuse, info: EngineInfo) -> list[Item]:
    keys: dict[Shared, bytes] = {}
    for span in spans:
        keys |= arrange_alone(span, reuse, info).keys
    return items_of(keys, reuse.tenant)
