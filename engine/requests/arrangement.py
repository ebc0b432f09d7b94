"""A request's layout as it will be computed: which tokens are shared, and which are private."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from affix.engine.requests.layout import Encoding, Private, Segment, Shared
from affix.engine.requests.request import Request, Reuse
from affix.engine.status import EngineInfo
from affix.kvstore.items import Item, encoding_key, scope_key

DEFAULT_DIFFUSION_RATIO = 0.2
DEFAULT_DIFFUSION_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Arrangement:
    segments: tuple[Segment, ...]
    """The layout's tokens, in its order, all at absolute positions."""
    scope: bytes
    keys: dict[Shared, bytes]
    """Each shared segment's encoding."""
    items: list[Item]
    """The distinct encodings."""
    anchor_budget: int
    always_recomputed: tuple[int, ...]
    """Span tokens that became private, as indices into the layout's tokens."""
    exact_until: float
    """Private KV before this position depends on nothing after it, so it can be cached."""

    @property
    def shared(self) -> list[Shared]:
        return [segment for segment in self.segments if isinstance(segment, Shared)]

    @property
    def private_tokens(self) -> int:
        return sum(len(segment) for segment in self.segments if isinstance(segment, Private))


@dataclass(frozen=True, slots=True)
class PreparedRequest(Request):
    """A valid request with its arrangement, which any replica of the model takes as it is.

    Its other choices and its resumptions are copies of it. Another layout, other reuse settings or
    another length make another request, to be prepared anew.
    """

    arrangement: Arrangement = field(kw_only=True, repr=False, compare=False)


def least_generated(request: Request, info: EngineInfo) -> int:
    """The tokens that need room. A causal request with no limit takes whatever there is."""
    if request.sampling.max_tokens is not None:
        return request.sampling.max_tokens
    return DEFAULT_DIFFUSION_TOKENS if info.diffusion else 1


def arrange(request: Request, info: EngineInfo) -> Arrangement:
    layout, reuse = request.layout, request.reuse
    ratio = anchor_ratio(reuse, info)
    region_end = layout.prompt_end + least_generated(request, info)
    suffix = [replace(part, position=part.position + region_end) for part in layout.suffix]
    segments: list[Segment] = [*layout.prompt, *suffix]
    spans = [segment for segment in segments if isinstance(segment, Shared)]
    uncached = not reuse.cache or request.sampling.prompt_logprobs is not None

    recomputed: tuple[int, ...] = ()
    last = layout.prompt[-1] if layout.prompt else None
    if uncached or ratio == 1:
        recomputed = () if uncached else tuple(_shared_indices(segments))
        segments = [Private(segment.tokens, segment.position) for segment in segments]
    elif isinstance(last, Shared) and (info.shifted_logits or not info.diffusion):
        # This token's output predicts the first generated one, and no cache holds outputs.
        recomputed = (sum(map(len, layout.prompt)) - 1,)
        index = len(layout.prompt) - 1
        segments[index : index + 1] = _detach_last_token(last)

    segments = [fitted(part, info) if isinstance(part, Shared) else part for part in segments]
    shared = [segment for segment in segments if isinstance(segment, Shared)]
    scope = scope_key(info.identity, reuse.tenant, reuse.salt)
    keys = {span: key_of(span, scope, info) for span in shared}
    # Rounded first, or 0.2 of 15 tokens would be 4.
    budget = math.ceil(round(ratio * sum(map(len, spans)), 9))

    exact_until = math.inf
    if uncached or info.diffusion:
        exact_until = 0
    elif spans and (ratio > 0 or reuse.anchors_only):
        exact_until = spans[0].position
    return Arrangement(
        segments=tuple(segments),
        scope=scope,
        keys=keys,
        items=items_of(keys, reuse.tenant),
        anchor_budget=min(budget, sum(map(len, shared))),
        always_recomputed=recomputed,
        exact_until=exact_until,
    )


def arrange_alone(span: Shared, reuse: Reuse, info: EngineInfo) -> Arrangement:
    """Just one span, to bring it to the device."""
    span = fitted(span, info)
    scope = scope_key(info.identity, reuse.tenant, reuse.salt)
    keys = {span: key_of(span, scope, info)}
    return Arrangement((span,), scope, keys, items_of(keys, reuse.tenant), 0, (), 0)


def anchor_ratio(reuse: Reuse, info: EngineInfo) -> float:
    if reuse.anchor_ratio is not None:
        return reuse.anchor_ratio
    return DEFAULT_DIFFUSION_RATIO if info.diffusion else 0.0


def fitted(span: Shared, info: EngineInfo) -> Shared:
    """With learned positions, cuts the context that would fall outside the model's table."""
    tokens, shift = span.encoding.tokens, span.shift
    if not info.absolute_positions or 0 <= shift <= info.max_model_len - len(tokens):
        return span
    cut = max(0, -shift)
    encoding = Encoding(tokens[cut : info.max_model_len - shift], max(0, span.encoding.head - cut))
    return replace(span, encoding=encoding, start=span.start - cut, end=span.end - cut)


def encoding_offset(span: Shared, info: EngineInfo) -> int:
    """How far the tokens after the head are moved while they are encoded."""
    return span.shift if info.absolute_positions else 0


def key_of(span: Shared, scope: bytes, info: EngineInfo) -> bytes:
    return encoding_key(scope, span.encoding.digest, encoding_offset(span, info))


def items_of(keys: dict[Shared, bytes], tenant: str) -> list[Item]:
    readers: dict[bytes, list[Shared]] = {}
    for span, key in keys.items():
        readers.setdefault(key, []).append(span)
    return [
        Item(
            key,
            len(spans[0].encoding.tokens),
            span_ids=tuple(dict.fromkeys(span.span_id for span in spans)),
            union=spans[0].union,
            tenant=tenant,
        )
        for key, spans in readers.items()
    ]


def _detach_last_token(span: Shared) -> list[Segment]:
    last = Private(span.tokens[-1:], span.position + len(span) - 1)
    return [replace(span, end=span.end - 1), last] if len(span) > 1 else [last]


def _shared_indices(segments: list[Segment]) -> Iterator[int]:
    index = 0
    for segment in segments:
        if isinstance(segment, Shared):
            yield from range(index, index + len(segment))
        index += len(segment)
