"""Times calls on the device, replayed from a graph, so that no side is charged for Python."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from affix.bench.gpu.workload import GpuWorkload
from affix.engine.execution.graphs import CudaCapture

_CALLS = 32
_CYCLED_BYTES = 256 << 20


def copies_to_cycle(workload: GpuWorkload, size: int) -> int:
    """Calls go round this many inputs, as a model's layers do, so that none is found in L2."""
    return min(_CALLS, -(-_CYCLED_BYTES // size)) if workload.device.type == "cuda" else 1


def microseconds(workload: GpuWorkload, copies: int, call: Callable[[int], Tensor]) -> float:
    """`call` gets the index of the input to use."""
    device = workload.device
    calls = _CALLS if device.type == "cuda" else 1

    def step() -> Tensor:
        for index in range(calls):
            output = call(index % copies)
        return output

    replay = CudaCapture(device)(step) if device.type == "cuda" else step
    times = []
    for _ in range(workload.sizes.repeats):
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        replay()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
    return 1e6 * statistics.median(times) / calls
