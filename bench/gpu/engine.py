"""Times the whole engine on random weights, with reuse and without."""

import gc
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import torch

from affix.bench.gpu.workload import SPANS, GpuWorkload
from affix.engine import Denoising, Engine, Layout, Request, Reuse, Sampling
from affix.engine.attention.triton.backend import TritonAttention
from affix.engine.requests.layout import Encoding, Private, Shared
from affix.kvstore.tiers.store import LocalStore

FIRST_TOKEN_TARGETS = {"device": 15.0, "host": 5.0}
_PLAIN_TOKENS = range(2, 256)


class _Timings(NamedTuple):
    case: str
    plain: float
    reused: float
    target: float | None = None
    as_planned: bool = True
    """False if the engine found it quicker to recompute than to load."""


def measure(workload: GpuWorkload) -> Iterator[dict[str, object]]:
    for case, plain, reused, target, as_planned in _compare(workload):
        yield {
            "shape": workload.name,
            "case": case if as_planned else f"{case} (recomputed)",
            "no_reuse_ms": 1000 * plain,
            "reuse_ms": 1000 * reused,
            "speed_up": plain / reused,
            "target": target,
            "met": target and as_planned and plain / reused >= target,
        }
    # The next shape's weights need this one's memory.
    gc.collect()
    torch.cuda.empty_cache()


def _compare(workload: GpuWorkload) -> list[_Timings]:
    sizes, diffusion = workload.sizes, workload.spec.diffusion
    # A quarter of the batch, so that LLaDA without reuse fits in 24 GiB.
    batch = max(1, sizes.batch // 4) if diffusion else 1
    each = workload.span_tokens + 2 * sizes.block + sizes.generated + 256
    token_bytes = workload.spec.kv_shape(workload.dtype).bytes_per_token
    with (
        closing(LocalStore(0 if diffusion else each * token_bytes)) as store,
        Engine(
            workload.spec.folder,
            device=workload.device.type,
            dtype=workload.dtype,
            device_cache=(batch + 1) * each * token_bytes,
            store=None if diffusion else store,
            attention=TritonAttention(),
            random_weights=True,
        ) as engine,
    ):
        requests = _Requests(workload, engine)
        if diffusion:
            return [requests.denoising(size) for size in sorted({1, batch})]
        return requests.first_tokens()


class _Requests:
    """The same spans in a new order each time, and then a question that is always new."""

    def __init__(self, workload: GpuWorkload, engine: Engine) -> None:
        self._engine = engine
        self._sizes = workload.sizes
        self._random = random.Random(0)
        count = 1 if workload.spec.diffusion else SPANS
        self._length = workload.span_tokens // count
        self._encodings = [Encoding(self._tokens(self._length)) for _ in range(count)]
        engine.warm(self._layout(1).shared)

    def first_tokens(self) -> list[_Timings]:
        plain, _ = self._time(1, 1, cache=False)
        comparisons = []
        for tier, target in FIRST_TOKEN_TARGETS.items():
            reused, sources = self._time(1, 1, cache=True, clear=tier == "host")
            case = f"first token, {SPANS * self._length:,} from {tier}"
            comparisons.append(_Timings(case, plain, reused, target, sources == {tier}))
        return comparisons

    def denoising(self, batch: int) -> _Timings:
        tokens = self._sizes.generated
        plain, reused = (self._time(batch, tokens, cache)[0] for cache in (False, True))
        return _Timings(f"{tokens} tokens, batch {batch}", plain, reused)

    def _time(
        self, batch: int, tokens: int, cache: bool, clear: bool = False
    ) -> tuple[float, set[str]]:
        """The median, and where spans came from. A first run compiles, and doesn't count."""
        sizes = self._sizes
        question, denoising = sizes.block, Denoising()
        if self._engine.info.diffusion:
            question = 2 * sizes.block
            denoising = Denoising(block_length=sizes.block, steps_per_block=sizes.passes)
        sampling = Sampling(max_tokens=tokens, ignore_eos=True)
        times, sources = [], set[str]()
        for _ in range(1 + sizes.repeats):
            requests = [
                Request(self._layout(question), sampling, Reuse(cache=cache), denoising)
                for _ in range(batch)
            ]
            if clear:
                self._engine.clear()
            started = time.perf_counter()
            [report, *_] = [output.report for output in self._engine.generate_all(requests)]
            times.append(time.perf_counter() - started)
            sources |= {span.source for span in report.spans} if report else set()
        return statistics.median(times[1:]), sources

    def _layout(self, question: int) -> Layout:
        self._random.shuffle(self._encodings)
        length = self._length
        spans = [
            Shared(encoding, 0, length, index * length, encoding.digest.hex())
            for index, encoding in enumerate(self._encodings)
        ]
        return Layout((*spans, Private(self._tokens(question), len(spans) * length)))

    def _tokens(self, count: int) -> tuple[int, ...]:
        return tuple(self._random.choices(_PLAIN_TOKENS, k=count))
