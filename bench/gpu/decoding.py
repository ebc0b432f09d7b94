"""Times a causal engine's decode steps over shared spans, with each feature on and off."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from affix.bench.gpu.requests import Prompts, warm_engine
from affix.bench.gpu.workload import GpuWorkload, without_cascade
from affix.engine import Engine, Request, Sampling

_DRAFTED = 8
_FORCED = 7


def measure(workload: GpuWorkload) -> Iterator[dict[str, object]]:
    sizes = workload.sizes
    few, many = sizes.batch, 4 * sizes.batch
    variants: dict[str, tuple[dict[str, Any], list[int]]] = {
        "": ({}, [1, few, many]),
        ", no graphs": ({"graphs": False}, [1]),
        ", no cascades": ({"attention": without_cascade(workload)}, [few, many]),
        ", every draft right": ({"speculative_tokens": _DRAFTED}, [1]),
        ", int8 KV": ({"kv_dtype": "int8"}, [1, few]),
        ", int8 weights": ({"quantization": "int8"}, [1, few]),
        ", int4 weights": ({"quantization": "int4"}, [1, few]),
    }
    for name, (options, batches) in variants.items():
        for batch, (seconds, tokens) in _time_batches(workload, options, batches).items():
            yield {
                "shape": workload.name,
                "case": f"batch {batch}{name}",
                "step_ms": 1000 * seconds,
                "tokens_a_second": tokens / seconds,
            }


def _time_batches(
    workload: GpuWorkload, options: dict[str, Any], batches: list[int]
) -> dict[int, tuple[float, float]]:
    sizes = workload.sizes
    room = sizes.cached + max(batches) * (sizes.block + 4 * sizes.repeats + 32) + 1024
    with warm_engine(workload, room, **{"speculative_tokens": 0} | options) as engine:
        return {batch: _time_steps(workload, engine, batch) for batch in batches}


def _time_steps(workload: GpuWorkload, engine: Engine, batch: int) -> tuple[float, float]:
    """A step's median seconds, the scheduler's and the sampler's included, and its tokens."""
    steps, prompts = 4 * workload.sizes.repeats, Prompts(workload)
    length = (steps + 4) * (1 + engine.info.speculative_tokens)
    sampling = Sampling(max_tokens=length, ignore_eos=True)
    if engine.info.speculative_tokens:  # Random weights repeat nothing unless they are made to.
        sampling = replace(sampling, logit_bias={_FORCED: 100.0}, prediction=(_FORCED,) * length)
    requests = [Request(prompts.layout(workload.sizes.block), sampling) for _ in range(batch)]
    waiting = set(engine.add_all(requests))
    while waiting:
        waiting -= {output.request_id for output in engine.step()}
    times, tokens = [], []
    for _ in range(steps):
        started = time.perf_counter()
        outputs = engine.step()
        times.append(time.perf_counter() - started)
        tokens.append(sum(len(output.tokens) for output in outputs))
    for request in requests:
        engine.cancel(request.id)
    return statistics.median(times), statistics.median(tokens)
