"""Runs step plans: packs their chunks into one ragged batch, and takes their readouts."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from affix.engine import sizing
from affix.engine.attention.cpu.backend import CpuAttention
from affix.engine.attention.interface import AttentionBackend
from affix.engine.attention.probe import Probe, deviation
from affix.engine.attention.read_map import Read
from affix.engine.execution import sampler
from affix.engine.execution.plan import (
    PREFILL_ROWS,
    Chunk,
    LogitReadout,
    MeasureAttention,
    MeasureDeviation,
    Propose,
    Reading,
    Sample,
    SpanScores,
    StepPlan,
    StepResult,
)
from affix.engine.execution.shallow import split_shallow
from affix.engine.models.batch import Batch
from affix.engine.models.transformer import Model
from affix.kvstore.device.pool import KVPool
from affix.kvstore.transfer.copier import Copier, copier_for

Kind = TypeVar("Kind", Sample, Propose)


class _LogitReader(NamedTuple):
    readout: LogitReadout
    readings: list[Reading]


class _Prober(NamedTuple):
    probe: Probe
    rows: slice
    """Of the batch."""
    readings: list[Reading]


class _Together(Generic[Kind]):
    """Readouts of one kind that are taken in one call, since each call waits for the device."""

    def __init__(self) -> None:
        self._readouts: list[Kind] = []
        self._rows: list[int] = []
        self._readings: list[list[Reading]] = []

    def add(self, readout: Kind, rows: range, readings: list[Reading]) -> None:
        self._readouts.append(readout)
        self._rows += rows
        self._readings.append(readings)

    def read(self, logits: Tensor, take: Callable[[Tensor, list[Kind]], Sequence[Reading]]) -> None:
        if self._rows:
            taken = take(
                logits if len(self._rows) == len(logits) else logits[self._rows], self._readouts
            )
            for readings, reading in zip(self._readings, taken, strict=True):
                readings.append(reading)


class Executor:
    """Holds the weights and the KV, and knows nothing of requests."""

    def __init__(
        self,
        model: Model,
        kv_dtype: str,
        pages: int,
        page_size: int,
        attention: AttentionBackend | None = None,
        graphs: bool = True,
    ) -> None:
        """CUDA graphs take one of the `pages`, for their padding to write to."""
        attention = attention or _default_attention(model.device)
        # Ranks would have to agree on every capture, and on every failure of one.
        graphs = graphs and _can_capture(attention) and model.ranks.shard.size == 1
        shape = model.spec.kv_shape(kv_dtype)
        self.pool = KVPool(shape, pages - graphs, page_size, model.device, scratch_pages=graphs)
        self._model = model
        self._forward = _bind_forward(model, self.pool.kv, attention, graphs)
        self._logit_rows = sizing.logit_rows(model.spec, model.device)

    @property
    def lost(self) -> Exception | None:
        """Why it can take no more steps, if that is known between them."""
        return None

    def execute(self, plan: StepPlan) -> StepResult:
        """Only a prefill waits for the device at its end, to be timed truly."""
        started = time.perf_counter()
        readings: list[list[Reading]] = [[] for _ in plan.chunks]
        work = [
            (part, own)
            for chunk, own in zip(plan.chunks, readings, strict=True)
            for part in split_shallow(chunk, self.pool.kv, self._model.kinds)
        ]
        # Shallowest first, since a chunk's deep rows read what its shallow ones write.
        for depth in sorted({part.depth for part, _ in work}, key=lambda depth: depth or math.inf):
            self._run([each for each in work if each[0].depth == depth], depth)
        if plan.rows >= PREFILL_ROWS:
            self.synchronize()
        return StepResult(readings, time.perf_counter() - started)

    def synchronize(self) -> None:
        """Raises if the device is lost."""
        if self.pool.kv.is_cuda:
            torch.cuda.current_stream(self.pool.kv.device).synchronize()

    def copier(self) -> Copier:
        return copier_for(self.pool)

    def close(self) -> None:
        """Stops what it has started."""

    def _run(self, work: Sequence[tuple[Chunk, list[Reading]]], depth: int | None) -> None:
        readers: list[_LogitReader] = []
        probers: list[_Prober] = []
        outputs = [np.empty(0, np.int64)]
        row = 0
        for chunk, readings in work:
            for readout in chunk.readouts:
                rows = readout.rows - chunk.start
                if isinstance(readout, MeasureAttention):
                    probe = Probe(readout.spans, chunk.positions[rows], self._model.device)
                    asking = slice(row + rows[0], row + rows[-1] + 1)
                    probers.append(_Prober(probe, asking, readings))
                elif not isinstance(readout, MeasureDeviation):
                    readers.append(_LogitReader(readout, readings))
                    outputs.append(rows + row)
            row += len(chunk.tokens)

        chunks = [chunk for chunk, _ in work]
        batch = Batch(
            tokens=np.concatenate([chunk.tokens for chunk in chunks]),
            positions=np.concatenate([chunk.positions for chunk in chunks]),
            slots=np.concatenate([chunk.slots for chunk in chunks]),
            reads=[Read(len(chunk.tokens), chunk.runs) for chunk in chunks],
            outputs=np.concatenate(outputs),
            depth=depth,
            observer=partial(self._observe, probers) if probers else None,
            causal_block=self._model.spec.causal_block,
        )
        self._read_logits(self._forward(batch), readers)
        for probe, _, readings in probers:
            readings.append(SpanScores(probe.weights.cpu().numpy()))
        self._read_deviations(work, depth)

    def _observe(self, probers: Sequence[_Prober], layer: int, queries: Tensor) -> None:
        for probe, rows, _ in probers:
            probe.observe(queries[rows], self.pool.kv[layer, 0], self._model.kinds[layer])

    def _read_logits(self, hidden: Tensor, readers: Sequence[_LogitReader]) -> None:
        """A bounded number of rows at a time, so that scoring a prompt takes little memory."""
        starts = [0, *accumulate(len(reader.readout.rows) for reader in readers)]
        for first in range(0, starts[-1], self._logit_rows):
            logits = self._model.logits(hidden[first : first + self._logit_rows])
            if self._model.ranks.shard.rank:
                continue  # The first rank reads them.
            draws, proposals = _Together[Sample](), _Together[Propose]()
            for (readout, readings), start, end in zip(readers, starts, starts[1:], strict=False):
                low, high = max(start, first), min(end, first + len(logits))
                if low >= high:
                    continue
                rows, part = range(low - first, high - first), slice(low - start, high - start)
                if isinstance(readout, Sample):
                    draws.add(readout, rows, readings)
                elif isinstance(readout, Propose):
                    own = readout._replace(rows=readout.rows[part], uniforms=readout.uniforms[part])
                    proposals.add(own, rows, readings)
                else:
                    readings.append(sampler.read(logits[rows.start : rows.stop], readout, part))
            draws.read(logits, sampler.sample)
            proposals.read(logits, sampler.propose)

    def _read_deviations(
        self, work: Sequence[tuple[Chunk, list[Reading]]], depth: int | None
    ) -> None:
        layer = len(self._model.kinds[:depth]) - 1
        for chunk, readings in work:
            for readout in chunk.readouts:
                if isinstance(readout, MeasureDeviation):
                    kv, kind = self.pool.kv[layer], self._model.kinds[layer]
                    distances = deviation(kv, readout.spans, chunk.runs, kind)
                    readings.append(SpanScores(distances.cpu().numpy()))


def _default_attention(device: torch.device) -> AttentionBackend:
    if device.type == "cpu":
        return CpuAttention()
    # Triton is loaded only where it is used.
    from affix.engine.attention.triton.backend import TritonAttention

    return TritonAttention()


def _can_capture(attention: AttentionBackend) -> bool:
    triton_backend = sys.modules.get("affix.engine.attention.triton.backend")
    return triton_backend is not None and isinstance(attention, triton_backend.TritonAttention)


def _bind_forward(
    model: Model, kv: Tensor, attention: AttentionBackend, graphs: bool
) -> Callable[[Batch], Tensor]:
    if not graphs:
        return partial(model.forward, kv=kv, backend=attention)
    from affix.engine.attention.triton.backend import TritonAttention
    from affix.engine.execution.graphs import GraphRunner

    assert isinstance(attention, TritonAttention)
    return GraphRunner(model, kv, attention).forward
