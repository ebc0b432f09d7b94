"""A diffusion request's answer while some of its places are still masks."""

from collections.abc import Sequence

import numpy as np

from affix.engine.attention.read_map import Indices
from affix.engine.decoding.answer import Answer
from affix.engine.execution.plan import Floats, Proposed


class MaskedAnswer:
    """Places count from the answer's start."""

    def __init__(self, answer: Answer, tokens: Indices, resumed: int) -> None:
        """`tokens` is the canvas's own memory. The first `resumed` are taken from the answer."""
        self._answer = answer
        self._tokens = tokens
        self._tokens[:resumed] = answer.tokens[:resumed]
        self._masked = np.arange(len(tokens)) >= resumed

    def masks_in(self, block: range) -> Indices:
        return block.start + np.flatnonzero(self._masked[block.start : block.stop])

    def commit(self, places: Indices, tokens: Indices, confidence: Floats, count: int) -> None:
        """Fills the `count` most confident places, and sends what is then final."""
        answer, chosen = self._answer, np.argsort(-confidence, kind="stable")[:count]
        places = places[chosen]
        self._tokens[places] = tokens[chosen]
        self._masked[places] = False
        # In bfloat16 a replay can differ by rounding, and what was sent must stand.
        for place in places[places < len(answer.tokens)]:
            self._tokens[place] = answer.tokens[place]
        while not answer.finished and not self._masked[len(answer.tokens)]:
            answer.push(int(self._tokens[len(answer.tokens)]))


def joined(parts: Sequence[Proposed]) -> Proposed:
    return Proposed(*(np.concatenate(each) for each in zip(*parts, strict=True)))


def confident(confidence: Floats, threshold: float) -> int:
    """How many places a pass commits: always at least one."""
    return max(1, int((confidence >= threshold).sum()))
