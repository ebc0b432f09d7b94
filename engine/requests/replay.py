"""How a model with recurrent layers reads spans.

Its attention layers read a span's pages, as any model's do. Its recurrent layers go through only
the span's last tokens, which are computed again in context. A span that follows just what it was
encoded behind brings the state that was stored with it instead, and is exact.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from affix.engine.requests.layout import Encoding, InputRange, Private, Segment, Shared
from affix.engine.status import EngineInfo

LEAST_REPLAYED = 16


class Replay(NamedTuple):
    segments: list[Segment]
    recomputed: tuple[int, ...]
    """The span tokens that became private, as indices into the layout's tokens."""
    restores_state: bool
    """The first shared segment that is left ends where its encoding's state was taken."""


def stored_state_tokens(encoding: Encoding, info: EngineInfo) -> int:
    """The slots that follow a span's own, for its state before its last token.

    No prompt opens with the neutral lead-in, so a span behind that has no use for one.
    """
    neutral = encoding.lead_in and encoding.lead_in.digest == info.neutral_lead_in
    return 0 if neutral else info.state_tokens


def replay(
    segments: Sequence[Segment], inputs: Sequence[InputRange], ratio: float, info: EngineInfo
) -> Replay:
    cut: list[Segment] = []
    recomputed: list[int] = []
    restores_state, end = False, 0
    for segment in segments:
        end += len(segment)
        if isinstance(segment, Private):
            cut.append(segment)
            continue
        rows = max(LEAST_REPLAYED, math.ceil(round(ratio * len(segment), 9)))
        if not recomputed and _follows_its_context(segment, cut):
            whole = segment.end == len(segment.encoding.tokens) and not segment.excerpt
            plain = not any(each.start < segment.position for each in inputs)
            stored = bool(stored_state_tokens(segment.encoding, info))
            restores_state = whole and plain and stored and len(segment) > 1
            # Without a state, it is left to the exact prefix cache.
            rows = 1 if restores_state else len(segment)
        if (read := max(0, len(segment) - rows)) > 0:
            cut.append(replace(segment, end=segment.start + read))
        cut.append(Private(segment.tokens[read:], segment.position + read))
        recomputed += range(end - len(segment) + read, end)
    return Replay(cut, tuple(recomputed), restores_state)


def _follows_its_context(span: Shared, before: Sequence[Segment]) -> bool:
    encoding = span.encoding
    context = (
        *(encoding.lead_in.tokens if encoding.lead_in else ()),
        *encoding.tokens[: span.start],
    )
    return not span.shift and context == tuple(token for part in before for token in part.tokens)
