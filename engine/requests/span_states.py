"""How a model with recurrent layers reads spans.

Its attention layers read a span's pages, as any model's do. Its recurrent layers go on from the
state that is stored with the span, which is exact if the span follows what it was encoded behind.
That state is from before the last token, since no cache holds the output that ends a prompt.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from affix.engine.requests.layout import Encoding, Private, Segment, Shared
from affix.engine.status import EngineInfo

# A state weighs as much as the KV of thousands of tokens, so none is kept to save fewer than this.
LEAST_TOKENS_A_STATE = 48


def stored_state_tokens(encoding: Encoding, info: EngineInfo) -> int:
    """The slots that follow a span's own, and hold its state."""
    return info.state_tokens if encoding.text_tokens >= LEAST_TOKENS_A_STATE else 0


def cut_at_states(
    segments: Sequence[Segment], ratio: float
) -> tuple[list[Segment], tuple[int, ...]]:
    """Leaves shared only what ends at a state. Also gives the indices of what became private.

    Recurrent layers take tokens in order, so a span's anchors are its first tokens.
    """
    cut: list[Segment] = []
    recomputed: list[int] = []
    index = 0
    for segment in segments:
        size, position = len(segment), segment.position
        if isinstance(segment, Shared):
            anchors = math.ceil(round(ratio * size, 9))
            if _has_state(segment) and anchors < size - 1:
                start, end, tokens = segment.start + anchors, segment.end - 1, segment.tokens
                cut += [Private(tokens[:anchors], position)] if anchors else []
                cut.append(replace(segment, start=start, end=end, position=position + anchors))
                cut.append(Private(tokens[-1:], position + size - 1))
                recomputed += [*range(index, index + anchors), index + size - 1]
            else:
                cut.append(Private(segment.tokens, position))
                recomputed += range(index, index + size)
        else:
            cut.append(segment)
        index += size
    return cut, tuple(recomputed)


def _has_state(span: Shared) -> bool:
    """An excerpt's would hold text that the prompt lacks."""
    ends_its_encoding = span.end == len(span.encoding.tokens) and not span.excerpt
    return ends_its_encoding and min(len(span), span.encoding.text_tokens) >= LEAST_TOKENS_A_STATE
