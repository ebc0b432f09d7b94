"""Times the Triton kernel beside torch's flash attention."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import product

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from triton.runtime.errors import OutOfResources

from affix.bench.gpu.workload import (
    AttentionInputs,
    GpuWorkload,
    contiguous,
    copies_to_cycle,
    microseconds,
    over_spans,
    without_cascade,
)
from affix.engine.attention.triton.backend import TritonAttention
from affix.engine.attention.triton.launch import Gpu, Tiling, describe_gpu, fitting

TARGET_RATIO = 1.2


@dataclass(frozen=True, kw_only=True)
class _FixedTiling(Gpu):
    fixed: Tiling

    def tilings(self, head_dim: int, dtype: torch.dtype) -> tuple[Tiling, ...]:
        return (self.fixed,)


def against_flash(workload: GpuWorkload) -> Iterator[dict[str, object]]:
    """Microseconds a call: flash and ours on contiguous KV, then ours over spans with anchors."""
    backend = TritonAttention()
    for name, requests, rows, keys in _cases(workload):
        flash = _time_flash(workload, requests, rows, keys)
        ours = _time_ours(workload, backend, contiguous(requests, rows, keys))
        spans = apart = None
        if rows < keys:
            shared = over_spans(requests, rows, keys - rows)
            spans = _time_ours(workload, backend, shared)
            if requests > 1:
                apart = _time_ours(workload, without_cascade(workload), shared)
        yield {
            "case": name,
            "flash_us": flash,
            "affix_us": ours,
            "ratio": ours / flash,
            f"within_{TARGET_RATIO}": ours / flash <= TARGET_RATIO,
            "on_spans_us": spans,
            "no_cascade_us": apart,
        }


def by_tiling(workload: GpuWorkload) -> Iterator[dict[str, object]]:
    """The chosen tile's neighbours, for tuning the tables in `launch.py`."""
    gpu, spec = describe_gpu(workload.device), workload.spec
    for name, requests, rows, keys in _cases(workload):
        lanes = rows * spec.heads // spec.kv_heads
        choices = gpu.tilings(spec.head_dim, getattr(torch, workload.dtype))
        chosen = fitting(choices, lanes)
        others = product([chosen.lanes], (32, 64, 128), (4, 8), (2, 3, 4), [chosen.resident])
        for tiling in map(Tiling._make, others):
            backend = TritonAttention(_FixedTiling(**asdict(gpu), fixed=tiling))
            try:
                ours = _time_ours(workload, backend, contiguous(requests, rows, keys))
            except OutOfResources:
                continue
            row = {"case": name, **tiling._asdict(), "affix_us": ours}
            yield row | {"chosen": "*" if tiling == chosen else ""}


def _cases(workload: GpuWorkload) -> list[tuple[str, int, int, int]]:
    """Each one's name, requests, rows and keys."""
    sizes, rows = workload.sizes, workload.step_rows
    keys = workload.span_tokens + sizes.block
    step = "block" if workload.spec.diffusion else "decode"
    cases = [
        (f"{step} over {keys:,} keys, batch {requests}", requests, rows, keys)
        for requests in (1, sizes.batch)
    ]
    if not workload.spec.diffusion:
        cases.append((f"{sizes.block} tokens over {keys:,} keys", 1, sizes.block, keys))
    return [*cases, (f"a whole prompt of {keys:,}", 1, keys, keys)]


def _time_ours(workload: GpuWorkload, backend: TritonAttention, layout: AttentionInputs) -> float:
    spec, kind = workload.spec, workload.kind()
    queries = workload.noise(len(layout.positions), spec.heads, spec.head_dim)
    plan = backend.plan(layout.reads, layout.positions)
    return _microseconds(workload, layout.slots, lambda k, v: plan.attend(queries, k, v, kind))


def _time_flash(workload: GpuWorkload, requests: int, rows: int, keys: int) -> float:
    """Fewer queries than keys go unmasked, which is no more work than the mask that we apply."""
    spec = workload.spec
    queries = workload.noise(requests, rows, spec.heads, spec.head_dim).transpose(1, 2)

    def attend(*pool: Tensor) -> Tensor:
        k, v = (half.view(spec.kv_heads, requests, keys, -1).transpose(0, 1) for half in pool)
        causal = rows == keys and not spec.diffusion
        return scaled_dot_product_attention(queries, k, v, is_causal=causal, enable_gqa=True)

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return _microseconds(workload, requests * keys, attend)


def _microseconds(
    workload: GpuWorkload, slots: int, attend: Callable[[Tensor, Tensor], Tensor]
) -> float:
    spec = workload.spec
    layers = copies_to_cycle(workload, slots * workload.token_bytes // spec.layers)
    kv = workload.noise(layers, 2, spec.kv_heads, slots, spec.head_dim)
    return microseconds(workload, layers, lambda layer: attend(kv[layer, 0], kv[layer, 1]))
