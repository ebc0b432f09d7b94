"""Diffusion within a block, and left to right between blocks. Finished ones are cached exactly."""

from collections.abc import Sequence
from itertools import count

import numpy as np

from affix.engine.attention.read_map import Indices
from affix.engine.decoding.anchors import anchored_context
from affix.engine.decoding.canvas import Canvas
from affix.engine.decoding.causal import CausalMode
from affix.engine.decoding.interface import Grants
from affix.engine.decoding.masked import MaskedAnswer, confident, joined
from affix.engine.decoding.passes import Context, ForwardPass, Program
from affix.engine.decoding.sequence import SequenceState
from affix.engine.decoding.shares import in_turns
from affix.engine.execution.plan import Logits, Proposed, ReadLogits
from affix.kvstore.device.allocator import PageTable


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

            tokens, confidence = joined(denoising.readings(Proposed))
            commits = confident(confidence, settings.confidence_threshold)
            if settings.steps_per_block is not None:
                commits = -(-len(places) // (settings.steps_per_block - step))
            sent = len(answer.tokens)
            masked.commit(places, tokens, confidence, commits)
            sequence.chain.extend(answer.tokens[sent:], origin + sent)
