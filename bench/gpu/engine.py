"""Times the whole engine on random weights, with reuse and without."""

import gc
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch

from affix.bench.gpu.workload import SPANS, GpuWorkload, without_cascade
from affix.bench.latency.contenders import decode
from affix.engine import Denoising, Engine, Layout, Request, Reuse, Sampling
from affix.engine.attention.triton.backend import TritonAttention
from affix.engine.requests.layout import Encoding, Private, Shared
from affix.kvstore.tiers.store import LocalStore

_PLAIN_TOKENS = range(2, 256)
FIRST_TOKEN_TARGETS = {"device": 40.0, "host": 15.0}
_NO_REUSE, _REUSE, _ANCHORED = Reuse(cache=False), Reuse(), Reuse(anchor_ratio=0.1)
_DRAFTED = 8
_FORCED = 7


class Prompts:
    """The same spans in a new order each time, and then a question that is always new."""

    def __init__(self, workload: GpuWorkload) -> None:
        self._random = random.Random(0)
        count = 1 if workload.spec.diffusion else SPANS
        self._length = workload.span_tokens // count
        self._encodings = [Encoding(self._tokens(self._length)) for _ in range(count)]

    def layout(self, question: int) -> Layout:
        self._random.shuffle(self._encodings)
        length = self._length
        spans = [
            Shared(encoding, 0, length, index * length, encoding.digest.hex())
            for index, encoding in enumerate(self._encodings)
        ]
        return Layout((*spans, Private(self._tokens(question), len(spans) * length)))

    def _tokens(self, count: int) -> tuple[int, ...]:
        return tuple(self._random.choices(_PLAIN_TOKENS, k=count))


@contextmanager
def warm_engine(workload: GpuWorkload, tokens: int, **options: Any) -> Iterator[Engine]:
    """With room for this many tokens, and the spans of `Prompts` cached."""
    # The last engine's memory is free only once nothing refers to it.
    gc.collect()
    torch.cuda.empty_cache()
    with Engine(
        workload.spec.folder,
        device=workload.device.type,
        dtype=workload.dtype,
        device_cache=tokens * workload.token_bytes,
        random_weights=True,
        **{"attention": TritonAttention(), **options},
    ) as engine:
        engine.warm(Prompts(workload).layout(1).shared)
        yield engine


def _row(
    case: str, plain: float, reused: float, target: float | None = None, as_planned: bool = True
) -> dict[str, object]:
    """It isn't `as_planned` if the engine found it quicker to recompute than to load."""
    return {
        "case": case if as_planned else f"{case} (recomputed)",
        "no_reuse_ms": 1000 * plain,
        "reuse_ms": 1000 * reused,
        "speed_up": plain / reused,
        "target": target,
        "met": target and as_planned and plain / reused >= target,
    }


def measure(workload: GpuWorkload) -> list[dict[str, object]]:
    sizes, diffusion = workload.sizes, workload.spec.diffusion
    # A quarter of the batch, so that LLaDA without reuse fits in 24 GiB.
    batch = max(1, sizes.batch // 4) if diffusion else 1
    each = workload.span_tokens + 2 * sizes.block + sizes.generated + 256
    with (
        closing(LocalStore(0 if diffusion else each * workload.token_bytes)) as store,
        warm_engine(workload, (batch + 1) * each, store=None if diffusion else store) as engine,
    ):
        requests = _Requests(workload, engine)
        if diffusion:
            return [requests.denoising(size) for size in sorted({1, batch})]
        return requests.first_tokens()


class _Requests:
    def __init__(self, workload: GpuWorkload, engine: Engine) -> None:
        self._engine = engine
        self._sizes = workload.sizes
        self._prompts = Prompts(workload)

    def first_tokens(self) -> list[dict[str, object]]:
        plain, _ = self._time(1, 1, _NO_REUSE)
        comparisons = []
        for tier, target in FIRST_TOKEN_TARGETS.items():
            reused, sources = self._time(1, 1, _REUSE, clear=tier == "host")
            case = f"first token, {self._sizes.cached:,} from {tier}"
            comparisons.append(_row(case, plain, reused, target, sources == {tier}))
        anchored = self._time(1, 1, _ANCHORED)[0]
        return [*comparisons, _row("first token, 10% anchors", plain, anchored)]

    def denoising(self, batch: int) -> dict[str, object]:
        tokens = self._sizes.generated
        plain, reused = (self._time(batch, tokens, reuse)[0] for reuse in (_NO_REUSE, _REUSE))
        return _row(f"{tokens} tokens, batch {batch}", plain, reused)

    def _time(
        self, batch: int, tokens: int, reuse: Reuse, clear: bool = False
    ) -> tuple[float, set[str]]:
        """The median, and where spans came from. A first run compiles, and doesn't count."""
        sizes = self._sizes
        diffusion = self._engine.info.diffusion
        question = 2 * sizes.block if diffusion else sizes.block
        blocks = Denoising(block_length=sizes.block, steps_per_block=sizes.passes, cache="dual")
        denoising = blocks if diffusion else Denoising()
        sampling = Sampling(max_tokens=tokens, ignore_eos=True)
        times, sources = [], set[str]()
        for _ in range(1 + sizes.repeats):
            layouts = [self._prompts.layout(question) for _ in range(batch)]
            requests = [Request(layout, sampling, reuse, denoising) for layout in layouts]
            if clear:
                self._engine.clear()
            started = time.perf_counter()
            [report, *_] = [output.report for output in self._engine.generate_all(requests)]
            times.append(time.perf_counter() - started)
            sources |= {span.source for span in report.spans} if report else set()
        return statistics.median(times[1:]), sources


def decode_steps(workload: GpuWorkload) -> Iterator[dict[str, object]]:
    """A causal engine's, over shared spans, with each feature on and off."""
    sizes = workload.sizes
    few, many = sizes.batch, 4 * sizes.batch
    variants: dict[str, tuple[dict[str, Any], list[int]]] = {
        "": ({}, [1, few, many]),
        ", no graphs": ({"graphs": False}, [1]),
        ", no cascades": ({"attention": without_cascade(workload)}, [few, many]),
        ", every draft right": ({"speculative_tokens": _DRAFTED}, [1]),
        ", int8 KV": ({"kv_dtype": "int8"}, [1, few]),
        ", int4 KV": ({"kv_dtype": "int4"}, [1, few]),
        ", int8 weights": ({"quantization": "int8"}, [1, few]),
        ", int4 weights": ({"quantization": "int4"}, [1, few]),
    }
    for name, (options, batches) in variants.items():
        yield from _time_batches(workload, name, {"speculative_tokens": 0} | options, batches)


def _time_batches(
    workload: GpuWorkload, name: str, options: dict[str, Any], batches: list[int]
) -> Iterator[dict[str, object]]:
    sizes, prompts, sampling = workload.sizes, Prompts(workload), Sampling()
    steps = 4 * sizes.repeats
    if options["speculative_tokens"]:  # Random weights repeat nothing unless they are made to.
        sampling = Sampling(logit_bias={_FORCED: 100.0}, prediction=(_FORCED,) * 16 * steps)
    room = sizes.cached + max(batches) * (sizes.block + steps + 32) + 1024
    with warm_engine(workload, room, **options) as engine:
        for batch in batches:
            for _ in range(2):  # The first run captures the graphs.
                requests = [Request(prompts.layout(sizes.block), sampling) for _ in range(batch)]
                seconds = decode(engine, requests, steps).next_token
            yield {"case": f"batch {batch}{name}", "tokens_a_second": 1 / seconds}
