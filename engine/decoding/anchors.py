"""Chooses the span tokens that a request recomputes in its own context."""

import numpy as np

from affix.engine.attention.read_map import Indices
from affix.engine.decoding.canvas import Canvas
from affix.engine.decoding.passes import Context, ForwardPass, Program
from affix.engine.decoding.sequence import SequenceState
from affix.engine.execution.plan import Floats, MeasureAttention, MeasureDeviation, SpanScores
from affix.engine.requests.anchor_groups import AnchorGroup

# The first layer's KV never depends on context, so the second is the cheapest that can deviate.
DEVIATION_DEPTH = 2


def anchored_context(sequence: SequenceState, canvas: Canvas) -> Program[Context]:
    """Settles the sequence's anchors, and returns the context that holds them."""
    choice = sequence.anchors
    computed = len(sequence.prefix) * sequence.pages.page_size
    while group := choice.next_group():
        low, high = canvas.span_positions.searchsorted((group.start, group.end)).tolist()
        scores: Floats
        if sequence.request.reuse.anchor_selector in ("first", "random"):
            scores = _fixed_scores(sequence, canvas, group, range(low, high))
        else:
            sequence.context = earlier = canvas.context(canvas.anchors_at(choice.chosen))
            earlier.computed = computed
            scores = yield from _probe(sequence, canvas, earlier, group, range(low, high))
            # From the group's first span on, the probe's rows didn't see its anchors.
            computed = min(earlier.computed, earlier.block_row(group.start))
        best = np.sort(np.argsort(-scores, kind="stable")[: group.budget])
        choice.settle(canvas.layout_indices(low + best))

    read_spans = not sequence.request.reuse.anchors_only
    anchors = canvas.anchors_at(choice.chosen)
    sequence.context = context = canvas.context(anchors, read_spans=read_spans)
    if canvas.spans and not read_spans:
        computed = min(computed, context.block_row(canvas.spans[0].position))
    context.computed = computed
    return context


def _probe(
    sequence: SequenceState, canvas: Canvas, context: Context, group: AnchorGroup, tokens: range
) -> Program[Floats]:
    """`context` has the earlier groups' anchors, and `tokens` are this group's span tokens."""
    runs = [run for run in canvas.runs if group.start <= run.position < group.end]
    if sequence.request.reuse.anchor_selector == "attention":
        asking = _asking_rows(sequence, context, group, runs[-1].position)
        end = context.rows_read(int(asking[-1]) + 1)
        depth = sequence.arrangement.anchor_layers
        if depth:
            yield from _settle_earlier_turns(sequence, context, group)
        probe = ForwardPass(context, context.computed, end, [MeasureAttention(asking, runs)], depth)
    else:
        yield from _settle_earlier_turns(sequence, context, group)
        earlier = canvas.anchors_at(sequence.anchors.chosen)
        full = canvas.context(np.concatenate((earlier, tokens)))
        end = full.rows_read(full.row_at(runs[-1].position + runs[-1].length))
        readout = MeasureDeviation(np.array([end - 1]), runs)
        probe = ForwardPass(full, context.computed, end, [readout], DEVIATION_DEPTH)
    yield probe
    scores: Floats = np.sum([part.values for part in probe.readings(SpanScores)], axis=0)
    return scores


def _settle_earlier_turns(
    sequence: SequenceState, context: Context, group: AnchorGroup
) -> Program[None]:
    """A probe that stops early settles no row, so each later one would go through them again."""
    if sequence.anchors.chosen and context.computed < (settled := context.row_at(group.start)):
        yield ForwardPass(context, context.computed, settled)


def _asking_rows(
    sequence: SequenceState, context: Context, group: AnchorGroup, last_span: int
) -> Indices:
    """Those between the group's last span and the end of its turn, or else the masked ones.

    A block-causal prompt is one turn, which ends with its first block of masks.
    """
    if context.causal:
        end = context.row_at(group.end)
        end = end if context.block == 1 else context.rows_read(end + 1)
        return np.arange(context.row_at(last_span), end)
    first = context.row_at(sequence.request.layout.prompt_end)
    return first + np.arange(sequence.answer.max_tokens)


def _fixed_scores(
    sequence: SequenceState, canvas: Canvas, group: AnchorGroup, tokens: range
) -> Floats:
    if sequence.request.reuse.anchor_selector == "random":
        seed = sequence.request.sampling.seed % 2**64
        return np.random.default_rng(seed).random(tokens.stop)[tokens.start :]
    # By how far through its span each token is, so that every span gives up the same share.
    spans = [span for span in canvas.spans if group.start <= span.position < group.end]
    return -np.concatenate([np.arange(len(span)) / len(span) for span in spans])
