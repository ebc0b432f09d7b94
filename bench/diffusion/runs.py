"""Times a batch of diffusion requests: with reuse, without, and as a plain transformers loop."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import islice
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForMaskedLM

from affix.engine.engine import Engine
from affix.engine.models.hardware import DTYPES
from affix.engine.models.spec import ModelSpec
from affix.engine.requests.layout import Layout
from affix.engine.requests.request import Denoising, Request, Reuse, Sampling
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.parts import Assembler, Framing
from affix.utils.sizes import format_size

NO_REUSE = Reuse(cache=False)


@dataclass(frozen=True, slots=True)
class DiffusionCase:
    workload: str
    layout: str
    layouts: list[Layout]
    """One for each request of the batch, all with the same span."""
    sampling: Sampling
    denoising: Denoising

    @property
    def max_tokens(self) -> int:
        return self.sampling.max_tokens or 0


@dataclass(frozen=True, slots=True)
class Measurement:
    tokens_per_second: float
    recompute_seconds: float
    """For one request to open one block, with the anchor probe spread over its blocks."""
    peak_kv_bytes: float
    """Private pages, and the span's."""


@dataclass(frozen=True, slots=True)
class Comparison:
    span_tokens: int
    encoding_seconds: float
    """Paid once for the span, and not counted in `reuse`."""
    no_reuse: Measurement
    reuse: Measurement


def sized_layouts(
    builder: PromptBuilder, name: str, span_tokens: int, query_tokens: int, count: int
) -> list[Layout]:
    """Seeded tokens: with a fixed number of passes, the work doesn't depend on the text."""
    tokenizer, draw = builder.tokenizer, random.Random(0)
    ordinary = sorted(set(range(tokenizer.backend.get_vocab_size())) - tokenizer.control_tokens)
    span = Framing().span(tuple(draw.choices(ordinary, k=span_tokens)), "benchmark")
    end = tokenizer.end_tokens if builder.spec.masked_lm else ()
    # An infix has a quarter of the query after it, as the line that returns to the question.
    before = {"prefix": 0, "infix": query_tokens * 3 // 4, "suffix": query_tokens}[name]

    def layout(query: list[int]) -> Layout:
        prompt, suffix = Assembler(tokenizer, tokenizer.start_tokens), Assembler(tokenizer)
        prompt.tokens(query[:before])
        (suffix if name == "suffix" else prompt).shared(span)
        prompt.tokens(query[before:])
        suffix.tokens(end)
        return Layout(prompt.finish(), suffix.finish())

    return [layout(draw.choices(ordinary, k=query_tokens)) for _ in range(count)]


def check_room(engine: Engine, case: DiffusionCase) -> None:
    """A baseline that had to queue for pages would flatter reuse."""
    info = engine.info
    pages = sum(
        -(-(len(layout) + case.max_tokens) // info.page_size) + 2 for layout in case.layouts
    )
    if pages > info.pages:
        needed = format_size(pages * info.page_size * info.kv_bytes_per_token)
        raise ValueError(f"a batch of {len(case.layouts)} needs a --device-cache above {needed}")


def warm_up(engine: Engine, case: DiffusionCase, reuse: Reuse) -> None:
    """One block each way. It builds kernels, and touches memory that the baseline would pay for."""
    sampling = replace(case.sampling, max_tokens=min(case.max_tokens, case.denoising.block_length))
    for setting in (NO_REUSE, reuse):
        _run(engine, replace(case, sampling=sampling), setting)


def compare(engine: Engine, case: DiffusionCase, reuse: Reuse, repeats: int) -> Comparison:
    """Medians. The two sides take turns, so that a slow spell of the machine falls on both."""
    spans = case.layouts[0].shared
    plain, shared, encoding = [], [], []
    for _ in range(repeats):
        engine.clear()
        plain.append(_run(engine, case, NO_REUSE))
        started = time.perf_counter()
        engine.warm(spans)
        encoding.append(time.perf_counter() - started)
        shared.append(_run(engine, case, reuse))
    return Comparison(sum(map(len, spans)), median(encoding), _median(plain), _median(shared))


def _run(engine: Engine, case: DiffusionCase, reuse: Reuse) -> Measurement:
    requests = [Request(layout, case.sampling, reuse, case.denoising) for layout in case.layouts]
    before = engine.stats().counters
    tokens = peak_pages = 0
    started = time.perf_counter()
    engine.add_all(requests)
    while engine.busy:
        for output in engine.step():
            if output.error:
                raise output.error
            tokens += len(output.tokens)
        peak_pages = max(peak_pages, engine.stats().pages.in_use)
    seconds = time.perf_counter() - started
    blocks = len(requests) * -(-case.max_tokens // case.denoising.block_length)
    recomputing = engine.stats().counters.recompute_seconds - before.recompute_seconds
    page_bytes = engine.info.page_size * engine.info.kv_bytes_per_token
    return Measurement(tokens / seconds, recomputing / blocks, peak_pages * page_bytes)


def _median(runs: list[Measurement]) -> Measurement:
    return Measurement(*map(median, zip(*map(astuple, runs), strict=True)))


class PlainLoop:
    """Every pass runs the whole canvas. Like the engine, it takes logits only for the block."""

    def __init__(self, spec: ModelSpec, device: str, dtype: str) -> None:
        model: Any = AutoModelForMaskedLM.from_pretrained(spec.folder, dtype=DTYPES[dtype])
        self._model = model.to(device).eval().requires_grad_(False)
        self._mask = spec.mask_token or 0

    def tokens_per_second(self, case: DiffusionCase, timed_passes: int) -> float:
        """All passes are of one size, so the quickest of a few stands for each."""
        block, steps = case.denoising.block_length, case.denoising.steps_per_block or 1
        seconds, started = [], time.perf_counter()
        for _ in islice(self.passes(case.layouts, case.max_tokens, block, steps), timed_passes):
            seconds.append(time.perf_counter() - started)
            started = time.perf_counter()
        blocks = (min(block, left) for left in range(case.max_tokens, 0, -block))
        passes = sum(min(steps, length) for length in blocks)
        return len(case.layouts) * case.max_tokens / (passes * min(seconds))

    def passes(
        self, layouts: Sequence[Layout], length: int, block: int, steps: int
    ) -> Iterator[list[list[int]]]:
        """Yields every request's generated region after each pass."""
        device = self._model.device
        canvases = []
        for layout in layouts:
            tokens, start = layout.tokens, layout.prompt_end
            canvases.append(torch.tensor(tokens[:start] + [self._mask] * length + tokens[start:]))
        canvas = pad_sequence(canvases, batch_first=True).to(device)
        real = pad_sequence([torch.ones_like(row) for row in canvases], batch_first=True).to(device)
        starts = torch.tensor([[layout.prompt_end] for layout in layouts])
        region = (starts + torch.arange(length)).to(device)
        for places in torch.split(region, block, dim=1):
            masked = places.shape[1]
            for step in range(min(steps, masked)):
                count = -(-masked // (steps - step))
                self._commit(canvas, real, places, count)
                masked -= count
                yield canvas.gather(1, region).tolist()

    def _commit(self, canvas: Tensor, real: Tensor, places: Tensor, count: int) -> None:
        model = self._model
        hidden = model.model(input_ids=canvas, attention_mask=real).last_hidden_state
        rows = hidden.take_along_dim(places[..., None], dim=1)
        scores = model.decoder(model.head(rows)).float().log_softmax(-1)
        scores[..., self._mask] = -torch.inf
        confidence, tokens = scores.max(-1)
        confidence[canvas.gather(1, places) != self._mask] = -torch.inf
        chosen = confidence.topk(count).indices
        canvas.scatter_(1, places.gather(1, chosen), tokens.gather(1, chosen))
