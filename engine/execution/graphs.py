"""Decode and block steps as CUDA graphs.

A small step spends longer launching kernels than running them. So it is padded to one of a few
fixed shapes, copied into that shape's buffers, and replayed with one launch.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from affix.engine.attention.triton.backend import TritonAttention
from affix.engine.attention.triton.tables import DeviceTables
from affix.engine.models.batch import Batch, Inputs
from affix.engine.models.transformer import Model

logger = logging.getLogger(__name__)

Step = Callable[[], Tensor]
Capture = Callable[[Step], Step]
"""Records a step's device work, and returns a function that does it again."""

_READS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_ROWS_EACH = (1, 16, 32, 64, 128)
# Up to about 128 rows, a step costs little more than reading the weights, so padding is nearly
# free. Past about 1,024, the device is the slower side and launches hide behind it.
_MOST_PADDING = 128
_MOST_ROWS = 1024


class Bucket(NamedTuple):
    reads: int
    rows_each: int

    @property
    def rows(self) -> int:
        return self.reads * self.rows_each


def bucket_for(batch: Batch) -> Bucket | None:
    """The fixed shape that a batch is padded to, or None if it should run eagerly."""
    if batch.observer or batch.depth is not None or not batch.reads:
        return None
    longest = max(read.rows for read in batch.reads)
    if len(batch.reads) > _READS[-1] or longest > _ROWS_EACH[-1]:
        return None
    bucket = Bucket(
        next(reads for reads in _READS if reads >= len(batch.reads)),
        next(rows for rows in _ROWS_EACH if rows >= longest),
    )
    return bucket if bucket.rows <= min(_MOST_ROWS, len(batch.tokens) + _MOST_PADDING) else None


class GraphRunner:
    """`Model.forward`, replayed where that is quicker. Padding rows write to the last slot of `kv`.

    Each shape is captured at its first use. Off CUDA the padded step is simply run.
    """

    def __init__(
        self, model: Model, kv: Tensor, backend: TritonAttention, capture: Capture | None = None
    ) -> None:
        self._model = model
        self._kv = kv
        self._backend = backend
        self._capture: Capture | None = capture or (
            CudaCapture(kv.device) if kv.is_cuda else lambda step: step
        )
        self._steps: dict[Bucket, _StaticStep] = {}
        self._replays: dict[Bucket, Step] = {}

    @property
    def captured(self) -> set[Bucket]:
        return set(self._replays)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Tensor:
        bucket = bucket_for(batch)
        if bucket and (replay := self._prepare(bucket, batch)):
            # A copy, since the graphs share their memory.
            return replay().index_select(0, self._steps[bucket].outputs[: len(batch.outputs)])
        return self._model.forward(batch, self._kv, self._backend)

    def _prepare(self, bucket: Bucket, batch: Batch) -> Step | None:
        if bucket not in self._replays and self._capture is None:
            return None
        if bucket not in self._steps:
            self._steps[bucket] = _StaticStep(bucket, self._model, self._kv, self._backend)
        step = self._steps[bucket]
        if not step.load(batch):
            return None
        if bucket not in self._replays and self._capture:
            try:
                self._replays[bucket] = self._capture(step.run)
            except RuntimeError as error:
                logger.warning("Capturing a CUDA graph failed; new shapes run eagerly: %s", error)
                self._capture = None
        return self._replays.get(bucket)


class _StaticStep:
    """A forward pass that reads only buffers whose addresses never change."""

    def __init__(self, bucket: Bucket, model: Model, kv: Tensor, backend: TritonAttention) -> None:
        self._rows = bucket.rows
        self._model = model
        self._kv = kv
        self._plan = backend.static_plan(*bucket, model.spec.heads, kv[0, 0])
        self._buffers = DeviceTables([bucket.rows] * 4, kv.device, torch.int64)
        tokens, positions, slots, self.outputs = self._buffers.tables
        self._inputs = Inputs(tokens, positions, slots, self._plan)

    def load(self, batch: Batch) -> bool:
        if not self._plan.load(batch.reads, batch.horizons):
            return False
        slots = np.full(self._rows, self._kv.shape[3] - 1)
        slots[: len(batch.slots)] = batch.slots
        self._buffers.fill([batch.tokens, batch.positions, slots, batch.outputs])
        return True

    def run(self) -> Tensor:
        """Running it twice writes the same KV twice, so it may be rehearsed on a live batch."""
        self._plan.begin()
        return self._model.run(self._inputs, self._kv)


class CudaCapture:
    """Captures graphs that share one memory pool, so an output lasts until the next replay."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        main = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main)
        try:
            # Entered here too, because torch stays on the capture stream if a capture fails.
            with torch.cuda.stream(self._stream):
                step()  # Compiles kernels and sets up cuBLAS, which can't happen in a capture.
                # Other threads go on moving KV between tiers meanwhile.
                with torch.cuda.graph(
                    graph, self._pool, self._stream, capture_error_mode="thread_local"
                ):
                    output = step()
        finally:
            main.wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
