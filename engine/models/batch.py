"""The input of one forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from affix.engine.attention.interface import Indices, Read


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
