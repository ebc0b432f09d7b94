"""The read map, which is the slots that each query attends to, and what a back end does with it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # The scheduler makes read maps without torch.
    from torch import Tensor

Indices = NDArray[np.int64]


class KVRun(NamedTuple):
    """Keys in consecutive slots of the pool, in rising order of position."""

    slot: int
    length: int
    position: int
    """Where the first key sits in the assembled prompt. Masks, windows and ALiBi go by this."""
    shift: int = 0
    """The keys were rotated at their position less this, so a query is turned back by as much."""
    positions: Indices | None = None
    """Each key's position, where they are not consecutive."""
    hidden: NDArray[np.bool_] | None = None
    """Keys to leave out."""
    moved: int = 0
    """The positions that a calibration corrects its keys and values for."""

    @classmethod
    def over(
        cls, ranges: Iterable[tuple[int, int]], position: int, shift: int = 0, moved: int = 0
    ) -> list[KVRun]:
        """Consecutive positions, in slots that are given as (first, how many)."""
        runs = []
        for slot, length in ranges:
            runs.append(cls(slot, length, position, shift, moved=moved))
            position += length
        return runs

    def key_positions(self) -> Indices:
        if self.positions is not None:
            return self.positions
        return np.arange(self.position, self.position + self.length)


class Read(NamedTuple):
    """The next `rows` queries of a batch, in rising order of position, and all that they read.

    Runs come in any order, and may hold keys that no query sees. Every query sees at least one.
    Reads over a shared span have runs with the same `slot` and `length`.
    """

    rows: int
    runs: Sequence[KVRun]


class Scan(NamedTuple):
    """The next `rows` of a batch, as recurrent layers take them. A batch's scans run in order."""

    rows: int
    source: int
    """The slot of the state that they start from, or -1 for none."""
    target: int
    """The slot that takes the state after them. It may be the same."""
    transition: int = -1
    """The slot of a linear map of states. Without a `prior`, the rows' own is multiplied in."""
    prior: int = -1
    """The slot of a state which, through `transition`, is added to the source's first."""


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

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        kind: AttentionKind,
        sinks: Tensor | None = None,
        correction: Tensor | None = None,
    ) -> Tensor:
        """Returns [rows, heads, head_dim], contiguous, in the queries' dtype.

        `queries` is [rows, heads, head_dim], rotated at their own positions; its rows may be
        strided. `keys` and `values` are a layer of the pool, [kv_heads, slots, head_dim], with this
        batch already written. Consecutive query heads share a KV head. `sinks` are float32 [heads]:
        for each, the score of one more key, whose value is zero.

        `correction` is float32 [kv_heads, 2, head_dim], and a run takes `moved` times it. Its keys
        are read as if multiplied by one plus the first part, with components (i, i + head_dim / 2)
        as complex numbers, and its values as if the second were added.
        """


class AttentionBackend(Protocol):
    def plan(self, reads: Sequence[Read], positions: Indices) -> AttentionPlan:
        """`positions` has one entry for each query row, and masks go by it."""
