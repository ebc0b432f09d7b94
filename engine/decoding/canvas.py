"""A request's tokens laid over the pool, and the choice of the span tokens that it recomputes."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from affix.engine.attention.interface import Indices, KVRun
from affix.engine.decoding.passes import Context, ForwardPass, Program, embeddings_of, images_of
from affix.engine.decoding.sequence import SequenceState
from affix.engine.execution.image_rows import lag, rotary_times
from affix.engine.execution.plan import (
    Adapted,
    Floats,
    MeasureAttention,
    MeasureDeviation,
    ShallowRows,
    SpanScores,
)
from affix.engine.requests.arrangement import AnchorGroup
from affix.engine.requests.layout import Shared
from affix.kvstore.device.cache import PageTable

NO_ANCHORS: Indices = np.empty(0, np.int64)


class Canvas:
    """Anchors here are indices into the span tokens, which are counted in layout order."""

    def __init__(
        self, sequence: SequenceState, generated: Indices, *, causal: bool, block: int = 1
    ) -> None:
        self.spans = sequence.arrangement.shared
        self.runs = [run for span in self.spans for run in _span_runs(sequence, span)]
        self._pages = sequence.pages
        numbers = {key: block.pages[0] for key, block in sequence.borrowed.items()}
        self._kept_runs = []
        if kept := sequence.kept:
            rotated = rotary_times(sequence.arrangement.inputs, len(kept.rows.rows))
            self._kept_runs = kept.rows.runs(numbers, self._pages.page_size, rotated)
        self._causal, self._block = causal, block
        self._embeddings = embeddings_of(sequence.arrangement.inputs)
        self._adapters = [
            Adapted(each.adapter, each.start)
            for each in sequence.arrangement.inputs
            if each.adapter
        ]
        self._images = images_of(sequence.arrangement.inputs)
        self._features: dict[bytes, Floats] = {}
        self._anchor_layers = sequence.arrangement.anchor_layers
        segments = sequence.arrangement.segments
        lengths = [len(segment) for segment in segments]
        self._is_shared = np.repeat([isinstance(part, Shared) for part in segments], lengths)
        self.span_tokens = int(self._is_shared.sum())

        private = [segment for segment in segments if not isinstance(segment, Shared)]
        region = sequence.request.layout.prompt_end + np.arange(len(generated))
        self._tokens = np.concatenate([*(np.array(part.tokens) for part in private), generated])
        self._positions = np.concatenate(
            [*(part.position + np.arange(len(part)) for part in private), region]
        )

    def context(self, anchors: Indices = NO_ANCHORS, *, read_spans: bool = True) -> Context:
        """The private tokens and the anchors as rows, with the anchors hidden in their spans."""
        tokens, positions, runs = self._tokens, self._positions, self.runs
        if len(anchors):
            tokens = np.concatenate((tokens, self._span_token_ids[anchors]))
            positions = np.concatenate((positions, self.span_positions[anchors]))
            runs = self._runs_without(anchors)
        order = positions.argsort(kind="stable")
        shared = runs + self._kept_runs if read_spans else []
        context = Context(
            self._pages, tokens[order], positions[order], self._causal, shared, block=self._block
        )
        context.embeddings, context.adapters = self._embeddings, self._adapters
        context.images, context.features = self._images, self._features
        if len(anchors) and self._anchor_layers:
            context.shallow = self._shallow_rows(context, anchors, self._anchor_layers)
        return context

    @cached_property
    def span_positions(self) -> Indices:
        return np.concatenate([run.key_positions() for run in self.runs])

    def layout_indices(self, anchors: Indices) -> list[int]:
        return list(np.flatnonzero(self._is_shared)[anchors].tolist()) if len(anchors) else []

    def anchors_at(self, layout_indices: Sequence[int]) -> Indices:
        if not layout_indices:
            return NO_ANCHORS
        return np.flatnonzero(np.isin(np.flatnonzero(self._is_shared), layout_indices))

    @cached_property
    def _span_token_ids(self) -> Indices:
        return np.concatenate([span.tokens for span in self.spans])

    def _shallow_rows(self, context: Context, anchors: Indices, depth: int) -> ShallowRows:
        slots = np.concatenate([run.slot + np.arange(run.length) for run in self.runs])
        turns = [(run.shift, run.moved) for run in self.runs]
        shifts, moved = np.repeat(turns, [run.length for run in self.runs], 0)[anchors].T
        rows = context.positions.searchsorted(self.span_positions[anchors])
        return ShallowRows(rows, slots[anchors], shifts, moved, depth)

    def _runs_without(self, anchors: Indices) -> list[KVRun]:
        hidden = np.zeros(self.span_tokens, bool)
        hidden[anchors] = True
        masks = np.split(hidden, np.cumsum([run.length for run in self.runs])[:-1])
        return [
            run._replace(hidden=mask) if mask.any() else run
            for run, mask in zip(self.runs, masks, strict=True)
            if not mask.all()
        ]


def _span_runs(sequence: SequenceState, span: Shared) -> list[KVRun]:
    blocks, first = sequence.blocks_of(span)
    table = PageTable(sequence.pages.page_size, (page for each in blocks for page in each.pages))
    ranges = table.slot_ranges(span.start - first, span.end - first)
    behind = lag(sequence.arrangement.inputs, span.position) - lag(span.encoding.inputs, span.start)
    moved = sequence.arrangement.moved.get(span, 0)
    return KVRun.over(ranges, span.position, span.shift - behind, moved)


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
