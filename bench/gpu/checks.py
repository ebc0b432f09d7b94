"""Holds the kernel against dense attention, and CUDA graphs against eager steps, at real shapes."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from affix.bench.gpu.workload import AttentionInputs, GpuWorkload, contiguous, over_spans
from affix.engine.attention.interface import AttentionKind
from affix.engine.attention.probe import turned
from affix.engine.attention.read_map import Read
from affix.engine.attention.triton.backend import TritonAttention
from affix.engine.execution.graphs import GraphRunner
from affix.engine.models.batch import Batch
from affix.engine.models.loading import load_model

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
        yield _result(workload, case, _kernel_error(workload, layout))
    yield _result(workload, "graph replays against eager steps", _replay_error(workload))


def _result(workload: GpuWorkload, case: str, error: float | None) -> dict[str, object]:
    passed = error is not None and error < _TOLERANCE
    return {"shape": workload.name, "case": case, "error": error, "passed": passed}


def _kernel_error(workload: GpuWorkload, layout: AttentionInputs) -> float:
    spec, kind = workload.spec, workload.kind()
    keys, values = workload.noise(2, spec.kv_heads, layout.slots, spec.head_dim)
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
        moved.append(turned(keys[:, slots].float(), run.shift, kind))
        gathered.append(values[:, slots].float())
        places.append(torch.from_numpy(run.key_positions()[kept]).to(keys.device))
    grouped = queries.float().reshape(len(queries), len(keys), -1, queries.shape[2])
    scores = torch.einsum("qhgd,hkd->hgqk", grouped, torch.cat(moved, 1)) * kind.scale
    if kind.causal:
        scores.masked_fill_(torch.cat(places) > at[:, None], -torch.inf)
    attended = torch.einsum("hgqk,hkd->qhgd", scores.softmax(-1), torch.cat(gathered, 1))
    return attended.flatten(1, 2)


def _replay_error(workload: GpuWorkload) -> float | None:
    """Two batches through one graph. None if it couldn't be captured."""
    spec, backend = workload.one_layer, TritonAttention()
    model = load_model(spec, workload.device, workload.dtype, random_weights=True)
    layouts = [
        over_spans(count, workload.step_rows, workload.span_tokens, count) for count in (4, 3)
    ]
    pool_slots = max(layout.slots for layout in layouts) + 1
    kv = workload.noise(1, 2, spec.kv_heads, pool_slots, spec.head_dim)
    runner = GraphRunner(model, kv, backend)
    replayed, eager = [], []
    for reads, positions, _ in layouts:
        ends = [(read.rows, read.runs[-1].slot + read.runs[-1].length) for read in reads]
        slots = np.concatenate([np.arange(end - rows, end) for rows, end in ends])
        batch = Batch(slots % spec.vocab_size, positions, slots, reads, np.arange(len(slots)))
        replayed.append(runner.forward(batch))
        eager.append(model.forward(batch, kv, backend))
    return _worst_row(torch.cat(replayed), torch.cat(eager)) if runner.captured else None


def _worst_row(output: Tensor, expected: Tensor) -> float:
    output, expected = output.float(), expected.float()
    errors = (output - expected).square().sum(-1) / expected.square().sum(-1)
    return float(errors.max().sqrt())
