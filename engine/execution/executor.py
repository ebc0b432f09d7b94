"""Packs passes into one ragged batch, runs the model, and hands each pass its results."""

import time
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from affix.engine.attention.interface import AttentionKind
from affix.engine.attention.read_map import Indices, Read
from affix.engine.decoding.passes import Pass
from affix.engine.errors import RequestError
from affix.engine.execution.sampling import choose, logprobs_of
from affix.engine.models.batch import Batch

# A step with fewer rows is bound by reading the weights, and says little about prefill.
PREFILL_ROWS = 64


class Chunk(NamedTuple):
    """The next `rows` rows of a pass."""

    work: Pass
    rows: int

    @property
    def span(self) -> slice:
        return slice(self.work.start, self.work.start + self.rows)

    def outputs(self) -> Indices:
        """The rows whose logits are wanted, counted from the chunk's start."""
        rows = self.work.outputs - self.work.start
        return rows[(rows >= 0) & (rows < self.rows)]


class Runner:
    def __init__(
        self,
        forward: Callable[[Batch], Tensor],
        logits: Callable[[Tensor], Tensor],
        kinds: Sequence[AttentionKind],
        kv: Tensor,
        logit_rows: int,
    ) -> None:
        """`logit_rows` is the most rows whose logits are held at once."""
        self._forward = forward
        self._logits = logits
        self._kinds = kinds
        self._kv = kv
        self._logit_rows = logit_rows

    def run(self, chunks: Sequence[Chunk]) -> float:
        """Returns the seconds taken. Only a prefill waits for the device, to be timed truly."""
        started = time.perf_counter()
        for depth in {chunk.work.depth for chunk in chunks}:
            self._run([chunk for chunk in chunks if chunk.work.depth == depth], depth)
        if sum(chunk.rows for chunk in chunks) >= PREFILL_ROWS:
            self.synchronize()
        return time.perf_counter() - started

    def synchronize(self) -> None:
        if self._kv.is_cuda:
            torch.cuda.current_stream(self._kv.device).synchronize()

    def _run(self, chunks: Sequence[Chunk], depth: int | None) -> None:
        outputs = [chunk.outputs() for chunk in chunks]
        hidden = self._forward(self._batch(chunks, outputs, depth))
        for work, rows in chunks:
            work.start += rows
            if depth is None and self._kinds[0].causal:
                work.context.computed = work.start
        self._hand_out(hidden, [chunk.work for chunk in chunks], list(map(len, outputs)))

    def _hand_out(self, hidden: Tensor, passes: Sequence[Pass], counts: Sequence[int]) -> None:
        """Gives each pass the logits of its `counts` rows, and samples for those that are done."""
        ends = list(accumulate(counts))
        sampled = {
            end - 1: work
            for work, end, count in zip(passes, ends, counts, strict=True)
            if work.sampler and count and not work.rows
        }
        for first in range(0, ends[-1], self._logit_rows):
            logits = self._logits(hidden[first : first + self._logit_rows])
            for work, (start, end) in zip(passes, pairwise([0, *ends]), strict=True):
                if work.sink and len(own := logits[max(0, start - first) : max(0, end - first)]):
                    work.sink(own)
            if here := [row - first for row in sampled if 0 <= row - first < len(logits)]:
                last_rows = logits if len(here) == len(logits) else logits[here]
                _sample(last_rows, [sampled[first + row] for row in here])

    def _batch(self, chunks: Sequence[Chunk], outputs: list[Indices], depth: int | None) -> Batch:
        causal = self._kinds[0].causal
        tokens, positions, slots, reads, wanted = [], [], [], [], []
        row = 0
        for chunk, rows in zip(chunks, outputs, strict=True):
            context, span = chunk.work.context, chunk.span
            tokens.append(context.tokens[span])
            positions.append(context.positions[span])
            slots.append(context.slots(span.start, span.stop))
            visible = span.stop if causal else len(context.tokens)
            reads.append(Read(chunk.rows, context.runs(visible)))
            wanted.append(rows + row)
            row += chunk.rows
        probing = any(chunk.work.probe for chunk in chunks)
        return Batch(
            tokens=np.concatenate(tokens),
            positions=np.concatenate(positions),
            slots=np.concatenate(slots),
            reads=reads,
            outputs=np.concatenate(wanted),
            depth=depth,
            observer=(lambda layer, rows: self._probe(chunks, layer, rows)) if probing else None,
        )

    def _probe(self, chunks: Sequence[Chunk], layer: int, queries: Tensor) -> None:
        row = 0
        for work, rows in chunks:
            if probe := work.probe:
                low = max(probe.asking.start, work.start)
                high = min(probe.asking.stop, work.start + rows)
                if low < high:
                    asking = queries[row + low - work.start : row + high - work.start]
                    at = work.context.positions[low:high]
                    probe.observe(asking, at, self._kv[layer, 0], self._kinds[layer])
            row += rows


def _sample(logits: Tensor, passes: Sequence[Pass]) -> None:
    samplers = [work.sampler for work in passes if work.sampler]
    settings = [sampler.sampling for sampler in samplers]
    # Log probabilities are the model's own, from before penalties and temperature.
    raw = logits.clone() if any(each.logprobs is not None for each in settings) else logits
    for work, sampler, row in zip(passes, samplers, torch.unbind(logits), strict=True):
        try:
            sampler.adjust(row)
        except RequestError as error:
            work.error = error
    tokens = choose(logits, settings, [sampler.uniform() for sampler in samplers]).tolist()
    for index, (work, token) in enumerate(zip(passes, tokens, strict=True)):
        work.token = token
        if (top := settings[index].logprobs) is not None:
            [work.logprob] = logprobs_of(raw[index : index + 1], [token], top)
