"""How a model with recurrent layers reads spans.

Its attention layers read a span's pages, as any model's do. What the span does to a recurrent
state is affine, and is stored with it: a transition, and a state to add. That is exact if the span
follows what it was encoded behind. It leaves out the last token, whose output no cache holds.
"""

from collections.abc import Sequence
from dataclasses import replace

from affix.engine.requests.layout import Encoding, Private, Segment, Shared
from affix.engine.status import EngineInfo

# A state weighs as much as the KV of thousands of tokens, so none is kept to save fewer than this.
LEAST_TOKENS_A_STATE = 48
# In the state pool, while it is encoded or composed: its state's, and its transition's.
SLOTS_A_SPAN = 2


def effect_tokens(encoding: Encoding, info: EngineInfo) -> int:
    """The slots that follow a span's own, and hold its transition and then its state."""
    return info.effect_tokens if encoding.text_tokens >= LEAST_TOKENS_A_STATE else 0


def cut_at_states(
    segments: Sequence[Segment], ratio: float
) -> tuple[list[Segment], tuple[int, ...]]:
    """Leaves shared only what has a stored effect. Also gives the indices of what became private.

    An effect can't be divided, so the anchors are whole spans: each that `ratio` of the spans so
    far pays for. Later turns then change no earlier choice.
    """
    cut: list[Segment] = []
    recomputed: list[int] = []
    index = shareable = anchors = 0
    for segment in segments:
        size, position = len(segment), segment.position
        if isinstance(segment, Shared):
            whole = _has_effect(segment)
            shareable += size * whole
            if whole and anchors + size > round(ratio * shareable, 9):
                cut.append(replace(segment, end=segment.end - 1))
                cut.append(Private(segment.tokens[-1:], position + size - 1))
                recomputed.append(index + size - 1)
            else:
                cut.append(Private(segment.tokens, position))
                recomputed += range(index, index + size)
                anchors += size * whole
        else:
            cut.append(segment)
        index += size
    return cut, tuple(recomputed)


def _has_effect(span: Shared) -> bool:
    """A slice's would hold text that the prompt lacks."""
    whole = (span.start, span.end) == (span.encoding.head, len(span.encoding.tokens))
    return whole and not span.excerpt and span.encoding.text_tokens >= LEAST_TOKENS_A_STATE
