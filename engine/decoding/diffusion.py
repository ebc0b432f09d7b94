"""Block-wise parallel denoising, for bidirectional and for block-causal models."""

import math
from collections.abc import Iterable, Sequence
from itertools import count

import numpy as np

from affix.engine.attention.interface import Indices
from affix.engine.decoding.canvas import Canvas, anchored_context
from affix.engine.decoding.causal import CausalMode, by_tenant
from affix.engine.decoding.passes import Context, ForwardPass, Grants, Program
from affix.engine.decoding.sequence import Answer, SequenceState
from affix.engine.execution.plan import Floats, LogitReadout, Logits, Proposed, ReadLogits
from affix.engine.status import Counters
from affix.kvstore.device.cache import PageTable


class MaskedAnswer:
    """Places count from the answer's start."""

    def __init__(self, answer: Answer, tokens: Indices, resumed: int) -> None:
        """`tokens` is the canvas's own memory. The first `resumed` are taken from the answer."""
        self._answer = answer
        self._tokens = tokens
        self._tokens[:resumed] = answer.tokens[:resumed]
        self._masked = np.arange(len(tokens)) >= resumed

    def masks_in(self, block: range) -> Indices:
        return block.start + np.flatnonzero(self._masked[block.start : block.stop])

    def commit(self, places: Indices, tokens: Indices, confidence: Floats, count: int) -> None:
        """Fills the `count` most confident places, and sends what is then final."""
        answer, chosen = self._answer, np.argsort(-confidence, kind="stable")[:count]
        places = places[chosen]
        self._tokens[places] = tokens[chosen]
        self._masked[places] = False
        # In bfloat16 a replay can differ by rounding, and what was sent must stand.
        for place in places[places < len(answer.tokens)]:
            self._tokens[place] = answer.tokens[place]
        while not answer.finished and not self._masked[len(answer.tokens)]:
            answer.push(int(self._tokens[len(answer.tokens)]))


def _joined(parts: Sequence[Proposed]) -> Proposed:
    return Proposed(*(np.concatenate(each) for each in zip(*parts, strict=True)))


def _confident(confidence: Floats, threshold: float) -> int:
    """How many places a pass commits: always at least one."""
    return max(1, int((confidence >= threshold).sum()))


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
        region = np.full(sequence.answer.max_tokens, self._mask)
        if scoring := sequence.scoring:
            region[: len(scoring.continuation)] = scoring.continuation[: len(region)]
        canvas = Canvas(sequence, region, causal=False)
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

        tokens, confidence = _joined(denoising.readings(Proposed))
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
        count = _confident(confidence, settings.confidence_threshold)
        if self._blockless:
            committed = self._length - len(confidence)
            return min(count, (step + 1) * settings.block_length - committed)
        return count


def in_turns(sequences: Iterable[SequenceState]) -> list[SequenceState]:
    """Tenants alternate, as do a tenant's submissions. Whoever was served longest ago leads."""
    tenants = []
    for own in by_tenant(sorted(sequences, key=lambda each: each.last_step)).values():
        submissions: dict[object, list[SequenceState]] = {}
        for sequence in own:
            submissions.setdefault(sequence.submission, []).append(sequence)
        tenants.append(_alternate(submissions.values()))
    return _alternate(tenants)


def _alternate(groups: Iterable[list[SequenceState]]) -> list[SequenceState]:
    ordered = sorted(groups, key=lambda group: max(each.last_step for each in group))
    places = [(place, each) for group in ordered for place, each in enumerate(group)]
    return [each for _, each in sorted(places, key=lambda pair: pair[0])]


class BlockCausalMode(CausalMode):
    """Blocks are counted from position 0, so a prompt's tail shares one with its answer."""

    def __init__(self, mask_token: int, block: int) -> None:
        self._mask = mask_token
        self._block = block

    def decode(self, sequence: SequenceState) -> Program[None]:
        answer, size, origin = sequence.answer, self._block, sequence.request.layout.prompt_end
        # Even the last block is whole, so that `max_tokens` changes no token.
        length = answer.max_tokens + -(origin + answer.max_tokens) % size
        canvas = Canvas(sequence, np.full(length, self._mask), causal=True, block=size)
        context = yield from anchored_context(sequence, canvas)
        # A resumed request replays the block that it was in.
        first = len(answer.tokens) - (origin + len(answer.tokens)) % size
        masked = MaskedAnswer(answer, context.tokens[context.row_at(origin) :], max(0, first))
        for start in range(first, length, size):
            yield from self._fill(sequence, context, masked, range(max(0, start), start + size))
            if answer.finished:
                return

    def encode(self, pages: PageTable, tokens: Indices, positions: Indices) -> ForwardPass:
        context = Context(pages, tokens, positions, causal=True, block=self._block)
        return ForwardPass(context, 0, len(tokens))

    def reserved_tokens(self, sequence: SequenceState) -> int:
        return len(sequence.answer.tokens) + self._block

    def fill_step(self, running: Sequence[SequenceState], budget: int) -> Grants:
        """A pass is cut only between blocks, so each may take most of one beyond its share."""
        return {
            ready: ready.context.rows_read(ready.start + rows) - ready.start
            for ready, rows in super().fill_step(in_turns(running), budget).items()
        }

    def _fill(
        self, sequence: SequenceState, context: Context, masked: MaskedAnswer, block: range
    ) -> Program[None]:
        """A block's first pass also computes what came before it, so no pass only stores KV."""
        answer, settings = sequence.answer, sequence.request.denoising
        origin = sequence.request.layout.prompt_end
        first_row, settled = context.row_at(origin), context.block_row(origin + block.start)
        for step in count():
            if answer.finished or not len(places := masked.masks_in(block)):
                return
            rows = first_row + places
            readout = (
                ReadLogits(rows)
                if sequence.scoring
                else sequence.sampling.propose(rows, places.tolist(), step, self._mask)
            )
            start = min(context.computed, settled)
            denoising = ForwardPass(context, start, first_row + block.stop, [readout])
            yield denoising
            context.computed = settled
            if sequence.scoring:
                sequence.scoring.logits = denoising.readings(Logits)
                return answer.finish()

            tokens, confidence = _joined(denoising.readings(Proposed))
            commits = _confident(confidence, settings.confidence_threshold)
            if settings.steps_per_block is not None:
                commits = -(-len(places) // (settings.steps_per_block - step))
            sent = len(answer.tokens)
            masked.commit(places, tokens, confidence, commits)
            sequence.chain.extend(answer.tokens[sent:], origin + sent)
