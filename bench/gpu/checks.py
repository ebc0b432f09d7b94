"""Holds each CUDA path against a plain float32 one, at real shapes."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from affix.bench.gpu import products
from affix.bench.gpu.workload import AttentionInputs, GpuWorkload, contiguous, over_spans
from affix.engine.attention.cpu.backend import CpuAttention
from affix.engine.attention.quantized_kv import narrowed, widened
from affix.engine.attention.interface import AttentionKind, Read
from affix.engine.attention.probe import turned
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
        yield _result(case, _kernel_error(workload, layout))
    batch = layouts["a batch of steps over spans"]
    yield _result("a batch over int8 KV", _kernel_error(workload, batch, int8=True))
    yield _result("anchor scores", _probe_error(workload))
    for case, ours, expected in products.beside_references(workload):
        yield _result(case, _worst_row(ours, expected))
    yield _result("KV to the host and back", _copy_error(workload))
    yield _result("a replayed layer against the CPU's", _replay_error(workload))


def _result(case: str, error: float | None) -> dict[str, object]:
    passed = error is not None and error < _TOLERANCE
    return {"case": case, "error": error, "passed": passed}


def _kernel_error(workload: GpuWorkload, layout: AttentionInputs, int8: bool = False) -> float:
    spec, kind = workload.spec, workload.kind()
    kv = workload.noise(2, spec.kv_heads, layout.slots, spec.head_dim)
    keys, values = narrowed(kv, torch.int8) if int8 else kv
    queries = workload.noise(len(layout.positions), spec.heads, spec.head_dim)
    output = (
        TritonAttention().plan(layout.reads, layout.positions).attend(queries, keys, values, kind)
    )
    rows = [read.rows for read in layout.reads]
    positions = torch.from_numpy(layout.positions).to(keys.device)
    expected = [
        _dense(read, asking, at, keys, values, kind)
        for read, asking, at in zip(
            layout.reads, torch.split(queries, rows), torch.split(positions, rows), strict=True
        )
    ]
    return _worst_row(output, torch.cat(expected))


def _dense(
    read: Read, queries: Tensor, at: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind
) -> Tensor:
    """In float32, on keys that were copied and turned to their places."""
    moved, gathered, places = [], [], []
    for run in read.runs:
        kept = np.arange(run.length) if run.hidden is None else np.flatnonzero(~run.hidden)
        slots = torch.from_numpy(run.slot + kept).to(keys.device)
        moved.append(turned(widened(keys[:, slots]), run.shift, kind))
        gathered.append(widened(values[:, slots]))
        places.append(torch.from_numpy(run.key_positions()[kept]).to(keys.device))
    grouped = queries.float().reshape(len(queries), len(keys), -1, queries.shape[2])
    scores = torch.einsum("qhgd,hkd->hgqk", grouped, torch.cat(moved, 1)) * kind.scale
    if kind.causal:
        scores.masked_fill_(torch.cat(places) > at[:, None], -torch.inf)
    attended = torch.einsum("hgqk,hkd->qhgd", scores.softmax(-1), torch.cat(gathered, 1))
    return attended.flatten(1, 2)


def _probe_error(workload: GpuWorkload) -> float:
    spec, kind, rows = workload.spec, workload.kind(), workload.sizes.block
    [read], at, slots = over_spans(1, rows, workload.span_tokens)
    keys = workload.noise(spec.kv_heads, slots, spec.head_dim)
    queries, runs = workload.noise(rows, spec.heads, spec.head_dim), read.runs[:-1]
    moved = [turned(keys[:, run.slot :][:, : run.length].float(), run.shift, kind) for run in runs]
    grouped = queries.float().reshape(rows, len(keys), -1, spec.head_dim)
    scores = torch.einsum("qhgd,hkd->hgqk", grouped, torch.cat(moved, 1)) * kind.scale
    drawn = TritonProbe(runs, at, keys.device).drawn(queries, keys, kind)
    return _worst_row(drawn[:, None], scores.softmax(-1).sum((0, 1, 2))[:, None])


def _copy_error(workload: GpuWorkload) -> float:
    """From scattered pages to others."""
    pages, shape = workload.sizes.batch, workload.spec.kv_shape(workload.dtype)
    pool = KVPool(shape, 2 * pages, 16, workload.device)
    by_page = torch.unflatten(pool.kv.normal_(), 3, (-1, 16))
    sources, targets = torch.randperm(2 * pages).view(2, -1).tolist()
    copier = StagedCopier(pool)
    copier.write([(copier.snapshot(sources, 16 * pages)(), targets)])()
    return _worst_row(by_page[:, :, :, targets], by_page[:, :, :, sources])


def _replay_error(workload: GpuWorkload) -> float | None:
    """Two batches through one graph. None if it couldn't be captured."""
    spec, cpu = workload.one_layer, torch.device("cpu")
    model = load_model(spec, workload.device, workload.dtype, random_weights=True)
    source, dense = random_tensors(workload.device, getattr(torch, workload.dtype)), DenseFormat()

    def on_cpu(name: str, shape: tuple[int, ...]) -> Tensor:
        return source(name, shape).float().to(cpu)

    reference = Model(spec, WeightReader(spec, on_cpu, dense, dense, ALONE).read())
    layouts = [over_spans(4, workload.step_rows, workload.span_tokens, seed) for seed in (1, 2)]
    pool_slots = max(layout.slots for layout in layouts) + 1
    kv = workload.noise(1, 2, spec.kv_heads, pool_slots, spec.head_dim)
    runner, wide_kv = GraphRunner(model, kv, TritonAttention()), kv.float().to(cpu)
    replayed, expected = [], []
    for reads, positions, _ in layouts:
        ends = [(read.rows, read.runs[-1].slot + read.runs[-1].length) for read in reads]
        slots = np.concatenate([np.arange(end - rows, end) for rows, end in ends])
        batch = Batch(slots % spec.vocab_size, positions, slots, reads, np.arange(len(slots)))
        replayed.append(runner.forward(batch).to(cpu))
        expected.append(reference.forward(batch, wide_kv, CpuAttention()))
    return _worst_row(torch.cat(replayed), torch.cat(expected)) if runner.captured else None


def _worst_row(output: Tensor, expected: Tensor) -> float:
    output, expected = output.float(), expected.float()
    errors = (output - expected).square().sum(-1) / expected.square().sum(-1)
    return float(errors.max().sqrt())
