"""What an attention back end does with a read map."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from affix.engine.attention.read_map import Indices, Read


@dataclass(frozen=True, eq=False)
class AttentionKind:
    """How a layer attends. Layers that attend alike share one instance."""

    scale: float
    causal: bool
    """A query sees no key at a later position."""
    window: int | None = None
    """A query sees only keys fewer than this many positions away, on either side."""
    frequencies: Tensor | None = None
    """RoPE: float32 [head_dim / 2] radians per position, for components (i, i + head_dim / 2)."""
    slopes: Tensor | None = None
    """ALiBi: float32 [heads]. Scaled scores lose slope * distance."""
    gain: float = 1.0
    """Multiplies the components whose frequency isn't zero, as they are first rotated."""


class AttentionPlan(Protocol):
    """One batch's read map, prepared once for all layers."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, kind: AttentionKind) -> Tensor:
        """Returns [rows, heads, head_dim], contiguous, in the queries' dtype.

        `queries` is [rows, heads, head_dim], rotated at their own positions; its rows may be
        strided. `keys` and `values` are a layer of the pool, [kv_heads, slots, head_dim], with this
        batch already written. Consecutive query heads share a KV head.
        """


class AttentionBackend(Protocol):
    def plan(self, reads: Sequence[Read], positions: Indices) -> AttentionPlan:
        """`positions` has one entry for each query row, and masks go by it."""
