"""Holds each CUDA path against the CPU's in float32, at real shapes."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from affix.bench.gpu import products
from affix.bench.gpu.workload import AttentionInputs, GpuWorkload, contiguous, over_spans
from affix.engine.attention.cpu.backend import CpuAttention
from affix.engine.attention.probe import Probe
from affix.engine.attention.quantized_kv import narrowed, widened_parts
from affix.engine.attention.triton.backend import TritonAttention
from affix.engine.attention.triton.probe import TritonProbe
from affix.engine.execution.graphs import GraphRunner
from affix.engine.models.formats.dense import DenseFormat
from affix.engine.models.loading import load_model, random_tensors
from affix.engine.models.ranks import ALONE
from affix.engine.models.transformer import Batch, Model
from affix.engine.models.weights import WeightReader
from affix.kvstore.device.pool import KVPool
from affix.kvstore.transfer.copier import StagedCopier

# For the worst row's error, relative to its length. bfloat16 rounds each number by up to 0.004.
_TOLERANCE = 0.04
_CPU = torch.device("cpu")


def check(workload: GpuWorkload) -> Iterator[dict[str, object]]:
    torch.manual_seed(0)
    sizes, tokens = workload.sizes, workload.span_tokens
    layouts = {
        "one step over spans": over_spans(1, workload.step_rows, tokens),
        "a batch of steps over spans": over_spans(sizes.batch, workload.step_rows, tokens),
        "a longer pass over spans": over_spans(2, 2 * sizes.block - 1, tokens),
        "a whole prompt": contiguous(1, sizes.affix - 3, sizes.affix - 3),
    }
    for case, layout in layouts.items():
        yield result(case, _kernel_error(workload, layout))
    batch = layouts["a batch of steps over spans"]
    for name, pool in {"int8": torch.int8, "int4": torch.uint8}.items():
        yield result(f"a batch over {name} KV", _kernel_error(workload, batch, pool))
    yield result("anchor scores", _probe_error(workload))
    for case, ours, expected in products.beside_references(workload):
        yield result(case, worst_row(ours, expected))
    yield result("KV to the host and back", _copy_error(workload))
    yield result("a replayed layer against the CPU's", _replay_error(workload))


def result(case: str, error: float | None, tolerance: float = _TOLERANCE) -> dict[str, object]:
    return {"case": case, "error": error, "passed": error is not None and error < tolerance}


def _kernel_error(
    workload: GpuWorkload, layout: AttentionInputs, pool: torch.dtype | None = None
) -> float:
    spec, read_map = workload.spec, (layout.reads, layout.positions)
    queries = workload.noise(len(layout.positions), spec.heads, spec.head_dim)
    kv = workload.noise(2, spec.kv_heads, layout.slots, spec.head_dim)
    kv = narrowed(kv, pool or kv.dtype)
    output = TritonAttention().plan(*read_map).attend(queries, kv[0], kv[-1], workload.kind())
    keys, values = widened_parts(kv.cpu())
    plan, kind = CpuAttention().plan(*read_map), workload.kind(_CPU)
    return worst_row(output.cpu(), plan.attend(queries.cpu().float(), keys, values, kind))


def _probe_error(workload: GpuWorkload) -> float:
    spec, rows = workload.spec, workload.sizes.block
    [read], at, slots = over_spans(1, rows, workload.span_tokens)
    keys = workload.noise(spec.kv_heads, slots, spec.head_dim)
    queries = workload.noise(rows, spec.heads, spec.head_dim)
    runs = [run._replace(hidden=None) for run in read.runs[:-1]]
    drawn = TritonProbe(runs, at, keys.device).drawn(queries, keys, workload.kind())
    (probe := Probe(runs, at, _CPU)).observe(queries.cpu(), keys.cpu(), workload.kind(_CPU))
    return worst_row(drawn.cpu()[:, None], probe.weights[:, None])


def _copy_error(workload: GpuWorkload) -> float:
    """From scattered pages to others."""
    pages, shape = workload.sizes.batch, workload.spec.kv_shape(workload.dtype)
    pool = KVPool(shape, 2 * pages, 16, workload.device)
    by_page = torch.unflatten(pool.kv.normal_(), 3, (-1, 16))
    sources, targets = torch.randperm(2 * pages).view(2, -1).tolist()
    copier = StagedCopier(pool)
    copier.write([(copier.snapshot(sources, 16 * pages)(), targets)])()
    return worst_row(by_page[:, :, :, targets], by_page[:, :, :, sources])


def _replay_error(workload: GpuWorkload) -> float | None:
    """Two batches through one graph. None if it couldn't be captured."""
    spec = workload.one_layer
    model = load_model(spec, workload.device, workload.dtype, random_weights=True)
    source, dense = random_tensors(workload.device, getattr(torch, workload.dtype)), DenseFormat()

    def on_cpu(name: str, shape: tuple[int, ...]) -> Tensor:
        return source(name, shape).float().cpu()

    reference = Model(spec, WeightReader(spec, on_cpu, dense, dense, ALONE).read())
    layouts = [over_spans(4, workload.step_rows, workload.span_tokens, seed) for seed in (1, 2)]
    pool_slots = max(layout.slots for layout in layouts) + 1
    kv = workload.noise(1, 2, spec.kv_heads, pool_slots, spec.head_dim)
    runner, wide_kv = GraphRunner(model, kv, TritonAttention()), kv.float().cpu()
    replayed, expected = [], []
    for reads, positions, _ in layouts:
        ends = [(read.rows, read.runs[-1].slot + read.runs[-1].length) for read in reads]
        slots = np.concatenate([np.arange(end - rows, end) for rows, end in ends])
        batch = Batch(slots % spec.vocab_size, positions, slots, reads, np.arange(len(slots)))
        replayed.append(runner.forward(batch).cpu())
        expected.append(reference.forward(batch, wide_kv, CpuAttention()))
    return worst_row(torch.cat(replayed), torch.cat(expected)) if runner.captured else None


def worst_row(output: Tensor, expected: Tensor) -> float:
    output, expected = output.float(), expected.float()
    errors = (output - expected).square().sum(-1) / expected.square().sum(-1)
    return float(errors.max().sqrt())
