"""A request's layout as it will be computed: what is shared, what is private, and the anchors.

Spans that one turn brought have their anchors chosen together, by that turn's text. Later turns
then leave them as they are, so the history's KV stays valid.
"""

import hashlib
import math
from array import array
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

from affix.engine.requests.layout import Encoding, InputRange, Private, Segment, Shared, clipped
from affix.engine.requests.request import Request, Reuse
from affix.engine.requests.span_states import cut_at_states, effect_tokens
from affix.engine.status import EngineInfo
from affix.kvstore.entries import CacheEntry, encoding_key, scope_key


@dataclass(frozen=True, slots=True)
class AnchorGroup:
    start: int
    """The position of its first span."""
    end: int
    """The position at which its turn ends."""
    budget: int
    """How many anchors it has."""
    key: bytes
    """Hashes all that a causal model's choice of them depends on."""


def anchor_layers(reuse: Reuse, info: EngineInfo) -> int | None:
    """How many layers recompute an anchor's KV. None for all."""
    # The first layer's KV never depends on context.
    layers = max(2, round(reuse.anchor_depth * info.layers))
    return layers if layers < info.layers else None


def _anchor_groups(
    request: Request,
    segments: Sequence[Segment],
    keys: Mapping[Shared, bytes],
    inputs: Sequence[InputRange],
    ratio: float,
    info: EngineInfo,
) -> tuple[AnchorGroup, ...]:
    """`segments` are the request's as arranged, and `keys` their encodings'."""
    if not keys or not ratio or info.recurrent:
        return ()
    selector = request.reuse.anchor_selector
    seed = request.sampling.seed if selector == "random" else None
    so_far = hashlib.sha256(
        repr((ratio, selector, seed, anchor_layers(request.reuse, info))).encode()
        + calibration_of(request, keys, info)
    )
    marker = () if info.diffusion else info.turn_marker
    # A span's last token counts towards the budget even where it has become private.
    detached = sum(map(len, request.layout.shared)) - sum(map(len, keys))
    groups: list[AnchorGroup] = []
    spans: list[Shared] = []
    ahead = deque(inputs)
    for segment, ends_turn in _cut_at_turns(segments, marker):
        if isinstance(segment, Shared):
            spans.append(segment)
            place = array("q", (-1, segment.position, segment.start, segment.end))
            so_far.update(place.tobytes() + keys[segment])
        else:
            so_far.update(array("q", (-2, segment.position, *segment.tokens)))
        end = segment.position + len(segment)
        last = end == segments[-1].position + len(segments[-1])
        if spans and (ends_turn or last):
            tokens = sum(map(len, spans))
            # Rounded first, or 0.2 of 15 tokens would be 4.
            budget = math.ceil(round(ratio * (tokens + last * detached), 9))
            so_far.update(array("q", (-3, budget)))
            while ahead and ahead[0].start < end:
                so_far.update(ahead.popleft().digest)
            groups.append(AnchorGroup(spans[0].position, end, min(budget, tokens), so_far.digest()))
            spans = []
    return tuple(groups)


def _cut_at_turns(
    segments: Sequence[Segment], marker: tuple[int, ...]
) -> Iterator[tuple[Segment, bool]]:
    """The segments, cut after each marker, and whether each piece ends with one."""
    for segment in segments:
        if isinstance(segment, Shared):
            yield segment, False
            continue
        tokens, done = segment.tokens, 0
        for end in _marker_ends(tokens, marker):
            yield Private(tokens[done:end], segment.position + done), True
            done = end
        if done < len(tokens):
            yield Private(tokens[done:], segment.position + done), False


def _marker_ends(tokens: tuple[int, ...], marker: tuple[int, ...]) -> Iterator[int]:
    at = 0
    while marker:
        try:
            at = tokens.index(marker[0], at)
        except ValueError:
            return
        if tokens[at : at + len(marker)] == marker:
            at += len(marker)
            yield at
        else:
            at += 1


DEFAULT_DIFFUSION_RATIO = 0.2
DEFAULT_DIFFUSION_TOKENS = 256
_ENDLESS = 1 << 30


@dataclass(frozen=True, slots=True)
class Arrangement:
    segments: tuple[Segment, ...]
    """The layout's tokens, in its order, all at absolute positions."""
    scope: bytes
    keys: dict[Shared, bytes]
    """Each shared segment's encoding."""
    items: list[CacheEntry]
    """The distinct encodings."""
    lead_ins: dict[Encoding, CacheEntry]
    """What must be on the device while those are computed."""
    anchor_groups: tuple[AnchorGroup, ...]
    always_recomputed: tuple[int, ...]
    """Span tokens that became private, as indices into the layout's tokens."""
    exact_until: float
    """The KV of private tokens and anchors is cached only before this position."""
    anchor_layers: int | None = None
    """In the later layers, anchors keep their span's KV. None if there are no such layers."""
    inputs: tuple[InputRange, ...] = ()
    """The layout's and its spans', in rising order of position."""
    sources: tuple[tuple[int, str], ...] = ()
    """The position and id of each of the layout's spans, even those that became private."""
    calibration: bytes = b""
    """The digest of the calibration that corrects its spans, if one does."""
    moved: Mapping[Shared, int] = field(default_factory=dict)
    """The positions that it corrects each for."""
    private_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        private = (segment for segment in self.segments if isinstance(segment, Private))
        object.__setattr__(self, "private_tokens", sum(map(len, private)))

    @property
    def shared(self) -> list[Shared]:
        return [segment for segment in self.segments if isinstance(segment, Shared)]

    @property
    def anchor_budget(self) -> int:
        return sum(group.budget for group in self.anchor_groups)

    def chosen(self, anchors: Iterable[int]) -> list[int]:
        """Those of a report's anchors that a selector chose, rising."""
        return sorted(set(anchors).difference(self.always_recomputed))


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
    return DEFAULT_DIFFUSION_TOKENS if info.bidirectional else 1


def arrange(request: Request, info: EngineInfo) -> Arrangement:
    layout, reuse = request.layout, request.reuse
    ratio = anchor_ratio(reuse, info)
    region_end = layout.prompt_end + least_generated(request, info)
    suffix = [replace(part, position=part.position + region_end) for part in layout.suffix]
    segments: list[Segment] = [*layout.prompt, *suffix]
    spans = [segment for segment in segments if isinstance(segment, Shared)]
    adapted = _adapted(request)
    inputs = [*layout.inputs, *adapted]
    for span in spans:
        inputs += clipped(span.encoding.inputs, span.start, span.end, span.position)
    inputs.sort(key=lambda each: each.start)
    uncached = not reuse.cache or request.sampling.prompt_logprobs is not None

    recomputed: tuple[int, ...] = ()
    segments, invoking = _without_span_around(segments, adapted[0].start if adapted else 0)
    last = segments[len(layout.prompt) - 1] if layout.prompt else None
    if uncached or ratio == 1:
        recomputed = () if uncached else tuple(_shared_indices(segments))
        segments = [Private(segment.tokens, segment.position) for segment in segments]
    elif info.recurrent:
        segments, recomputed = cut_at_states(segments, ratio)
    elif isinstance(last, Shared) and (info.shifted_logits or not info.diffusion):
        # This token's output predicts the first generated one, and no cache holds outputs.
        recomputed = (sum(map(len, layout.prompt)) - 1,)
        index = len(layout.prompt) - 1
        segments[index : index + 1] = _detach_last_token(last)

    segments = [
        fitted(_under([*layout.inputs, *adapted], part), info) if isinstance(part, Shared) else part
        for part in segments
    ]
    shared = [segment for segment in segments if isinstance(segment, Shared)]
    scope = scope_key(info.identity, reuse.tenant, reuse.salt)
    keys = {span: key_of(span, scope, info) for span in shared}

    calibration = calibration_of(request, shared, info)
    moved = {span: distance_moved(span, info.calibrated_reach) for span in shared if calibration}

    exact_until = math.inf
    if uncached or info.bidirectional:
        exact_until = 0
    elif spans and (ratio == 1 or reuse.anchors_only):
        exact_until = spans[0].position
    elif ratio and any(i.image and i.image.bidirectional for s in spans for i in s.encoding.inputs):
        exact_until = spans[0].position  # Their anchors see later ones, which no page's key covers.
    return Arrangement(
        segments=tuple(segments),
        scope=scope,
        keys=keys,
        items=items_of(keys, reuse.tenant, info),
        lead_ins=_lead_ins(shared, scope, reuse.tenant, info),
        anchor_groups=_anchor_groups(request, segments, keys, inputs, ratio, info),
        always_recomputed=recomputed if uncached else tuple(sorted((*recomputed, *invoking))),
        exact_until=exact_until,
        anchor_layers=anchor_layers(reuse, info),
        inputs=tuple(inputs),
        sources=tuple((span.position, span.span_id) for span in spans),
        calibration=calibration,
        moved=moved,
    )


def calibration_of(request: Request, spans: Collection[Shared], info: EngineInfo) -> bytes:
    return info.calibration if spans and request.reuse.calibrated else b""


def distance_moved(span: Shared, reach: int) -> int:
    """From where its middle was encoded, within the positions that a calibration was fitted on."""
    if any(each.embedded for each in span.encoding.inputs):
        return 0  # It was fitted on text.
    middle = span.position + len(span) // 2
    return min(middle, reach) - min(middle - span.shift, reach)


def arrange_alone(span: Shared, reuse: Reuse, info: EngineInfo) -> Arrangement:
    """Just one span, to bring it to the device."""
    span = fitted(span, info)
    scope = scope_key(info.identity, reuse.tenant, reuse.salt)
    keys = {span: key_of(span, scope, info)}
    items, lead_ins = (
        items_of(keys, reuse.tenant, info),
        _lead_ins([span], scope, reuse.tenant, info),
    )
    return Arrangement((span,), scope, keys, items, lead_ins, (), (), 0)


def anchor_ratio(reuse: Reuse, info: EngineInfo) -> float:
    if reuse.anchor_ratio is not None:
        return reuse.anchor_ratio
    return DEFAULT_DIFFUSION_RATIO if info.bidirectional else 0.0


def fitted(span: Shared, info: EngineInfo) -> Shared:
    """Cuts the unread context that would fall outside the model's positions."""
    encoding, first = span.encoding, span.position - span.start
    room = info.max_model_len - len(encoding.tokens)
    # With learned positions, the tokens are encoded where they are used.
    lead_room = max(0, min(room, first) if info.absolute_positions else room)
    if encoding.lead_in and encoding.offset > lead_room:
        inputs = clipped(encoding.lead_in.inputs, 0, lead_room)
        tokens = encoding.lead_in.tokens[:lead_room]
        kept = Encoding(tokens, lead_room, inputs=inputs) if lead_room else None
        encoding = replace(encoding, lead_in=kept)
        span = replace(span, encoding=encoding)
    if not info.absolute_positions or 0 <= first <= room:
        return span
    cut = max(0, -first)
    tokens = encoding.tokens[cut : info.max_model_len - first]
    inputs = clipped(encoding.inputs, cut, cut + len(tokens))
    encoding = Encoding(tokens, max(0, encoding.head - cut), inputs=inputs)
    return replace(span, encoding=encoding, start=span.start - cut, end=span.end - cut)


def encoding_offset(span: Shared, info: EngineInfo) -> int:
    """How far the tokens after the head are moved while they are encoded."""
    return span.shift if info.absolute_positions else 0


def key_of(span: Shared, scope: bytes, info: EngineInfo) -> bytes:
    digest = span.encoding.digest + b" and its effect" * info.recurrent
    return encoding_key(scope, digest, encoding_offset(span, info))


def items_of(keys: dict[Shared, bytes], tenant: str, info: EngineInfo) -> list[CacheEntry]:
    readers: dict[bytes, list[Shared]] = {}
    for span, key in keys.items():
        readers.setdefault(key, []).append(span)
    return [
        CacheEntry(
            key,
            len(spans[0].encoding.tokens) + effect_tokens(spans[0].encoding, info),
            span_ids=tuple(dict.fromkeys(span.span_id for span in spans)),
            union=spans[0].union,
            tenant=tenant,
            text_tokens=spans[0].encoding.text_tokens,
            cost=_cost_of(spans[0].encoding, info),
        )
        for key, spans in readers.items()
    ]


def _cost_of(encoding: Encoding, info: EngineInfo) -> int:
    """A stored effect takes room and saves nothing more, while an image saves the tower's work."""
    pictured = sum(each.length for each in encoding.inputs if each.image)
    return len(encoding.tokens) + round(pictured * info.tower_cost)


def _lead_ins(
    spans: list[Shared], scope: bytes, tenant: str, info: EngineInfo
) -> dict[Encoding, CacheEntry]:
    """A lead-in may be declared text too, so it goes with a span that is encoded behind it."""
    readers = {span.encoding.lead_in: frozenset([span.span_id]) for span in spans}
    return {
        each: CacheEntry(
            encoding_key(scope, each.digest),
            len(each.tokens) + info.state_tokens,
            tenant=tenant,
            sources=ids,
            cost=len(each.tokens),
        )
        for each, ids in readers.items()
        if each
    }


def _adapted(request: Request) -> list[InputRange]:
    """Where its adapter acts. As in peft, an activated one that isn't invoked acts nowhere."""
    if not (adapter := request.adapter):
        return []
    prompt, start = request.layout.prompt, 0
    if wanted := array("I", adapter.invocation).tobytes():
        tokens = b"".join(array("I", segment.tokens).tobytes() for segment in prompt)
        at = tokens.rfind(wanted)
        while at > 0 and at % 4:
            at = tokens.rfind(wanted, 0, at + len(wanted) - 1)
        if at < 0:
            return []
        positions = chain(*(range(each.position, each.position + len(each)) for each in prompt))
        start = next(islice(positions, at // 4, None))
    return [InputRange(start, _ENDLESS, adapter.digest, adapter=adapter.digest)]


def _without_span_around(segments: list[Segment], position: int) -> tuple[list[Segment], range]:
    """No cache holds a span that an adapter enters midway. Gives its indices, as it is private."""
    for index, span in enumerate(segments):
        if isinstance(span, Shared) and span.position < position < span.position + len(span):
            before, after = segments[:index], segments[index + 1 :]
            indices = range(first := sum(map(len, before)), first + len(span))
            return [*before, Private(span.tokens, span.position), *after], indices
    return segments, range(0)


def _under(inputs: Sequence[InputRange], span: Shared) -> Shared:
    """A span is encoded wholly under an identity that covers it, and so is its lead-in."""

    def under(encoding: Encoding) -> Encoding:
        added = (replace(each, start=0, length=len(encoding.tokens)) for each in covering)
        lead_in = encoding.lead_in and under(encoding.lead_in)
        return replace(encoding, inputs=(*encoding.inputs, *added), lead_in=lead_in)

    covering = [each for each in inputs if each.start <= span.position < each.end]
    return replace(span, encoding=under(span.encoding)) if covering else span


def _detach_last_token(span: Shared) -> list[Segment]:
    last = Private(span.tokens[-1:], span.position + len(span) - 1)
    return [replace(span, end=span.end - 1), last] if len(span) > 1 else [last]


def _shared_indices(segments: list[Segment]) -> Iterator[int]:
    index = 0
    for segment in segments:
        if isinstance(segment, Shared):
            yield from range(index, index + len(segment))
        index += len(segment)
