"""Left-to-right decoding."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from affix.engine.attention.interface import AttentionKind
from affix.engine.attention.read_map import Indices
from affix.engine.decoding.anchors import anchored_context
from affix.engine.decoding.canvas import Canvas
from affix.engine.decoding.context import Context
from affix.engine.decoding.passes import Pass, Program
from affix.engine.decoding.sequence import Job
from affix.engine.execution.sampling import logprobs_of
from affix.engine.requests.outputs import Logprob
from affix.kvstore.device.pool import PagePool


def decode(job: Job, pool: PagePool, kinds: Sequence[AttentionKind]) -> Program[None]:
    """Prefills all that is known, a preempted request's output included, then generates."""
    answer, sampler = job.answer, job.sampler
    generated = np.zeros(answer.max_tokens, np.int64)
    generated[: len(answer.tokens)] = answer.tokens
    context = yield from anchored_context(job, Canvas(job, pool, generated), kinds)
    prompt_rows = context.row_at(job.request.layout.prompt_end)
    if job.scoring:
        yield from _score(job, context, prompt_rows, job.scoring.continuation)
        return

    rows = prompt_rows + len(answer.tokens)
    work = Pass(context, context.computed, rows, np.array([rows - 1]), sampler=sampler)
    if job.request.sampling.prompt_logprobs is not None and not answer.tokens:
        _score_prompt(job, work, context.tokens[:rows])
    while True:
        yield work
        if not answer.max_tokens:
            answer.finish()
            return
        sampler.record(work.token)
        job.chain.extend([work.token], int(context.positions[rows]))
        answer.push(work.token, work.logprob, last=sampler.complete)
        if answer.finished:
            return
        context.tokens[rows] = work.token
        rows += 1
        work = Pass(context, rows - 1, rows, np.array([rows - 1]), sampler=sampler)


def _score_prompt(job: Job, prefill: Pass, prompt: Indices) -> None:
    scored: list[Logprob] = []
    top = job.request.sampling.prompt_logprobs or 0

    def score(logits: Tensor) -> None:
        following = prompt[len(scored) + 1 :][: len(logits)].tolist()
        if following:
            scored.extend(logprobs_of(logits[: len(following)], following, top))

    job.answer.pending.prompt_logprobs = scored
    prefill.outputs, prefill.sink = np.arange(len(prompt)), score


def _score(job: Job, context: Context, prompt_rows: int, forced: Sequence[int]) -> Program[None]:
    assert job.scoring
    job.scoring.logits.clear()
    context.tokens[prompt_rows : prompt_rows + len(forced)] = forced
    outputs = np.arange(prompt_rows - 1, prompt_rows - 1 + max(1, len(forced)))
    yield Pass(context, context.computed, int(outputs[-1]) + 1, outputs, job.scoring.logits.append)
    job.answer.finish()
