"""Times the engine and transformers in this process. Times are in seconds."""

import time
from collections.abc import Sequence
from dataclasses import replace
from inspect import signature
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from affix.bench.common.documents import Documents
from affix.engine.engine import Engine
from affix.engine.requests.layout import Layout
from affix.engine.requests.request import Request, Reuse, Sampling

DECODED_TOKENS = 32
# For the other side's idle threads to stop spinning.
SETTLING_SECONDS = 0.05
_TRIAL_TOKENS = 128


class Decoding(NamedTuple):
    first_token: float
    next_token: float
    """For a batch, the time of a step divided by its tokens."""
    pages: int = 0


def check_model(engine: Engine) -> None:
    info = engine.info
    if info.diffusion or info.absolute_positions or not info.movable_spans:
        raise ValueError("this benchmark needs a causal model whose spans can move")


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{1 if seconds < 0.1 else 0}f} ms"


def first_token(engine: Engine, layout: Layout, cached: int) -> float:
    """`cached` is how many tokens must come from the cache. With none, the cache is off."""
    started = time.perf_counter()
    output = engine.generate(Request(layout, Sampling(max_tokens=1), Reuse(cache=cached > 0)))
    seconds = time.perf_counter() - started
    check_cached(output.report.cached_tokens if output.report else 0, cached)
    return seconds


def cached_first_token(engine: Engine, documents: Documents, reorder: bool = True) -> float:
    """From the documents' text, so tokenizing counts."""
    parts, started = documents.prompt(reorder), time.perf_counter()
    layout = engine.prompts.completion(parts)
    tokenizing = time.perf_counter() - started
    return tokenizing + first_token(engine, layout, reused_tokens(engine, documents))


def reused_tokens(engine: Engine, documents: Documents) -> int:
    """A model with recurrent layers computes each span's last token."""
    return documents.cached_tokens - (len(documents.texts) if engine.spec.recurrence else 0)


def check_cached(found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(
            f"{found} tokens came from the cache instead of {expected}: "
            "the device cache must hold every span, and anchors must be off"
        )


def decode(engine: Engine, requests: Sequence[Request], steps: int = DECODED_TOKENS) -> Decoding:
    """Times them together until each has a token, and then that many steps of them all."""
    # Those that start first must still be running when the last does.
    length = (steps + len(requests) + 1) * (1 + engine.info.speculative_tokens)
    requests = [
        replace(each, sampling=replace(each.sampling, max_tokens=length, ignore_eos=True))
        for each in requests
    ]
    timed: list[tuple[float, int]] = []
    started, first, pages = time.perf_counter(), 0.0, 0
    waiting = set(engine.add_all(requests))
    while engine.busy and len(timed) < steps:
        before, outputs, now = time.perf_counter(), engine.step(), time.perf_counter()
        if error := next((output.error for output in outputs if output.error), None):
            raise error
        if waiting:
            first, waiting = now - started, waiting - {output.request_id for output in outputs}
        elif len(outputs) == len(requests):
            timed.append((now - before, sum(len(output.tokens) for output in outputs)))
            pages = max(pages, engine.stats().pages.in_use)
    for request in requests:
        engine.cancel(request.id)
    if not timed:
        raise ValueError(f"the device cache is too small for {len(requests)} requests at once")
    seconds, tokens = map(sum, zip(*timed, strict=True))
    return Decoding(first, seconds / tokens, pages)


class Transformers:
    """Its own model classes and attention, greedy, with logits for the last position only."""

    def __init__(self, engine: Engine, dtypes: Sequence[str]) -> None:
        """Takes whichever of `dtypes` prefills fastest."""
        self._device = torch.device(engine.info.device)
        if engine.spec.quantization:
            raise ValueError(
                "transformers can't run these quantized weights as they are; give a GGUF file to "
                "`affix bench speed`, or the original model with --quantization"
            )
        trials: dict[str, tuple[float, Any]] = {}
        for dtype in dict.fromkeys(dtypes):
            model: Any = AutoModelForCausalLM.from_pretrained(engine.spec.folder, dtype=dtype)
            self._model = model.to(self._device).eval()
            seconds = min(self.run(range(_TRIAL_TOKENS), 0).first_token for _ in range(2))
            trials[dtype] = seconds, self._model
        self.dtype = min(trials, key=lambda dtype: trials[dtype][0])
        self._model = trials[self.dtype][1]

    @torch.inference_mode()
    def run(self, prompt: Sequence[int], more_tokens: int = DECODED_TOKENS) -> Decoding:
        # transformers is renaming this argument.
        name = (
            "cache" if "cache" in signature(self._model.forward).parameters else "past_key_values"
        )
        options = {name: DynamicCache(config=self._model.config), "logits_to_keep": 1}
        tokens, times = list(prompt), [time.perf_counter()]
        for _ in range(1 + more_tokens):
            ids = torch.tensor([tokens], device=self._device)
            output = self._model(ids, use_cache=True, **options)
            tokens = [int(output.logits[0, -1].argmax())]
            times.append(time.perf_counter())
        return Decoding(times[1] - times[0], (times[-1] - times[1]) / max(1, more_tokens))
