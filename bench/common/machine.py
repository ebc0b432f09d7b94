"""This machine's matrix rate and memory bandwidth, and the least time that they allow."""

import math
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from affix.engine.kernels.library import features, multiplies_natively, native_library
from affix.engine.models.formats.block_panels import NativeBlockLinear, Panels
from affix.engine.models.formats.blocks import rounded
from affix.engine.models.formats.dense import DenseLinear
from affix.engine.models.formats.interface import Linear
from affix.engine.models.formats.packed import Arena, NativeLinear
from affix.engine.models.spec import ModelSpec

# Beyond any processor's cache.
STREAMED_BYTES = 512 << 20
_WIDTH = 1024
_X86_FEATURES = ("avx2", "avx512_f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_bf16")
_ARM_FEATURES = ("neon", "bf16")
# Long enough to outlast a slow spell of a shared machine, which would flatter us.
_SECONDS_A_RATE = 1.5


@dataclass(frozen=True)
class Machine:
    name: str
    flops: float
    bandwidth: Callable[[], float]
    """Measures the bytes a second of the moment. On a shared machine they jump by a third."""


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    present = ", ".join(name for name in _X86_FEATURES + _ARM_FEATURES if features().get(name))
    return f"{features().get('cpu_name', 'CPU')} ({present})"


def measure_machine(device: torch.device, integers: bool = False) -> Machine:
    """The best that torch or the native kernels reach, on shapes that suit them."""
    has_bfloat16 = device.type == "cuda" or multiplies_natively(torch.bfloat16)
    side = 8 * _WIDTH if device.type == "cuda" else _WIDTH
    flops = 0.0
    for dtype in [torch.float32, torch.bfloat16][: 1 + has_bfloat16]:
        square = torch.rand(side, side, dtype=dtype, device=device)
        for product in _implementations(square):
            flops = max(flops, 2 * side**3 / _least_seconds(partial(product, square), device))
    if integers and device.type == "cpu" and (library := native_library()):
        # Many outputs, so that rounding the inputs counts as little as it does in a model.
        wide, rows = torch.rand(8 * side, side), torch.rand(side // 2, side)
        panels = Panels(rounded(wide, 4), False, library.lanes, Arena())
        product = NativeBlockLinear(panels, None, None, library, rounds_inputs=True)
        seconds = _least_seconds(partial(product, rows), device)
        flops = max(flops, 2 * len(rows) * wide.numel() / seconds)
    tall = torch.full((STREAMED_BYTES // 4 // _WIDTH, _WIDTH), 0.1, device=device)
    reads = [partial(product, tall[:1]) for product in _implementations(tall)]
    best = min((*reads, partial(tall.sum)), key=lambda read: _least_seconds(read, device))
    return Machine(
        hardware_name(device), flops, lambda: tall.nbytes / _least_seconds(best, device, 0)
    )


@dataclass(frozen=True)
class Limits:
    """A pass takes at least its arithmetic, and at least one read of a token's weights and KV."""

    machine: Machine
    spec: ModelSpec
    kv_bytes_per_token: int

    def seconds(self, shared: int, new: int, requests: int = 1) -> float:
        """One pass in which each request computes `new` tokens after the `shared` ones."""
        spec = self.spec
        layers = [spec.layer_parameters(index, active=True) for index in range(spec.layers)]
        head = spec.hidden_size * spec.vocab_size
        # Only the last token needs more than keys and values of the last layer that caches.
        last = max(index for index in range(spec.layers) if not spec.borrows(index))
        stored = 2 * math.prod(spec.head_shape(last)) * spec.hidden_size
        products = (new - 1) * (sum(layers[:last]) + stored) + sum(layers) + head
        for index, kind in enumerate(spec.attention):
            asking = range(new - 1 if index >= last else 0, new)
            if state := spec.recurrence_of(index):
                products += 2 * state.key_dim * state.value_size * len(asking)
                continue
            seen = (min(shared + row + 1, kind.window or spec.max_positions) for row in asking)
            products += 2 * spec.heads * spec.head_shape(index)[1] * sum(seen)
        weight_bytes = (sum(layers) + head) * (4 if spec.stored_dtype == "float32" else 2)
        if bits := spec.integer_bits:
            weight_bytes = int(sum(layers) * bits + head * spec.table_bits(2)) // 8
        traffic = weight_bytes + (shared + requests * new) * self.kv_bytes_per_token
        return max(2 * requests * products / self.machine.flops, traffic / self.machine.bandwidth())


def peak_memory(pid: int) -> int:
    """In bytes. Unlike getrusage's, this figure doesn't start from the parent's."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def empty_page_cache(folder: Path) -> None:
    """So that the KV files under `folder` are next read from the disk itself."""
    for path in folder.rglob("*.arrow") if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _implementations(weight: Tensor) -> list[Linear]:
    library = native_library() if weight.is_cpu else None
    return [
        DenseLinear(weight),
        *([NativeLinear(DenseLinear(weight), library, Arena())] if library else []),
    ]


def _least_seconds(work: Callable[[], Tensor], device: torch.device, effort: float = 1) -> float:
    samples: list[float] = []
    while len(samples) < 3 or sum(samples) < effort * _SECONDS_A_RATE:
        started = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        samples.append(time.perf_counter() - started)
    return min(samples)
