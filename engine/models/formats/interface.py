"""What the forward pass and the checkpoint reader ask of a weight format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from affix.engine.kernels.structs import LinearStruct
from affix.engine.models.spec import Activation

TensorSource = Callable[[str, tuple[int, ...]], Tensor]
"""Gives the tensor of a name and shape, on the model's device and in its dtype."""

Matrix = TypeVar("Matrix")
"""[out, in] weights, in whatever form their format reads them. Nothing else looks inside."""


class Linear(Protocol):
    """A product, with its bias and activation."""

    @property
    def struct(self) -> LinearStruct | None:
        """The whole of it as the C kernels take it, if they can."""

    def __call__(self, x: Tensor) -> Tensor: ...


class Activated(Linear, Protocol):
    def __call__(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        """`added` joins the product before its activation."""


class Table(Protocol):
    """Rows that are looked up. A tensor is one."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, indices: Tensor, /) -> Tensor: ...


class WeightFormat(ABC, Generic[Matrix]):
    @abstractmethod
    def load(
        self, source: TensorSource, module: str, rows: int, columns: int, transposed: bool = False
    ) -> Matrix:
        """Reads a module's matrix. A `transposed` one is stored [in, out]."""

    @abstractmethod
    def fuse(self, parts: Sequence[Matrix], order: Tensor | None = None) -> Matrix:
        """Stacks the rows of matrices that multiply the same input, then takes them in `order`.

        That may leave rows out, and takes one part's before the next one's.
        """

    @abstractmethod
    def columns(self, matrix: Matrix, part: range) -> tuple[Matrix, Tensor | None]:
        """Some of its columns, and the inputs that they multiply if those aren't `part`."""

    @abstractmethod
    def linear(
        self, matrix: Matrix, bias: Tensor | None, activation: Activation | None, gated: bool
    ) -> Activated:
        """Lays a matrix out for its product. See `ops.activate` for `gated`."""

    @abstractmethod
    def embedding(self, matrix: Matrix) -> Table:
        """The matrix as a table whose rows are looked up."""

    def grouped(
        self, matrices: Iterable[Matrix], activation: Activation | None, gated: bool
    ) -> "GroupedLinear":
        """Lays out one matrix for each expert."""
        return OneByOne([self.linear(matrix, None, activation, gated) for matrix in matrices])

    def of_floats(self, weights: Tensor) -> Matrix:
        """A matrix that was computed rather than stored. It isn't rounded."""
        return self.load(lambda name, shape: weights, "", len(weights), weights.shape[1])

    def rounding_to(self, bits: int | None) -> "WeightFormat[Matrix]":
        """The format for matrices that take other bits than the rest, or stay unrounded."""
        return self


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
    linears: Sequence[Linear]

    @property
    def structs(self) -> Sequence[LinearStruct] | None:
        whole = [each.struct for each in self.linears if each.struct and not each.struct.next]
        return whole if len(whole) == len(self.linears) else None

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        gathered = x[routes.visits // (len(routes.visits) // len(x))]
        parts = zip(self.linears, torch.split(gathered, routes.starts.diff().tolist()), strict=True)
        y = torch.cat([linear(part) for linear, part in parts if len(part)])
        return torch.empty_like(y).index_copy_(0, routes.visits, y)


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"
