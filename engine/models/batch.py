"""The input of one forward pass, on the host and as the device takes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from affix.engine.attention.interface import AttentionBackend, AttentionPlan
from affix.engine.attention.read_map import Indices, Read


@dataclass(frozen=True, slots=True)
class Batch:
    """Ragged rows of any number of sequences, with no padding."""

    tokens: Indices
    positions: Indices
    slots: Indices
    """The write map: the pool slot that takes each row's key and value."""
    reads: Sequence[Read]
    """The read map. It covers the rows in order."""
    outputs: Indices
    """The rows whose final state is wanted, rising. The rest stop at the last layer's KV."""
    depth: int | None = None
    """Stop once this many layers have written their KV. There are then no outputs."""
    observer: Callable[[int, Tensor], None] | None = None
    """Called with each layer's index and all its rotated queries, [rows, heads, head_dim]."""
    causal_block: int = 1

    @property
    def horizons(self) -> Indices:
        """Where each row stands for attention's masks: at the end of its block."""
        block = self.causal_block
        return self.positions if block == 1 else self.positions // block * block + block - 1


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


def upload(batch: Batch, backend: AttentionBackend, device: torch.device) -> Inputs:
    rows = len(batch.tokens)
    outputs = batch.outputs if batch.depth is None else batch.outputs[:0]
    # One transfer for all four.
    packed = np.concatenate([batch.tokens, batch.positions, batch.slots, outputs], dtype=np.int64)
    tokens, positions, slots, wanted = (
        torch.from_numpy(packed).to(device).tensor_split([rows, 2 * rows, 3 * rows])
    )
    plan = backend.plan(batch.reads, batch.horizons)
    output_plan = None
    if 0 < len(outputs) < rows:
        output_plan = backend.plan(reads_of_rows(batch.reads, outputs), batch.horizons[outputs])
    some = wanted if len(outputs) < rows else None
    return Inputs(tokens, positions, slots, plan, some, output_plan, batch.depth, batch.observer)


def reads_of_rows(reads: Sequence[Read], rows: Indices) -> list[Read]:
    """The read map of a batch that holds only `rows`, which rise."""
    ends = np.cumsum([read.rows for read in reads])
    counts = np.diff(np.searchsorted(rows, ends), prepend=0).tolist()
    return [Read(count, read.runs) for read, count in zip(reads, counts, strict=True) if count]
