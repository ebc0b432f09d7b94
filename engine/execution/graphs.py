"""Small steps as CUDA graphs.

A small step spends longer launching kernels than running them. So it is padded to one of a few
fixed shapes, copied into fixed buffers, and replayed with one launch.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from affix.engine.attention.triton.backend import ShapedPlan, TritonAttention
from affix.engine.attention.triton.tables import DeviceTables
from affix.engine.attention.triton.work import Shape
from affix.engine.models.transformer import Batch, Inputs, Model
from affix.utils.garbage import without_collection

logger = logging.getLogger(__name__)

Step = Callable[[], Tensor]
Capture = Callable[[Step], Step]
"""Records a step's device work, and returns a function that does it again."""

# Up to about 128 rows, a step costs little more than reading the weights, so padding is nearly
# free. Past about 1,024, the device is the slower side and launches hide behind it.
_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, *range(128, 1025, 64))
_MOST_GRAPHS = 256
_TABLE_WORDS = 1 << 22
_ROOM_TO_CAPTURE = 1 << 30


def padded_rows(batch: Batch) -> int | None:
    """None if the batch should run eagerly."""
    if (
        batch.observer
        or batch.embeddings
        or batch.adapters
        or batch.depth is not None
        or not len(batch.tokens)
    ):
        return None
    return next((rows for rows in _ROWS if rows >= len(batch.tokens)), None)


class _Buffers(NamedTuple):
    """One shape's views of the memory that all graphs read."""

    rows: DeviceTables
    attention: DeviceTables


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
        self._row_memory = torch.empty(5 * _ROWS[-1], dtype=torch.int64, device=kv.device)
        self._table_memory = torch.empty(_TABLE_WORDS, dtype=torch.int32, device=kv.device)
        self._graphs: dict[Shape, tuple[_Buffers, Step]] = {}

    @property
    def captured(self) -> set[Shape]:
        return set(self._graphs)

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Tensor:
        if (rows := padded_rows(batch)) and (graph := self._loaded(batch, rows)):
            buffers, replay = graph
            # A copy, since the graphs share their memory.
            return replay().index_select(0, buffers.rows.tables[-1][: len(batch.outputs)])
        return self._model.forward(batch, self._kv, self._backend)

    def _loaded(self, batch: Batch, rows: int) -> tuple[_Buffers, Step] | None:
        heads, keys = self._model.spec.heads, self._kv[0, 0]
        work = self._backend.divide(batch.reads, batch.horizons, heads, keys)
        shape = work.padded_shape(rows)
        if shape in self._graphs:
            buffers = self._graphs[shape][0]
        elif self._capture and len(self._graphs) < _MOST_GRAPHS:
            attention = DeviceTables(shape.table_sizes, self._table_memory)
            buffers = _Buffers(DeviceTables([rows] * 3, self._row_memory), attention)
        else:
            return None
        if not buffers.attention.fill(work.tables):
            return None
        slots = np.full(rows, self._kv.shape[3] - 1)
        slots[: len(batch.slots)] = batch.slots
        buffers.rows.fill([batch.tokens, batch.times, slots, batch.outputs])
        if shape not in self._graphs:
            self._add_graph(shape, buffers)
        return self._graphs.get(shape)

    def _add_graph(self, shape: Shape, buffers: _Buffers) -> None:
        model, kv = self._model, self._kv

        def step() -> Tensor:
            """Running it twice writes the same KV twice, so it may be warmed up on a live batch."""
            tokens, positions, slots, _ = buffers.rows.tables
            return model.run(
                Inputs(tokens, positions, slots, ShapedPlan(shape, buffers.attention)), kv
            )

        assert self._capture
        try:
            self._graphs[shape] = buffers, self._capture(step)
        except RuntimeError as error:
            logger.warning("Capturing a CUDA graph failed; new shapes run eagerly: %s", error)
            self._capture = None


class CudaCapture:
    """Captures graphs that share one memory pool, so an output lasts until the next replay."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._pool = torch.cuda.graph_pool_handle()
        # Dropping any graph frees its stream's cuBLAS workspace, which its siblings use too
        # (pytorch#193402). So each replay keeps them all, those whose capture failed included.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def __call__(self, step: Step) -> Step:
        self._graphs.append(torch.cuda.CUDAGraph())
        graphs, index = self._graphs, len(self._graphs) - 1
        main = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main)
        try:
            # A collection may destroy an old graph or event, which invalidates a capture.
            with torch.cuda.stream(self._stream), without_collection():
                step()  # Compiles kernels and sets up cuBLAS, which can't happen in a capture.
                if torch.cuda.mem_get_info()[0] < _ROOM_TO_CAPTURE:
                    torch.cuda.empty_cache()  # A capture can't take back what torch has cached.
                # Other threads go on moving KV between tiers meanwhile.
                with torch.inference_mode(False):  # It makes tensors that all captures change.
                    graphs[index].capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    output = step()
                finally:
                    graphs[index].capture_end()
        finally:
            main.wait_stream(self._stream)

        def replay() -> Tensor:
            graphs[index].replay()
            return output

        return replay
