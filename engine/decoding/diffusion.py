"""Block-wise parallel denoising."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from affix.engine.attention.interface import AttentionKind
from affix.engine.attention.read_map import Indices
from affix.engine.decoding.anchors import anchored_context
from affix.engine.decoding.canvas import Canvas
from affix.engine.decoding.context import Context
from affix.engine.decoding.passes import Pass, Program
from affix.engine.decoding.sequence import Job
from affix.engine.execution.sampling import GREEDY_BELOW, add_bias, choose, keyed_uniform
from affix.kvstore.device.pool import PagePool


def denoise(
    job: Job, pool: PagePool, kinds: Sequence[AttentionKind], mask: int, shifted: bool
) -> Program[None]:
    masks = np.full(job.answer.max_tokens, mask)
    context = yield from anchored_context(job, Canvas(job, pool, masks), kinds)
    yield from _Region(job, context, mask, shifted).fill()


class _Region:
    """The generated part of a canvas. Places count from its start."""

    def __init__(self, job: Job, context: Context, mask: int, shifted: bool) -> None:
        self._job = job
        self._settings = job.request.denoising
        self._context = context
        self._mask = mask
        self._shift = int(shifted)
        self._first_row = context.row_at(job.request.layout.prompt_end)
        self._length = job.answer.max_tokens
        self._tokens = context.tokens[self._first_row :][: self._length]
        self._masked = np.ones(self._length, bool)
        # Dream without a cache has no blocks: it may commit anywhere, at a block's pace.
        self._blockless = shifted and self._settings.cache == "none"

    def fill(self) -> Program[None]:
        answer = self._job.answer
        size = self._length if self._blockless else self._settings.block_length
        # A block's passes depend only on the blocks before it, so a resumed request replays one.
        resumed = len(answer.tokens) // size * size
        self._tokens[:resumed] = answer.tokens[:resumed]
        self._masked[:resumed] = False
        for start in range(resumed, self._length, size):
            block = range(start, min(start + size, self._length))
            step = 0
            while self._masked[start : block.stop].any():
                yield from self._step(block, step)
                if answer.finished:
                    return
                step += 1

    def _step(self, block: range, step: int) -> Program[None]:
        places = block.start + np.flatnonzero(self._masked[block.start : block.stop])
        # Partial passes lack the row that predicts a shifted model's first place: commit it now.
        forced = bool(self._shift) and step == 0 and not self._blockless
        scoring = self._job.scoring
        if scoring:
            places = places[: self._settings.block_length]
        elif forced and self._settings.steps_per_block is None:
            places = places[:1]
        tokens, confidence = np.empty_like(places), np.empty(len(places))
        done = 0

        def propose(logits: Tensor) -> None:
            nonlocal done
            rows = slice(done, done + len(logits))
            done = rows.stop
            tokens[rows], confidence[rows] = self._propose(logits, places[rows], step)

        outputs = self._first_row + places - self._shift
        sink = scoring.logits.append if scoring else propose
        yield Pass(self._context, *self._rows(block, step), outputs, sink, opens_block=step == 0)
        if scoring:
            self._job.answer.finish()
            return

        if forced:
            confidence[0] = math.inf
        ranked = np.argsort(-confidence, kind="stable")
        chosen = ranked[: self._commit_count(confidence, block, step)]
        self._commit(places[chosen], tokens[chosen])

    def _rows(self, block: range, step: int) -> tuple[int, int]:
        everything = len(self._context.tokens)
        if step == 0 or self._settings.cache == "none":
            return 0, everything
        end = self._first_row + block.stop if self._settings.cache == "dual" else everything
        return self._first_row + block.start, end

    def _propose(
        self, logits: Tensor, places: Indices, step: int
    ) -> tuple[Indices, NDArray[np.float64]]:
        """Each place's token, and its probability under the model."""
        request = self._job.request
        sampling = request.sampling
        add_bias(logits, sampling)
        scores = logits.log_softmax(-1)
        scores[:, self._mask] = -torch.inf
        uniforms: list[float] = [0.0] * len(places)
        if sampling.temperature >= GREEDY_BELOW:
            key = sampling.seed, request.choice
            uniforms = [keyed_uniform(*key, place, step) for place in places.tolist()]
        tokens = choose(scores, [sampling] * len(places), uniforms)
        confidence = scores.gather(1, tokens[:, None])[:, 0].double().exp()
        return tokens.cpu().numpy(), confidence.cpu().numpy()

    def _commit_count(self, confidence: NDArray[np.float64], block: range, step: int) -> int:
        settings = self._settings
        if settings.steps_per_block is not None:
            steps = settings.steps_per_block * -(-len(block) // settings.block_length)
            return -(-len(confidence) // (steps - step))
        count = max(1, int((confidence >= settings.confidence_threshold).sum()))
        if self._blockless:
            committed = self._length - len(confidence)
            return min(count, (step + 1) * settings.block_length - committed)
        return count

    def _commit(self, places: Indices, tokens: Indices) -> None:
        answer = self._job.answer
        self._tokens[places] = tokens
        self._masked[places] = False
        # In bfloat16 a replay can differ by rounding, and what was sent must stand.
        for place in places[places < len(answer.tokens)]:
            self._tokens[place] = answer.tokens[place]
        while not answer.finished and not self._masked[len(answer.tokens)]:
            answer.push(int(self._tokens[len(answer.tokens)]))
