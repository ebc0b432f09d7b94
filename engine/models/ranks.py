"""What the forward pass asks of the other ranks, and the weights that need them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from affix.engine.models.formats.interface import Linear, Table
from affix.engine.models.sharding import Shard


class Ranks:
    """A rank that is alone. Where there are more, all must make the same calls in one order."""

    shard = Shard()

    def sum(self, x: Tensor) -> Tensor:
        """Replaces a contiguous `x` with the sum of every rank's, and returns it."""
        return x

    def join(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Every rank's rows side by side, given how wide each one's are."""
        return x


ALONE = Ranks()


@dataclass(slots=True)
class SplitTable:
    """Each rank has some of the rows."""

    own: Table
    rows: range
    ranks: Ranks

    @property
    def device(self) -> torch.device:
        return self.own.device

    @property
    def dtype(self) -> torch.dtype:
        return self.own.dtype

    def __getitem__(self, indices: Tensor) -> Tensor:
        local = indices - self.rows.start
        held = local.clamp(0, len(self.rows) - 1)
        return self.ranks.sum(self.own[held].masked_fill_((held != local)[:, None], 0))


@dataclass(slots=True)
class JoinedOutputs:
    """A product of which each rank computes some outputs."""

    own: Linear
    widths: Sequence[int]
    ranks: Ranks
    struct: None = field(default=None, init=False)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ranks.join(self.own(x), self.widths)


@dataclass(slots=True)
class JoinedInputs:
    """A product whose inputs are scattered over the ranks, as act-order leaves them."""

    own: Linear
    inputs: Tensor
    ranks: Ranks
    struct: None = field(default=None, init=False)

    def __call__(self, x: Tensor) -> Tensor:
        return self.own(self.ranks.join(x, [x.shape[1]] * self.ranks.shard.size)[:, self.inputs])
