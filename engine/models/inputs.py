"""A batch made ready for the device: all the host's work for one forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from affix.engine.attention.interface import AttentionBackend, AttentionPlan, Indices, Read
from affix.engine.models.batch import Batch


@dataclass(frozen=True, slots=True)
class Inputs:
    """See `Batch`. The tensors are int64, on the device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    plan: AttentionPlan
    outputs: Tensor | None = None
    """The rows that go on after the last layer's KV. None means all."""
    output_plan: AttentionPlan | None = None
    """The read map of those rows alone, if there are some."""
    depth: int | None = None
    observer: Callable[[int, Tensor], None] | None = None


def prepare(batch: Batch, backend: AttentionBackend, device: torch.device) -> Inputs:
    rows = len(batch.tokens)
    outputs = batch.outputs if batch.depth is None else batch.outputs[:0]
    # One transfer for all four.
    packed = np.concatenate([batch.tokens, batch.positions, batch.slots, outputs], dtype=np.int64)
    tokens, positions, slots, wanted = (
        torch.from_numpy(packed).to(device).tensor_split([rows, 2 * rows, 3 * rows])
    )
    plan = backend.plan(batch.reads, batch.positions)
    output_plan = None
    if 0 < len(outputs) < rows:
        output_plan = backend.plan(reads_of_rows(batch.reads, outputs), batch.positions[outputs])
    some = wanted if len(outputs) < rows else None
    return Inputs(tokens, positions, slots, plan, some, output_plan, batch.depth, batch.observer)


def reads_of_rows(reads: Sequence[Read], rows: Indices) -> list[Read]:
    """The read map of a batch that holds only `rows`, which rise."""
    ends = np.cumsum([read.rows for read in reads])
    counts = np.diff(np.searchsorted(rows, ends), prepend=0).tolist()
    return [Read(count, read.runs) for read, count in zip(reads, counts, strict=True) if count]
