"""Holds a calibrated engine against full attention, on texts that it wasn't fitted on."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from affix.engine.calibration.prompts import Example
from affix.engine.engine import Engine
from affix.engine.requests.layout import Layout, Segment, Shared
from affix.engine.requests.request import Denoising, Request, Reuse, Sampling


@dataclass
class HeldOut:
    """For prompts with so many spans: each answer's [tokens, 2], of KL and whether the top is same.

    Only answers count, since nobody samples a question's tokens.
    """

    spans: int
    before: list[Tensor] = field(default_factory=list)
    after: list[Tensor] = field(default_factory=list)
    shuffled: list[Tensor] = field(default_factory=list)

    def ask(self, engine: Engine, examples: Sequence[Example]) -> None:
        # A way at a time, so that the cache needs room for one prompt.
        expected = [_logprobs(engine, each, None) for each in examples]
        for scores, calibrated in (self.before, False), (self.after, True):
            actual = (_logprobs(engine, each, Reuse(calibrated=calibrated)) for each in examples)
            scores += map(_compared, expected, actual)
        if self.spans > 1:
            others = (each._replace(layout=_shuffled(each.layout)) for each in examples)
            self.shuffled += map(_compared, expected, (_logprobs(engine, e, None) for e in others))

    @property
    def gains(self) -> list[float]:
        """How far each answer's summed KL fell."""
        pairs = zip(self.before, self.after, strict=True)
        return [float((old - new)[:, 0].sum()) for old, new in pairs]


def _logprobs(engine: Engine, example: Example, reuse: Reuse | None) -> Tensor:
    """For each token of the answer. No `reuse` is full attention."""
    layout, answer = example
    if engine.spec.bidirectional:
        sampling, block = Sampling(max_tokens=len(answer)), Denoising(block_length=len(answer))
        request = Request(layout, sampling, reuse or Reuse(cache=False), denoising=block)
        return engine.logits(request).log_softmax(-1)
    request = Request(layout, reuse=reuse) if reuse else Request(Layout.of_tokens(layout.tokens))
    return engine.logits(request, answer).log_softmax(-1)


def _compared(expected: Tensor, actual: Tensor) -> Tensor:
    kl = (expected.exp() * (expected - actual)).sum(1)
    return torch.stack([kl, expected.argmax(1) == actual.argmax(1)], 1).cpu()


def _shuffled(layout: Layout) -> Layout:
    """Alike for all layouts with as many spans, and never as it was."""
    spans = layout.shared
    order = random.Random(0).sample(spans, len(spans))
    others = iter(spans[::-1] if order == spans else order)

    def packed(segments: Sequence[Segment]) -> tuple[Segment, ...]:
        placed: list[Segment] = []
        for segment in segments:
            own = next(others) if isinstance(segment, Shared) else segment
            placed.append(replace(own, position=sum(map(len, placed))))
        return tuple(placed)

    return replace(layout, prompt=packed(layout.prompt), suffix=packed(layout.suffix))
