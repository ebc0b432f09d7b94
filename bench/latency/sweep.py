"""The first token against the length of the context and the share of it that is cached."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import median

from tqdm import tqdm

from affix.bench.common.documents import real_tokens
from affix.bench.latency.contenders import Transformers, first_token
from affix.engine.engine import Engine
from affix.engine.requests.layout import Layout, Private, Segment

CONTEXTS = [512, 1024, 2048, 4096, 8000]
_SHARES = (0.0, 0.5, 0.9)
_SPAN_TOKENS = 1024
_SPARE_TOKENS = 1024
_MOST_SAMPLES = 5
_SECONDS_PER_POINT = 10.0

Curves = dict[str, dict[int, float]]
"""Seconds, by the curve's label and then by context length."""


class SweepPrompts:
    """Cached spans, and then text that has never followed them."""

    def __init__(self, engine: Engine, text: Path | None, longest: int) -> None:
        self._engine = engine
        self._tokens = real_tokens(engine.prompts.tokenizer, text, longest + _SPARE_TOKENS)
        self._offsets = count(1)
        self._spans = [
            engine.prompts.framings.get().span(
                self._tokens[start:longest][:_SPAN_TOKENS], str(start)
            )
            for start in range(0, longest, _SPAN_TOKENS)
        ]
        engine.warm(self._spans)

    def layout(self, context: int, cached: int) -> Layout:
        segments: list[Segment] = [
            replace(span, position=start, end=span.start + min(len(span), cached - start))
            for span, start in zip(self._spans, range(0, cached, _SPAN_TOKENS), strict=False)
        ]
        rest = self._tokens[cached + next(self._offsets) % _SPARE_TOKENS :][: context - cached]
        return Layout((*segments, Private(rest, cached)))

    def first_token(self, context: int, cached: int) -> float:
        return _sampled(lambda: first_token(self._engine, self.layout(context, cached), cached))


def sweep(
    engine: Engine, baseline: Transformers, text: Path | None, contexts: Sequence[int], new: int
) -> Curves:
    fitting = sorted(context for context in contexts if new < context < engine.info.max_model_len)
    if not fitting:
        raise ValueError(f"--contexts must be above {new} and below {engine.info.max_model_len}")
    prompts = SweepPrompts(engine, text, fitting[-1])

    def theirs(context: int) -> float:
        return _sampled(lambda: baseline.run(prompts.layout(context, 0).tokens, 0).first_token)

    curves: Curves = defaultdict(dict)
    for context in tqdm(fitting, "contexts", leave=False, disable=None):
        curves["transformers"][context] = theirs(context)
        cached = {f"{share:.0%} cached": int(share * context) for share in _SHARES}
        for label, tokens in (cached | {f"all but {new} tokens cached": context - new}).items():
            curves[f"Affix, {label}"][context] = prompts.first_token(context, tokens)
    return curves


def plot_sweep(curves: Curves, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7.5, 4.5), 110, layout="constrained")
    axes = figure.subplots()
    for label, points in curves.items():
        colour = "0.45" if label == "transformers" else None
        axes.loglog(list(points), [1000 * s for s in points.values()], "o-", c=colour, label=label)
    contexts = list(curves["transformers"])
    axes.set_xticks(contexts, [f"{context:,}" for context in contexts])
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.set(xlabel="Context (tokens)", ylabel="First token (ms)")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def _sampled(measure: Callable[[], float]) -> float:
    """The median of a few samples, or a single slow one."""
    samples = [measure()]
    while len(samples) < _MOST_SAMPLES and sum(samples) < _SECONDS_PER_POINT:
        samples.append(measure())
    return median(samples)
