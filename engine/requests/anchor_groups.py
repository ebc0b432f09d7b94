"""Which of a request's spans have their anchors chosen together.

In a conversation, those are the spans that one turn brought, and that turn's text chooses. Later
turns then leave them as they are, so the history's KV stays valid.
"""

import hashlib
import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from affix.engine.requests.layout import Private, Segment, Shared
from affix.engine.requests.request import Request, Reuse
from affix.engine.status import EngineInfo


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


def anchor_groups(
    request: Request,
    segments: Sequence[Segment],
    keys: Mapping[Shared, bytes],
    ratio: float,
    info: EngineInfo,
) -> tuple[AnchorGroup, ...]:
    """`segments` are the request's as arranged, and `keys` their encodings'."""
    if not keys or not ratio:
        return ()
    selector = request.reuse.anchor_selector
    seed = request.sampling.seed if selector == "random" else None
    so_far = hashlib.sha256(
        repr((ratio, selector, seed, anchor_layers(request.reuse, info))).encode()
    )
    marker = () if info.diffusion else info.turn_marker
    # A span's last token counts towards the budget even where it has become private.
    detached = sum(map(len, request.layout.shared)) - sum(map(len, keys))
    groups: list[AnchorGroup] = []
    spans: list[Shared] = []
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
