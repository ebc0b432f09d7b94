"""Chooses the span tokens that a request recomputes in its own context."""

import numpy as np

from affix.engine.attention.read_map import Indices
from affix.engine.decoding.canvas import NO_ANCHORS, Canvas
from affix.engine.decoding.passes import Context, ForwardPass, Program
from affix.engine.decoding.sequence import SequenceState
from affix.engine.execution.plan import Floats, MeasureAttention, MeasureDeviation, SpanScores

# The first layer's KV never depends on context, so the second is the cheapest that can deviate.
DEVIATION_DEPTH = 2


def anchored_context(sequence: SequenceState, canvas: Canvas) -> Program[Context]:
    """Settles the sequence's anchors, once, and returns the context that holds them."""
    sequence.context = plain = canvas.context()
    plain.computed = len(sequence.prefix) * sequence.pages.page_size
    if sequence.anchors is not None:
        anchors = canvas.anchors_at(sequence.anchors)
    else:
        anchors = yield from _select(sequence, canvas, plain)
        chosen = [*canvas.layout_indices(anchors), *sequence.arrangement.always_recomputed]
        sequence.anchors = tuple(sorted(chosen))

    read_spans = not sequence.request.reuse.anchors_only
    if not len(anchors) and read_spans:
        return plain
    sequence.context = context = canvas.context(anchors, read_spans=read_spans)
    context.computed = plain.computed
    if canvas.spans:
        context.computed = min(plain.computed, context.row_at(canvas.spans[0].position))
    return context


def _select(sequence: SequenceState, canvas: Canvas, plain: Context) -> Program[Indices]:
    budget, selector = sequence.arrangement.anchor_budget, sequence.request.reuse.anchor_selector
    if not budget:
        return NO_ANCHORS
    scores: Floats
    if selector == "attention":
        scores = yield from _scores_of(_attention_probe(sequence, canvas, plain))
    elif selector == "deviation":
        scores = yield from _scores_of(_deviation_probe(canvas, plain))
    elif selector == "first":
        scores = -_places_in_spans(canvas)
    else:
        seed = sequence.request.sampling.seed % 2**64
        scores = np.random.default_rng(seed).random(canvas.span_tokens)
    return np.sort(np.argsort(-scores, kind="stable")[:budget])


def _scores_of(probe: ForwardPass) -> Program[Floats]:
    yield probe
    scores: Floats = np.sum([part.values for part in probe.readings(SpanScores)], axis=0)
    return scores


def _attention_probe(sequence: SequenceState, canvas: Canvas, plain: Context) -> ForwardPass:
    """The rows that ask are those after the last span, or else the masked ones."""
    generated_from = plain.row_at(sequence.request.layout.prompt_end)
    if plain.causal:
        asking = np.arange(plain.row_at(canvas.spans[-1].position), generated_from)
    else:
        asking = generated_from + np.arange(sequence.answer.max_tokens)
    end = plain.rows_read(generated_from)
    return ForwardPass(plain, plain.computed, end, [MeasureAttention(asking, canvas.runs)])


def _deviation_probe(canvas: Canvas, plain: Context) -> ForwardPass:
    """Computes every span token in context, for a few layers."""
    full = canvas.context(np.arange(canvas.span_tokens))
    end = full.rows_read(full.row_at(int(canvas.span_positions()[-1])) + 1)
    readout = MeasureDeviation(np.array([end - 1]), canvas.runs)
    return ForwardPass(full, plain.computed, end, [readout], DEVIATION_DEPTH)


def _places_in_spans(canvas: Canvas) -> Floats:
    """How far through its span each token is, so that every span gives up the same share."""
    return np.concatenate([np.arange(len(span)) / len(span) for span in canvas.spans])
