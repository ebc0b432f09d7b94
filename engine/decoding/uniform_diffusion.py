"""DiffusionGemma's decoding: a causal prompt, and canvases that are denoised from random tokens.

A canvas reads the KV before it and leaves none, until it is final and is computed like a prompt.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from affix.engine.attention.interface import Indices, KVRun
from affix.engine.decoding.canvas import Canvas, anchored_context
from affix.engine.decoding.causal import CausalMode
from affix.engine.decoding.diffusion import in_turns
from affix.engine.decoding.passes import Context, ForwardPass, Grants, Program
from affix.engine.decoding.sequence import SequenceState
from affix.engine.execution.plan import (
    Chunk,
    Denoised,
    Floats,
    Logits,
    Reading,
    ReadLogits,
    Readout,
)
from affix.engine.models.spec import ModelSpec


@dataclass(eq=False)
class _CanvasPass(ForwardPass):
    guesses: Floats = field(kw_only=True)
    """The embeddings that its last step expected."""
    window: int = field(kw_only=True)

    def next_chunk(self, rows: int) -> Chunk:
        """For the masks, its rows stand at its first position, and its keys just before that.

        So each row sees the whole canvas, and the same window of what came before it.
        """
        first, runs = int(self.context.positions[self.start]), self.context.runs(self.start)
        for start in range(self.start, self.end, self.window):
            end = min(start + self.window, self.end)
            runs += KVRun.over(self.context.pages.slot_ranges(start, end), first + 1 - end + start)
        return super().next_chunk(rows)._replace(runs=runs, guesses=self.guesses)

    def advance(self, rows: int, readings: Sequence[Reading]) -> None:
        super().advance(rows, readings)
        self.context.computed -= rows


class UniformDiffusionMode(CausalMode):
    def __init__(self, spec: ModelSpec) -> None:
        assert spec.canvas
        self._settings = spec.canvas
        self._vocab_size = spec.vocab_size
        self._window = min(layer.window or spec.canvas.length for layer in spec.attention)
        self._no_guesses = np.zeros((spec.canvas.length, spec.hidden_size), np.float32)

    def decode(self, sequence: SequenceState) -> Program[None]:
        answer, origin = sequence.answer, sequence.request.layout.prompt_end
        # Even the last canvas is whole, so that `max_tokens` changes no token.
        generated = np.zeros(answer.max_tokens + self._settings.length - 1, np.int64)
        generated[: len(answer.tokens)] = answer.tokens
        context = yield from anchored_context(sequence, Canvas(sequence, generated, causal=True))
        while not answer.finished:
            sent = len(answer.tokens)
            yield ForwardPass(context, context.computed, context.row_at(origin + sent))
            if sequence.scoring:
                yield from self._score(sequence, context)
                return
            for token in (yield from self._denoise(sequence, context)).tolist():
                if not answer.finished:
                    answer.push(token)
            context.tokens[context.computed :][: len(answer.tokens) - sent] = answer.tokens[sent:]
            sequence.chain.extend(answer.tokens[sent:], origin + sent)

    def reserved_tokens(self, sequence: SequenceState) -> int:
        return len(sequence.answer.tokens) + self._settings.length

    def fill_step(self, running: Sequence[SequenceState], budget: int) -> Grants:
        """A canvas can't be cut, so those that fit take turns. One may exceed the budget."""
        canvases = [each.current_pass for each in in_turns(running)]
        whole = [ready for ready in canvases if isinstance(ready, _CanvasPass)]
        others = [each for each in running if not isinstance(each.current_pass, _CanvasPass)]
        grants = super().fill_step(others, max(1, budget // 2) if whole else budget)
        count = max(1, (budget - sum(grants.values())) // self._settings.length)
        return {**grants, **{ready: ready.rows for ready in whole[:count]}}

    def _denoise(self, sequence: SequenceState, context: Context) -> Program[Indices]:
        settings, sampling, place = self._settings, sequence.sampling, len(sequence.answer.tokens)
        rows = context.computed + np.arange(settings.length)
        context.tokens[rows] = sampling.noise(place, 0, settings.length, self._vocab_size)
        guesses: Floats = self._no_guesses
        earlier = deque[Indices](maxlen=settings.stability)
        for step in range(settings.steps):
            heat = settings.t_max - (settings.t_max - settings.t_min) * step / settings.steps
            readout = sampling.denoise(rows, place, step, heat)
            denoising = self._pass(context, readout, guesses)
            yield denoising
            parts = zip(*denoising.readings(Denoised), strict=True)
            drawn, likeliest, entropy, guesses = map(np.concatenate, parts)
            stable = sum(np.array_equal(likeliest, each) for each in earlier) == settings.stability
            if stable and entropy.mean() < settings.confidence:
                break
            earlier.append(likeliest)
            noise = sampling.noise(place, step + 1, settings.length, self._vocab_size)
            context.tokens[rows] = np.where(_surest(entropy, settings.entropy_bound), drawn, noise)
        final: Indices = likeliest
        return final

    def _score(self, sequence: SequenceState, context: Context) -> Program[None]:
        """A first pass, over a canvas that opens with the continuation."""
        assert sequence.scoring
        length = self._settings.length
        rows, given = context.computed + np.arange(length), sequence.scoring.continuation[:length]
        context.tokens[rows] = sequence.sampling.noise(0, 0, length, self._vocab_size)
        context.tokens[rows[: len(given)]] = given
        first = self._pass(context, ReadLogits(rows), self._no_guesses)
        yield first
        sequence.scoring.logits = first.readings(Logits)
        sequence.answer.finish()

    def _pass(self, context: Context, readout: Readout, guesses: Floats) -> ForwardPass:
        start, end = context.computed, context.computed + self._settings.length
        return _CanvasPass(context, start, end, [readout], guesses=guesses, window=self._window)


def _surest(entropy: Floats, bound: float) -> NDArray[np.bool_]:
    """The places of least entropy, while all but the last of them sum to at most `bound`."""
    order = np.argsort(entropy, kind="stable")
    kept = np.empty(len(order), bool)
    kept[order] = np.cumsum(entropy[order]) - entropy[order] <= bound
    return kept
