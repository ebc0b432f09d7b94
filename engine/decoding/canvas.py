"""A request's tokens laid over the pool, from which contexts are made for any set of anchors."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from affix.engine.attention.read_map import Indices, KVRun
from affix.engine.decoding.passes import Context
from affix.engine.decoding.sequence import SequenceState
from affix.engine.execution.plan import ShallowRows
from affix.engine.requests.layout import Shared
from affix.kvstore.device.allocator import PageTable

NO_ANCHORS: Indices = np.empty(0, np.int64)


class Canvas:
    """Anchors here are indices into the span tokens, which are counted in layout order."""

    def __init__(
        self, sequence: SequenceState, generated: Indices, *, causal: bool, block: int = 1
    ) -> None:
        self.spans = sequence.arrangement.shared
        self.runs = [run for span in self.spans for run in _span_runs(sequence, span)]
        self._pages = sequence.pages
        self._causal, self._block = causal, block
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
        shared = runs if read_spans else []
        context = Context(
            self._pages, tokens[order], positions[order], self._causal, shared, block=self._block
        )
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
        shifts = np.repeat([run.shift for run in self.runs], [run.length for run in self.runs])
        rows = context.positions.searchsorted(self.span_positions[anchors])
        return ShallowRows(rows, slots[anchors], shifts[anchors], depth)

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
    pages = sequence.spans[sequence.arrangement.keys[span]].pages
    ranges = PageTable(sequence.pages.page_size, pages).slot_ranges(span.start, span.end)
    return KVRun.over(ranges, span.position, span.shift)
