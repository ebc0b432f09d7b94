"""Chooses the span tokens that a request recomputes in its own context."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from affix.engine.attention.interface import AttentionKind
from affix.engine.attention.probe import Probe, turned
from affix.engine.attention.read_map import Indices
from affix.engine.decoding.canvas import NO_ANCHORS, Canvas
from affix.engine.decoding.context import Context
from affix.engine.decoding.passes import Pass, Program
from affix.engine.decoding.sequence import Job

Scores = NDArray[np.floating]
# The first layer's KV never depends on context, so the second is the cheapest that can deviate.
DEVIATION_DEPTH = 2


def anchored_context(job: Job, canvas: Canvas, kinds: Sequence[AttentionKind]) -> Program[Context]:
    """Settles the job's anchors, once, and returns the context that holds them."""
    job.context = plain = canvas.context()
    plain.computed = len(job.prefix) * canvas.pool.page_size
    if job.anchors is not None:
        anchors = canvas.anchors_at(job.anchors)
    else:
        anchors = yield from _select(job, canvas, plain, kinds)
        chosen = [*canvas.layout_indices(anchors), *job.arrangement.always_recomputed]
        job.anchors = tuple(sorted(chosen))

    read_spans = not job.request.reuse.anchors_only
    if not len(anchors) and read_spans:
        return plain
    job.context = context = canvas.context(anchors, read_spans=read_spans)
    if kinds[0].causal and canvas.spans:
        context.computed = min(plain.computed, context.row_at(canvas.spans[0].position))
    elif kinds[0].causal:
        context.computed = plain.computed
    return context


def _select(
    job: Job, canvas: Canvas, plain: Context, kinds: Sequence[AttentionKind]
) -> Program[Indices]:
    budget, selector = job.arrangement.anchor_budget, job.request.reuse.anchor_selector
    if not budget:
        return NO_ANCHORS
    scores: Scores
    if selector == "attention":
        scores = yield from _attention_drawn(job, canvas, plain, kinds)
    elif selector == "deviation":
        scores = yield from _deviation(job, canvas, plain, kinds)
    elif selector == "first":
        scores = -_places_in_spans(canvas)
    else:
        seed = job.request.sampling.seed % 2**64
        scores = np.random.default_rng(seed).random(canvas.span_tokens)
    return np.sort(np.argsort(-scores, kind="stable")[:budget])


def _attention_drawn(
    job: Job, canvas: Canvas, plain: Context, kinds: Sequence[AttentionKind]
) -> Program[Scores]:
    causal = kinds[0].causal
    generated_from = plain.row_at(job.request.layout.prompt_end)
    if causal:
        asking = range(plain.row_at(canvas.spans[-1].position), generated_from)
    else:
        asking = range(generated_from, generated_from + job.answer.max_tokens)
    probe = Probe(canvas.runs, asking, canvas.pool.kv.device)
    end = generated_from if causal else len(plain.tokens)
    yield Pass(plain, plain.computed, end, probe=probe, opens_block=not causal)
    return probe.weights.cpu().numpy()


def _deviation(
    job: Job, canvas: Canvas, plain: Context, kinds: Sequence[AttentionKind]
) -> Program[Scores]:
    """The squared distance between each token's cached KV and its KV under full attention."""
    causal, depth = kinds[0].causal, min(DEVIATION_DEPTH, len(kinds))
    full = canvas.context(np.arange(canvas.span_tokens))
    rows = full.positions.searchsorted(canvas.span_positions())
    end = int(rows[-1]) + 1 if causal else len(full.tokens)
    yield Pass(full, plain.computed, end, depth=depth, opens_block=not causal)

    layer = canvas.pool.kv[depth - 1]
    fresh = layer[:, :, torch.from_numpy(full.slots(0, end)[rows]).to(layer.device)].float()
    cached = []
    for run in canvas.runs:
        keys, values = layer[:, :, run.slot : run.slot + run.length].float()
        cached.append(torch.stack((turned(keys, run.shift, kinds[depth - 1]), values)))
    distances = (fresh - torch.cat(cached, 2)).square().sum((0, 1, 3))
    # Rounding noise must not rank tokens that don't deviate at all: those tie.
    noise = 1e-8 * fresh.square().sum((0, 1, 3))
    return torch.where(distances > noise, distances, 0).cpu().numpy()


def _places_in_spans(canvas: Canvas) -> Scores:
    """How far through its span each token is, so that every span gives up the same share."""
    return np.concatenate([np.arange(len(span)) / len(span) for span in canvas.spans])
