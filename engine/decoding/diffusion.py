"""Block-wise parallel denoising."""

import math
from collections.abc import Sequence

import numpy as np

from affix.engine.attention.read_map import Indices
from affix.engine.decoding.anchors import anchored_context
from affix.engine.decoding.canvas import Canvas
from affix.engine.decoding.interface import Grants
from affix.engine.decoding.masked import MaskedAnswer, confident, joined
from affix.engine.decoding.passes import Context, ForwardPass, Program
from affix.engine.decoding.sequence import SequenceState
from affix.engine.decoding.shares import in_turns
from affix.engine.execution.plan import Floats, LogitReadout, Logits, Proposed, ReadLogits
from affix.engine.status import Counters
from affix.kvstore.device.allocator import PageTable

_PATIENCE_STEPS = 2
# A tenant that had no part in the last step counts as having waited this much longer.
_SAT_OUT_STEPS = 4


class _EncodingPass(ForwardPass):
    """Fills a span's pages."""


class _BlockPass(ForwardPass):
    """Follows its block's recompute. Anchor probes count as recomputes."""


class DiffusionMode:
    def __init__(self, mask_token: int, shifted_logits: bool) -> None:
        self._mask = mask_token
        self._shifted = shifted_logits
        self._passed_over: dict[type, int] = {_EncodingPass: 0, ForwardPass: 0, _BlockPass: 0}
        """For how many steps each kind of pass has waited, the most urgent kind first."""
        self._tenants_served: set[str] = set()
        """In the last step."""

    def decode(self, sequence: SequenceState) -> Program[None]:
        canvas = Canvas(sequence, np.full(sequence.answer.max_tokens, self._mask), causal=False)
        context = yield from anchored_context(sequence, canvas)
        yield from _Region(sequence, context, self._mask, self._shifted).fill()

    def encode(self, pages: PageTable, tokens: Indices, positions: Indices) -> ForwardPass:
        return _EncodingPass(Context(pages, tokens, positions, causal=False), 0, len(tokens))

    def reserved_tokens(self, sequence: SequenceState) -> int:
        return sequence.answer.max_tokens

    def spare_pages(self, running: int) -> int:
        """None: a canvas never grows."""
        return 0

    def fill_step(self, running: Sequence[SequenceState], budget: int) -> Grants:
        """Encodings, or else recomputes, so that their requests rejoin the block passes promptly.

        No kind is passed over for long. A pass can't be split, so one may exceed the budget alone.
        """
        kinds: dict[type, dict[ForwardPass, str]] = {kind: {} for kind in self._passed_over}
        for sequence in in_turns(running):
            for ready in sequence.awaited_passes:
                kinds[type(ready)].setdefault(ready, sequence.submission.tenant)
        waits = {kind: steps for kind, steps in self._passed_over.items() if kinds[kind]}
        if not waits:
            return {}

        def overdue(kind: type) -> int:
            if waits[kind] and not self._tenants_served.issuperset(kinds[kind].values()):
                return waits[kind] + _SAT_OUT_STEPS
            return waits[kind] if waits[kind] >= _PATIENCE_STEPS else 0

        chosen = max(waits, key=overdue)
        self._passed_over = {kind: waits.get(kind, -1) + 1 for kind in kinds} | {chosen: 0}
        grants: dict[ForwardPass, int] = {}
        for ready in kinds[chosen]:
            if ready.rows <= budget or not grants:
                grants[ready] = ready.rows
                budget -= ready.rows
        self._tenants_served = {kinds[chosen][ready] for ready in grants}
        return grants

    def count_step(self, grants: Grants, seconds: float, counters: Counters) -> None:
        if recomputes := [*filter(_is_recompute, grants)]:
            counters.recompute_seconds += seconds
            readouts = [readout for each in recomputes for readout in each.readouts]
            counters.recomputes += sum(isinstance(each, LogitReadout) for each in readouts)


def _is_recompute(ready: ForwardPass) -> bool:
    return not isinstance(ready, _EncodingPass | _BlockPass)


class _Region:
    """The generated part of a canvas. Places count from its start."""

    def __init__(self, sequence: SequenceState, context: Context, mask: int, shifted: bool) -> None:
        self._sequence = sequence
        self._settings = sequence.request.denoising
        self._cache = self._settings.cache or ("dual" if sequence.arrangement.keys else "none")
        self._context = context
        self._mask = mask
        self._shift = int(shifted)
        self._first_row = context.row_at(sequence.request.layout.prompt_end)
        self._length = sequence.answer.max_tokens
        # Dream without a cache has no blocks: it may commit anywhere, at a block's pace.
        self._blockless = shifted and self._cache == "none"

    def fill(self) -> Program[None]:
        answer = self._sequence.answer
        size = self._length if self._blockless else self._settings.block_length
        # A block's passes depend only on the blocks before it, so a resumed request replays one.
        resumed = len(answer.tokens) // size * size
        masked = MaskedAnswer(
            answer, self._context.tokens[self._first_row :][: self._length], resumed
        )
        for start in range(resumed, self._length, size):
            block = range(start, min(start + size, self._length))
            step = 0
            while len(masked.masks_in(block)):
                yield from self._step(masked, block, step)
                if answer.finished:
                    return
                step += 1

    def _step(self, masked: MaskedAnswer, block: range, step: int) -> Program[None]:
        places = masked.masks_in(block)
        # Partial passes lack the row that predicts a shifted model's first place: commit it now.
        forced = bool(self._shift) and step == 0 and not self._blockless
        scoring = self._sequence.scoring
        if scoring:
            places = places[: self._settings.block_length]
        elif forced and self._settings.steps_per_block is None:
            places = places[:1]

        rows = self._first_row + places - self._shift
        readout: LogitReadout = ReadLogits(rows)
        if not scoring:
            readout = self._sequence.sampling.propose(rows, places.tolist(), step, self._mask)
        kind = _BlockPass if step else ForwardPass
        denoising = kind(self._context, *self._rows(block, step), [readout])
        yield denoising
        if scoring:
            scoring.logits = denoising.readings(Logits)
            self._sequence.answer.finish()
            return

        tokens, confidence = joined(denoising.readings(Proposed))
        if forced:
            confidence[0] = math.inf
        masked.commit(places, tokens, confidence, self._commit_count(confidence, block, step))

    def _rows(self, block: range, step: int) -> tuple[int, int]:
        everything = len(self._context.tokens)
        if step == 0 or self._cache == "none":
            return 0, everything
        end = self._first_row + block.stop if self._cache == "dual" else everything
        return self._first_row + block.start, end

    def _commit_count(self, confidence: Floats, block: range, step: int) -> int:
        settings = self._settings
        if settings.steps_per_block is not None:
            steps = settings.steps_per_block * -(-len(block) // settings.block_length)
            return -(-len(confidence) // (steps - step))
        count = confident(confidence, settings.confidence_threshold)
        if self._blockless:
            committed = self._length - len(confidence)
            return min(count, (step + 1) * settings.block_length - committed)
        return count
