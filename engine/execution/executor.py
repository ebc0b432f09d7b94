"""Runs step plans: packs their chunks into one ragged batch, and takes their readouts."""

import math
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from affix.engine import sizing
from affix.engine.attention.cpu.backend import CpuAttention
from affix.engine.attention.interface import (
    AttentionBackend,
    Indices,
    KVRun,
    Read,
    Scan,
)
from affix.engine.attention.probe import Probe, deviation, turned
from affix.engine.attention.quantized_kv import narrowed, widened_parts
from affix.engine.execution import sampler
from affix.engine.execution.image_rows import reads_within_blocks
from affix.engine.execution.plan import (
    PREFILL_ROWS,
    Chunk,
    Denoise,
    LogitReadout,
    MeasureAttention,
    MeasureDeviation,
    Propose,
    Reading,
    ReadLogits,
    Readout,
    Sample,
    ShallowRows,
    SpanScores,
    StepPlan,
    StepResult,
)
from affix.engine.execution.states import StatePool
from affix.engine.models.calibration import Calibration
from affix.engine.models.hardware import release_freed_memory
from affix.engine.models.loading import load_model
from affix.engine.models.low_rank import Adapter, Factors, RowMask, lay_out
from affix.engine.models.ranks import ALONE, Ranks
from affix.engine.models.spec import ModelSpec
from affix.engine.models.transformer import Batch, Model
from affix.kvstore.device.pool import LayerPools
from affix.kvstore.transfer.copier import Copier, copier_for


@dataclass(frozen=True, slots=True)
class Setup:
    spec: ModelSpec
    dtype: str
    kv_dtype: str
    device_cache: int | None
    page_size: int
    random_weights: bool
    calibration: Calibration | None = None

    def load(self, device: torch.device, ranks: Ranks = ALONE) -> tuple[Model, int]:
        """This rank's share of the model, and the pages that it has room for."""
        model = load_model(
            self.spec, device, self.dtype, self.random_weights, ranks, self.calibration
        )
        release_freed_memory()
        token_bytes = model.spec.kv_shape(self.kv_dtype).bytes_per_token
        size = ranks.shard.size
        return model, sizing.pool_pages(
            self.device_cache, token_bytes, self.page_size, device, size
        )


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
        attention = attention or default_attention(model.device)
        # Ranks would have to agree on every capture, and on every failure of one.
        graphs = graphs and _can_capture(attention) and model.ranks.shard.size == 1
        graphs = graphs and model.spec.uniform_cache
        caches = model.spec.caches
        self.shares = sizing.pool_shares(model.spec, kv_dtype, pages - graphs, page_size)
        pages, thin_pages, state_slots, _ = self.shares
        self._kv = LayerPools(caches, kv_dtype, pages, page_size, model.device, graphs, thin_pages)
        self._states = StatePool(model.spec, state_slots, self._kv.pools)
        self._kv.read |= self._states.layers
        self.pool = self._kv.pools[0]
        """Any others have the same pages, on the same device."""
        self._model = model
        self._adapters: dict[bytes, Adapter] = {}
        self._forward = _bind_forward(model, self._kv, attention, graphs)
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
            for part in split_shallow(chunk, self._kv.written, self._model)
        ]
        for load in plan.loads:
            self._states.load(load)
        # Shallowest first, since a chunk's deep rows read what its shallow ones write.
        for depth in sorted({part.depth for part, _ in work}, key=lambda depth: depth or math.inf):
            for canvas in (False, True):
                alike = [
                    w for w in work if (w[0].depth, w[0].guesses is not None) == (depth, canvas)
                ]
                if alike:
                    self._run(alike, depth)
        for save in plan.saves:
            self._states.save(save)
        if plan.moves:
            self._kv.move(plan.moves)
        if plan.rows >= PREFILL_ROWS:
            self.synchronize()
        return StepResult(readings, time.perf_counter() - started)

    def set_adapter(self, name: bytes, factors: Factors | None, spec: ModelSpec) -> None:
        """Keeps factors for chunks to name, or drops them. `ModelError` leaves all as it was."""
        if factors is None:
            del self._adapters[name]
        else:
            self._adapters[name] = lay_out(factors, spec, self._model.weights, self._model.ranks)

    def synchronize(self) -> None:
        """Raises if the device is lost."""
        if self.pool.kv.is_cuda:
            torch.cuda.current_stream(self.pool.kv.device).synchronize()

    def copier(self) -> Copier:
        return copier_for(*self._kv.pools)

    def close(self) -> None:
        """Stops what it has started."""

    def _run(self, work: Sequence[tuple[Chunk, list[Reading]]], depth: int | None) -> None:
        readers: list[_LogitReader] = []
        probers: list[_Prober] = []
        outputs = [np.empty(0, np.int64)]
        embeddings = []
        total = sum(len(chunk.tokens) for chunk, _ in work)
        adapters = defaultdict[Adapter, RowMask](lambda: np.zeros(total, bool))
        row = 0
        for chunk, readings in work:
            for each in chunk.adapters:
                mask = adapters[self._adapters[each.name]]
                mask[row : row + len(chunk.tokens)] = chunk.positions >= each.start
            for position, values in chunk.embeddings:
                own = np.arange(*chunk.positions.searchsorted((position, position + len(values))))
                embeddings.append((row + own, values[chunk.positions[own] - position]))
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
            embeddings=embeddings,
            scans=[scan for chunk in chunks for scan in chunk.scans],
            canvas=_canvas(chunks),
            adapters=adapters,
        )
        batch = _with_images(batch, chunks, self._model.spec)
        self._read_logits(self._forward(batch), readers)
        for probe, _, readings in probers:
            readings.append(SpanScores(probe.weights.cpu().numpy()))
        self._read_deviations(work, depth)

    def _observe(self, probers: Sequence[_Prober], layer: int, queries: Tensor) -> None:
        for probe, rows, _ in probers:
            probe.observe(queries[rows], self._kv.read[layer][0], self._model.kinds[layer])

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
                elif isinstance(readout, Denoise):
                    own_logits, embed = (
                        logits[rows.start : rows.stop],
                        self._model.expected_embedding,
                    )
                    readings.append(sampler.denoise(own_logits, readout, part, embed))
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
                    kv, kind = self._kv.read[layer], self._model.kinds[layer]
                    distances = deviation(kv, readout.spans, chunk.runs, kind)
                    readings.append(SpanScores(distances.cpu().numpy()))


def _with_images(batch: Batch, chunks: Sequence[Chunk], spec: ModelSpec) -> Batch:
    if not (vision := spec.vision):
        return batch
    if vision.stand_in is not None:
        for rows, _ in batch.embeddings:
            batch.tokens[rows] = vision.stand_in
    if any(chunk.rotary is not None for chunk in chunks):
        rotary = [
            c.positions[:, None].repeat(3, 1) if c.rotary is None else c.rotary for c in chunks
        ]
        return replace(batch, rotary=np.concatenate(rotary))
    if not any(chunk.blocks for chunk in chunks):
        return batch
    window = min(each.window or spec.max_positions for each in spec.attention)
    reads = [r for c in chunks for r in reads_within_blocks(c.runs, c.positions, c.blocks, window)]
    if vision.bidirectional == "windowed":
        return replace(batch, window_reads=reads)
    return replace(batch, reads=reads)


def _canvas(chunks: Sequence[Chunk]) -> tuple[Indices, NDArray[np.float32]] | None:
    if not (guesses := [chunk.guesses for chunk in chunks if chunk.guesses is not None]):
        return None
    horizons = [np.full(len(chunk.tokens), chunk.positions[0]) for chunk in chunks]
    return np.concatenate(horizons), np.concatenate(guesses, dtype=np.float32)


def default_attention(device: torch.device) -> AttentionBackend:
    if device.type == "cpu":
        return CpuAttention()
    # Triton is loaded only where it is used.
    from affix.engine.attention.triton.backend import TritonAttention

    return TritonAttention()


def _can_capture(attention: AttentionBackend) -> bool:
    triton_backend = sys.modules.get("affix.engine.attention.triton.backend")
    return triton_backend is not None and isinstance(attention, triton_backend.TritonAttention)


def _bind_forward(
    model: Model, pools: LayerPools, attention: AttentionBackend, graphs: bool
) -> Callable[[Batch], Tensor]:
    kv = pools.pools[0].kv
    if not graphs:
        return partial(
            model.forward, kv=kv if model.spec.uniform_cache else pools.read, backend=attention
        )
    from affix.engine.attention.triton.backend import TritonAttention
    from affix.engine.execution.graphs import GraphRunner

    assert isinstance(attention, TritonAttention)
    return GraphRunner(model, kv, attention).forward


def split_shallow(chunk: Chunk, kv: Mapping[int, Tensor], model: Model) -> list[Chunk]:
    """Copies the KV that shallow rows don't compute, and gives plain chunks that do the rest.

    The first stops at their depth. The second takes the other rows through every layer, so the few
    that lie among the shallow ones are computed twice. In return, no model needs to know of this.
    """
    shallow = chunk.shallow
    if shallow is None or (chunk.depth or model.spec.layers) <= shallow.depth:
        return [chunk]
    rows = shallow.rows - chunk.start
    _copy_later_layers(shallow, chunk.slots[rows], kv, model)
    lower = _rows_of(chunk, np.arange(rows[-1] + 1))._replace(readouts=(), depth=shallow.depth)
    deep = np.delete(np.arange(len(chunk.tokens)), rows)
    if not len(deep):
        return [lower]
    readouts = [
        readout._replace(rows=chunk.start + deep.searchsorted(readout.rows - chunk.start))
        for readout in chunk.readouts
    ]
    return [lower, _rows_of(chunk, deep)._replace(readouts=readouts)]


def _rows_of(chunk: Chunk, rows: Indices) -> Chunk:
    return chunk._replace(
        tokens=chunk.tokens[rows],
        positions=chunk.positions[rows],
        slots=chunk.slots[rows],
        rotary=None if chunk.rotary is None else chunk.rotary[rows],
        shallow=None,
    )


def _copy_later_layers(
    shallow: ShallowRows, slots: Indices, kv: Mapping[int, Tensor], model: Model
) -> None:
    packed = np.stack((slots, shallow.sources, shallow.shifts, shallow.moved))
    targets, sources, shifts, moved = torch.from_numpy(packed).to(model.device)
    for index, layer in ((at, own) for at, own in kv.items() if at >= shallow.depth):
        copied = widened_parts(layer.index_select(2, sources))
        if (correction := model.weights.layers[index].correction) is not None:
            ratio, offset = correction.transpose(0, 1)[:, :, None] * moved[:, None]
            pairs = torch.complex(*copied[0].chunk(2, -1)) * torch.complex(*ratio.chunk(2, -1))
            copied += torch.stack([torch.cat([pairs.real, pairs.imag], -1), offset])
        copied[0] = turned(copied[0], shifts[:, None], model.kinds[index])
        layer.index_copy_(2, targets, narrowed(copied, layer.dtype))


# Whatever the heads' grouping, these meet every size of tile.
_WARM_UP_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_WARM_UP_KEYS = 4096
_CASCADED_READS = 64


def warm_up_plans(slots: int) -> Iterator[StepPlan]:
    """Steps that make a GPU compile its kernels. They write to the first slot, and read any."""
    runs = [KVRun(0, min(slots, _WARM_UP_KEYS), 0)]

    def chunk(rows: int, readout: Readout) -> Chunk:
        zeros = np.zeros(rows, np.int64)
        return Chunk(0, zeros, zeros, zeros, runs, [readout], None, scans=[Scan(rows, -1, 0)])

    last = ReadLogits(np.zeros(1, np.int64))
    yield from (StepPlan([chunk(rows, last)]) for rows in _WARM_UP_ROWS)
    yield StepPlan([chunk(1, last)] * _CASCADED_READS)
    yield StepPlan([chunk(2, MeasureAttention(np.arange(2), runs))])


_MARGIN = 10
_RECENT_STEPS = 32
_UNKNOWN_SECONDS = 60.0
# At about this length of context, a row's attention costs as much as the rest of it.
_BREAK_EVEN_TOKENS = 1024


class StepWatchdog:
    """Tells a step that is stuck from one that is merely long, by the engine's recent speed."""

    def __init__(self, least_seconds: float) -> None:
        self.patience = self._least = least_seconds
        """How long what the engine is doing now may take, in seconds. Any thread may read it."""
        self._recent = deque[float](maxlen=_RECENT_STEPS)
        self._largest_work = 0.0
        self._seconds_per_work = 0.0
        """In the largest step, where fixed costs count least."""

    @contextmanager
    def executing(self, plan: StepPlan) -> Iterator[None]:
        work = sum(
            len(chunk.tokens) * (1 + int(chunk.positions[-1]) / _BREAK_EVEN_TOKENS)
            for chunk in plan.chunks
        )
        slowest = max(self._recent, default=_UNKNOWN_SECONDS)
        self.patience = max(self._least, _MARGIN * max(slowest, work * self._seconds_per_work))
        started = time.monotonic()
        yield
        self._recent.append(seconds := time.monotonic() - started)
        if work >= self._largest_work:
            self._largest_work, self._seconds_per_work = work, seconds / work

    def rest(self) -> None:
        """Call it when a step is over."""
        self.patience = self._least
