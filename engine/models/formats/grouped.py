"""Products with one matrix for each expert, which read only those of the chosen experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from affix.engine.kernels.structs import LinearStruct

if TYPE_CHECKING:
    from affix.engine.models.formats.interface import Linear


class Routes(NamedTuple):
    """A batch's visits, by expert. Visit `row * chosen + n` is a row's to its nth expert."""

    visits: Tensor
    starts: Tensor
    """[experts + 1]: where each expert's begin."""

    @classmethod
    def of(cls, choices: Tensor, experts: int) -> "Routes":
        """`choices` is [rows, chosen]. It never waits for the device."""
        ranked, visits = choices.flatten().sort(stable=True)
        bounds = torch.arange(experts + 1, device=choices.device)
        return cls(visits, torch.searchsorted(ranked, bounds))


class GroupedLinear(Protocol):
    @property
    def structs(self) -> Sequence[LinearStruct] | None:
        """Each expert's product as the C kernels take it, if they can."""

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        """Gives a row for each visit. `x` has one for each row of the batch, or for each visit."""


@dataclass(slots=True)
class OneByOne:
    linears: Sequence["Linear"]

    @property
    def structs(self) -> Sequence[LinearStruct] | None:
        whole = [each.struct for each in self.linears if each.struct and not each.struct.next]
        return whole if len(whole) == len(self.linears) else None

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        gathered = x[routes.visits // (len(routes.visits) // len(x))]
        stretches = zip(self.linears, pairwise(routes.starts.tolist()), strict=True)
        y = torch.cat(
            [linear(gathered[low:high]) for linear, (low, high) in stretches if low < high]
        )
        return torch.empty_like(y).index_copy_(0, routes.visits, y)


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"
