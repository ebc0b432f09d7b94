"""The shapes, sizes and read maps that `affix bench gpu` works on, and how it times a call."""

import json
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from affix.bench.common.random_models import shape_folder
from affix.engine.attention.interface import AttentionKind, Indices, KVRun, Read
from affix.engine.attention.triton.backend import TritonAttention
from affix.engine.attention.triton.launch import Gpu, describe_gpu
from affix.engine.execution.graphs import CudaCapture
from affix.engine.models.checkpoint import inspect_model
from affix.engine.models.spec import ModelSpec

SPANS = 4
ANCHOR_RATIO = 0.2

# Each under Hugging Face's name and LLaDA's.
_ONE_LAYER = {"num_hidden_layers": 1, "n_layers": 1}
_TOY = {
    **_ONE_LAYER,
    **dict.fromkeys(["hidden_size", "d_model", "intermediate_size", "mlp_hidden_size"], 64),
    **dict.fromkeys(["num_attention_heads", "n_heads"], 2),
    **dict.fromkeys(["num_key_value_heads", "n_kv_heads"], 1),
    "vocab_size": 512,
}
_CALLS = 32
_CYCLED_BYTES = 256 << 20


class Sizes(NamedTuple):
    cached: int = 5000
    """A causal request's span tokens."""
    affix: int = 1024
    """A diffusion request's."""
    block: int = 32
    """The length of a question, and of a diffusion block."""
    passes: int = 8
    """For each diffusion block."""
    generated: int = 128
    batch: int = 16
    repeats: int = 5
    product_rows: tuple[int, ...] = (1, 16, 64, 2048)


class AttentionInputs(NamedTuple):
    reads: list[Read]
    positions: Indices
    slots: int


@dataclass(frozen=True)
class GpuWorkload:
    name: str
    spec: ModelSpec
    one_layer: ModelSpec
    sizes: Sizes
    device: torch.device
    dtype: str
    toy: bool

    @classmethod
    def of_shape(
        cls, name: str, parent: Path, device: torch.device, dtype: str, toy: bool
    ) -> "GpuWorkload":
        whole = _spec(name, parent / "whole", _TOY if toy else {})
        one_layer = _spec(name, parent / "layer", _TOY if toy else _ONE_LAYER)
        sizes = Sizes(16, 16, 2, 2, 2, 1, 1, (1, 3)) if toy else Sizes()
        return cls(name, whole, one_layer, sizes, device, dtype, toy)

    @property
    def span_tokens(self) -> int:
        return self.sizes.affix if self.spec.diffusion else self.sizes.cached

    @property
    def step_rows(self) -> int:
        """The queries of one request in a decode or block step."""
        return self.sizes.block if self.spec.diffusion else 1

    @property
    def token_bytes(self) -> int:
        return self.spec.kv_shape(self.dtype).bytes_per_token

    def kind(self, device: torch.device | None = None) -> AttentionKind:
        layer = self.spec.attention[0]
        frequencies = torch.tensor(layer.frequencies, dtype=torch.float32).to(device or self.device)
        return AttentionKind(layer.scale, not self.spec.diffusion, None, frequencies)

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=getattr(torch, self.dtype), device=self.device)


class _WithoutCascade(Gpu):
    def worth_cascading(self, saved_keys: int) -> bool:
        return False


def without_cascade(workload: GpuWorkload) -> TritonAttention:
    """A back end in which each request reads shared spans for itself."""
    return TritonAttention(_WithoutCascade(**asdict(describe_gpu(workload.device))))


def contiguous(requests: int, rows: int, keys: int) -> AttentionInputs:
    """Each request has its own keys in one run, and its last `rows` tokens ask."""
    reads = [Read(rows, [KVRun(request * keys, keys, 0)]) for request in range(requests)]
    return AttentionInputs(reads, np.tile(np.arange(keys - rows, keys), requests), requests * keys)


def over_spans(requests: int, rows: int, span_tokens: int, seed: int = 0) -> AttentionInputs:
    """Requests share spans, each in its own order and with its own anchors, and then ask."""
    random = np.random.default_rng(seed)
    length = span_tokens // SPANS
    slot = end = SPANS * length
    asking = np.arange(end, end + rows)
    reads = []
    for _ in range(requests):
        anchors = random.random(end) < ANCHOR_RATIO
        runs = [
            KVRun(int(span) * length, length, at, at, hidden=anchors[at : at + length])
            for span, at in zip(random.permutation(SPANS), range(0, end, length), strict=True)
        ]
        private = np.concatenate([np.flatnonzero(anchors), asking])
        reads.append(Read(rows, [*runs, KVRun(slot, len(private), int(private[0]), 0, private)]))
        slot += len(private)
    return AttentionInputs(reads, np.tile(asking, requests), slot)


def _spec(name: str, parent: Path, changes: dict[str, int]) -> ModelSpec:
    file = shape_folder(name, parent) / "config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps({key: changes.get(key, value) for key, value in config.items()}))
    return inspect_model(file.parent)


def copies_to_cycle(workload: GpuWorkload, size: int) -> int:
    """Calls go round this many inputs, as a model's layers do, so that none is found in L2."""
    return min(_CALLS, -(-_CYCLED_BYTES // size)) if workload.device.type == "cuda" else 1


def microseconds(workload: GpuWorkload, copies: int, call: Callable[[int], Tensor]) -> float:
    """`call` gets an input's index. It is replayed from a graph, so Python costs nothing."""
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
