"""Low-rank terms that some rows of a pass add to a layer's products, before any activation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear, pad

from affix.engine.attention.interface import Indices
from affix.engine.errors import ModelError
from affix.engine.kernels import structs
from affix.engine.models.formats.interface import TensorSource, WeightFormat
from affix.engine.models.formats.packed import panels
from affix.engine.models.matrices import MatrixReader
from affix.engine.models.ranks import Ranks
from affix.engine.models.spec import Activation, ModelSpec
from affix.engine.models.weights import Weights

Product = Literal["qkv", "attention_gate", "out", "up", "down"]
"""Fields of a `Layer`, in the order of native/low_rank.h."""
PRODUCTS: tuple[Product, ...] = get_args(Product)
Factors = Mapping[str, tuple[NDArray[np.float32], NDArray[np.float32]]]
"""By a module's name in the checkpoint, A [rank, in] and B [out, rank], with any scale in them."""
RowMask = NDArray[np.bool_]
"""One for each row of a pass."""

_RANKS_AT_ONCE = 4


class LowRank(NamedTuple):
    a: Tensor
    b: Tensor
    module: str = ""
    struct: None = None

    def __call__(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        product = linear(linear(x, self.a), self.b)
        return product if added is None else product + added


@dataclass(eq=False)
class Adapter:
    """One rank's share of some factors, fused and ordered as the model's own matrices are."""

    layers: Sequence[Mapping[Product, LowRank]]


class AdaptedRows:
    """The rows of a pass that each adapter acts on. The rest are left exactly as they were."""

    def __init__(self, masks: Mapping[Adapter, RowMask], device: torch.device) -> None:
        self.masks = {adapter: own for adapter, own in masks.items() if own.any()}
        self._device = device

    def among(self, kept: Indices) -> "AdaptedRows":
        """For a pass that has only the rows `kept`."""
        return AdaptedRows({each: own[kept] for each, own in self.masks.items()}, self._device)

    def add(self, layer: int, product: Product, x: Tensor, y: Tensor | None) -> Tensor | None:
        """Adds the terms to `y` in place. None stands for zeros."""
        for adapter, rows in self._uploaded.items():
            if own := adapter.layers[layer].get(product):
                y = x.new_zeros(len(x), len(own.b)) if y is None else y
                y.index_add_(0, rows, own(x[rows]))
        return y

    @cached_property
    def _uploaded(self) -> dict[Adapter, Tensor]:
        masks, device = self.masks.items(), self._device
        return {each: torch.from_numpy(np.flatnonzero(own)).to(device) for each, own in masks}


NO_ADAPTERS = AdaptedRows({}, torch.device("cpu"))


class _FactorFormat(WeightFormat[LowRank]):
    """Lets a `MatrixReader` cut and order factors as it does matrices. It notes what it read."""

    def __init__(self, factors: Factors, scattered: Mapping[str, Tensor]) -> None:
        self.unread = set(factors)
        self._factors, self._scattered = factors, scattered

    def load(
        self, source: TensorSource, module: str, rows: int, columns: int, transposed: bool = False
    ) -> LowRank:
        if module not in self._factors:
            return LowRank(torch.empty(0, columns), torch.empty(rows, 0), module)
        self.unread.discard(module)
        a, b = map(torch.from_numpy, self._factors[module])
        if (a.shape, b.shape) != ((len(a), columns), (rows, len(a))):
            raise ModelError(
                f"its factors for {module} are {list(b.shape)} and {list(a.shape)}, but that "
                f"matrix is {[rows, columns]}, so it was made for another model"
            )
        return LowRank(a, b, module)

    def fuse(self, parts: Sequence[LowRank], order: Tensor | None = None) -> LowRank:
        b = torch.block_diag(*(part.b for part in parts))  # type: ignore[no-untyped-call]
        return LowRank(torch.cat([part.a for part in parts]), b if order is None else b[order])

    def columns(self, matrix: LowRank, part: range) -> tuple[LowRank, Tensor | None]:
        inputs = self._scattered.get(matrix.module)
        taken = slice(part.start, part.stop) if inputs is None else inputs.cpu()
        return LowRank(matrix.a[:, taken].contiguous(), matrix.b), inputs

    def linear(
        self, matrix: LowRank, bias: Tensor | None, activation: Activation | None, gated: bool
    ) -> LowRank:
        return matrix

    def embedding(self, matrix: LowRank) -> Tensor:
        return matrix.b @ matrix.a


def lay_out(factors: Factors, spec: ModelSpec, weights: Weights, ranks: Ranks) -> Adapter:
    """`spec` counts every rank's heads. Raises `ModelError` for factors that fit no product."""
    names, own = spec.names, _FactorFormat(factors, weights.scattered)
    reader = MatrixReader(replace(spec, biased=frozenset()), lambda *_: torch.empty(0), own, ranks)
    place = weights.embedding.device, weights.embedding.dtype
    layers = []
    for index in range(spec.layers):
        prefix, found = f"{names.layer}.{index}.", dict[Product, object]()
        if not spec.recurrence_of(index):
            width = spec.latent.value_dim if spec.latent else spec.head_shape(index)[1]
            found["out"] = reader.out(prefix + names.out, spec.heads * width)
            if not spec.latent:
                found["qkv"] = reader.qkv([prefix + name for name in names.qkv], index)
            if spec.attention_gate:
                found["attention_gate"] = reader.attention_gate(prefix + names.qkv[0])
        if size := spec.mlp_size_of(index):
            shared = names.experts.shared if names.experts and spec.experts_of(index) else "mlp"
            *ups, down = (prefix + name.replace("mlp", shared) for name in (*names.up, names.down))
            found["up"], found["down"] = reader.mlp(ups, down, size)
        layers.append(
            {
                product: LowRank(pair.a.to(*place), pair.b.to(*place))
                for product, pair in found.items()
                if isinstance(pair, LowRank) and len(pair.a)
            }
        )
    if own.unread:
        raise ModelError(
            f"adapting {min(own.unread)} is not supported, only the projections of attention and "
            f"of dense MLPs that {spec.name} has"
        )
    return Adapter(layers)


class NativeAdapter:
    """An adapter as native/low_rank.h reads it. Owns what its structures point to."""

    def __init__(self, adapter: Adapter, layers: Sequence[structs.LayerStruct], lanes: int) -> None:
        self._lanes, self._pointees = lanes, list[Tensor]()
        each = [
            self._packed(own[name], getattr(layer, name))
            if name in own
            else structs.LowRankStruct()
            for own, layer in zip(adapter.layers, layers, strict=True)
            for name in PRODUCTS
        ]
        self.structs = (structs.LowRankStruct * len(each))(*each)
        self.most_rank = max(int(own.rank) for own in self.structs)

    def _packed(self, own: LowRank, base: structs.LinearStruct) -> structs.LowRankStruct:
        if (own.a.shape[1], len(own.b)) != (base.inputs, base.stride * (1 + base.gated)):
            raise ValueError("an adapter's factors must have their product's inputs and outputs")
        spare, lanes = -len(own.a) % _RANKS_AT_ONCE, self._lanes
        a = pad(own.a, (0, -base.inputs % (2 * lanes), 0, spare))
        a = a.reshape(rank := len(a), -1, 2, lanes)
        b = panels(pad(own.b, (0, spare)), lanes, bool(base.gated))
        used, ranks = b.ne(0).any(2), torch.arange(rank)
        firsts = torch.where(used, ranks, rank).amin(2)
        depth = max(1, int((torch.where(used, ranks + 1, 0).amax(2) - firsts).max()))
        firsts = firsts.clamp(max=rank - depth)
        b = b.take_along_dim(firsts[:, :, None, None] + ranks[:depth], 3).permute(0, 3, 1, 2)
        firsts[~used.flatten(1).any(1)] = -1
        # See `load_panel`.
        a, b = (x.transpose(2, 3) if x.dtype == torch.bfloat16 else x.float() for x in (a, b))
        held = [x.contiguous() for x in (a, b, firsts)]
        self._pointees += held
        return structs.LowRankStruct(
            *map(structs.address, held), rank, depth, structs.FORMATS[a.dtype]
        )
