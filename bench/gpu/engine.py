"""Times the whole engine on random weights, with reuse and without."""

import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from affix.bench.gpu.requests import Prompts, warm_engine
from affix.bench.gpu.workload import GpuWorkload
from affix.engine import Denoising, Engine, Request, Reuse, Sampling
from affix.kvstore.tiers.store import LocalStore

FIRST_TOKEN_TARGETS = {"device": 15.0, "host": 5.0}
_NO_REUSE, _REUSE, _ANCHORED = Reuse(cache=False), Reuse(), Reuse(anchor_ratio=0.1)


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


def _compare(workload: GpuWorkload) -> list[_Timings]:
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

    def first_tokens(self) -> list[_Timings]:
        plain, _ = self._time(1, 1, _NO_REUSE)
        comparisons = []
        for tier, target in FIRST_TOKEN_TARGETS.items():
            reused, sources = self._time(1, 1, _REUSE, clear=tier == "host")
            case = f"first token, {self._sizes.cached:,} from {tier}"
            comparisons.append(_Timings(case, plain, reused, target, sources == {tier}))
        anchored = self._time(1, 1, _ANCHORED)[0]
        return [*comparisons, _Timings("first token, 10% anchors", plain, anchored)]

    def denoising(self, batch: int) -> _Timings:
        tokens = self._sizes.generated
        plain, reused = (self._time(batch, tokens, reuse)[0] for reuse in (_NO_REUSE, _REUSE))
        return _Timings(f"{tokens} tokens, batch {batch}", plain, reused)

    def _time(
        self, batch: int, tokens: int, reuse: Reuse, clear: bool = False
    ) -> tuple[float, set[str]]:
        """The median, and where spans came from. A first run compiles, and doesn't count."""
        sizes = self._sizes
        question, denoising = sizes.block, Denoising()
        if self._engine.info.diffusion:
            question = 2 * sizes.block
            denoising = Denoising(
                block_length=sizes.block, steps_per_block=sizes.passes, cache="dual"
            )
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
