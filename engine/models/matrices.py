"""Reads one rank's share of a checkpoint's matrices, in the layout that the forward pass takes."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from affix.engine.models.formats.interface import (
    Activated,
    GroupedLinear,
    Linear,
    OneByOne,
    Table,
    TensorSource,
    WeightFormat,
)
from affix.engine.models.ops import Mixture
from affix.engine.models.ranks import JoinedInputs, JoinedOutputs, Ranks, SplitTable
from affix.engine.models.spec import Activation, Experts, ModelSpec
from affix.engine.models.tensor_names import ExpertNames


class _Matrix(NamedTuple):
    weights: Any
    bias: Tensor | None
    inputs: Tensor | None = None
    """Those that its columns multiply, where they are not a stretch."""


class MatrixReader:
    """A matrix is read whole, and then cut, so a rank never holds more than one beyond its share.

    Products that open a sublayer are divided by output, and those that close it by input.
    """

    def __init__(
        self, spec: ModelSpec, source: TensorSource, weight_format: WeightFormat[Any], ranks: Ranks
    ) -> None:
        self._spec, self._source, self._format = spec, source, weight_format
        self._ranks, self._shard = ranks, ranks.shard
        self.scattered: dict[str, Tensor] = {}
        """This rank's inputs to each MLP's last module, where they are not a stretch."""

    def vocabulary(self) -> tuple[Table, Linear]:
        """The embedding and the head."""
        spec, names, shard = self._spec, self._spec.names, self._shard
        own = shard.part(spec.vocab_size)
        rows = _indices(own) if shard.size > 1 else None

        def table(module: str) -> object:
            whole = self._format.load(self._source, module, spec.vocab_size, spec.hidden_size)
            return self._format.fuse([whole], rows)

        embedding = self._format.embedding(matrix := table(names.embedding))
        if not spec.tied_head:
            matrix = table(names.head)
        bias = self._bias("head", [(names.head, spec.vocab_size)], rows)
        head = self._format.linear(matrix, bias, None, False)
        if shard.size == 1:
            return embedding, head
        widths = [len(each.part(spec.vocab_size)) for each in shard.all]
        return SplitTable(embedding, own, self._ranks), JoinedOutputs(head, widths, self._ranks)

    def qkv(self, modules: Sequence[str], index: int) -> Linear:
        spec, shard = self._spec, self._shard
        kv_heads, head_dim = spec.head_shape(index)
        counts = [spec.heads * (1 + spec.attention_gate), kv_heads, kv_heads]
        if spec.borrows(index):
            modules, counts = modules[:1], counts[:1]
        elif index in spec.keys_as_values:
            modules = [*modules[:2], modules[1]]
        rows = torch.arange(sum(counts) * head_dim).view(-1, head_dim)
        if spec.names.grouped_qkv:
            groups = rows.view(kv_heads, -1, head_dim).tensor_split([-2, -1], dim=1)
            rows = torch.cat([group.flatten(0, 1) for group in groups])
        queries, *stored = rows.split_with_sizes(counts)
        own, paired = _indices(shard.kv_heads(kv_heads)), paired_order(head_dim, spec.rotated_dims)
        order = [queries[:: 1 + spec.attention_gate][_indices(shard.part(spec.heads))][:, paired]]
        order += [stored[0][own][:, paired], stored[1][own]] if stored else []
        sizes = [count * head_dim for count in counts]
        return self.product("qkv", modules, sizes, torch.cat(order).flatten())

    def attention_gate(self, queries: str) -> Linear:
        spec = self._spec
        rows = torch.arange(2 * spec.heads * spec.head_dim)
        own = rows.view(spec.heads, 2, -1)[_indices(self._shard.part(spec.heads)), 1]
        return self.product("qkv", [queries], [len(rows)], own.flatten())

    def product(
        self, role: str, modules: Sequence[str], rows: Sequence[int], order: Tensor | None = None
    ) -> Linear:
        """Of the hidden state. Without an order, every rank has all of it."""
        order = torch.arange(sum(rows)) if order is None else order
        matrix = self._opening(role, modules, rows, order)
        return self._format.linear(matrix.weights, matrix.bias, None, False)

    def whole(
        self, module: str, rows: int, columns: int, activation: Activation | None = None
    ) -> Linear:
        matrix = self._format.load(self._source, module, rows, columns)
        return self._format.linear(matrix, None, activation, False)

    def by_head(self, matrices: Tensor) -> GroupedLinear:
        return self._format.grouped(map(self._format.of_floats, matrices.contiguous()), None, False)

    def unrounded(self) -> "MatrixReader":
        return MatrixReader(self._spec, self._source, self._format.rounding_to(None), self._ranks)

    def out(self, module: str, size: int, role: str = "out") -> Linear:
        weights, bias, inputs = self._closing(role, module, size, self._shard.part(size))
        linear = self._format.linear(weights, bias, None, False)
        return linear if inputs is None else JoinedInputs(linear, inputs, self._ranks)

    def mlp(self, up: Sequence[str], down: str, size: int) -> tuple[Activated, Linear]:
        spec, closing = self._spec, self._down(down, size)
        if closing.inputs is not None:
            self.scattered[down] = closing.inputs
        opening = self._up(up, size, closing.inputs)
        return (
            self._format.linear(opening.weights, opening.bias, spec.activation, spec.gated),
            self._format.linear(closing.weights, closing.bias, None, False),
        )

    def mixture(self, prefix: str, names: ExpertNames, experts: Experts) -> Mixture:
        spec, source, module, inputs = self._spec, self._source, prefix + names.router, []
        router = self.unrounded().product("router", [module], [experts.count])
        bias = source(f"{module}.{names.bias}", (experts.count,)) if experts.sigmoid else None
        gains = source(prefix + names.gains, (experts.count,)).float() if names.gains else None
        readers = [self] * experts.count if "{}" in names.down else self._unstacking(experts.count)

        def downs() -> Iterator[_Matrix]:
            for index, reader in enumerate(readers):
                matrix = reader._down(prefix + names.down.format(index), experts.size)
                inputs.append(matrix.inputs)
                yield matrix

        def ups() -> Iterator[_Matrix]:
            for index, reader in enumerate(readers):
                modules = [prefix + name.format(index) for name in names.up]
                yield reader._up(modules, experts.size, inputs[index])

        down = self._grouped(downs(), None, False)
        up = self._grouped(ups(), spec.activation, spec.gated)
        return Mixture(experts, router, bias, up, down, gains)

    def _grouped(
        self, matrices: Iterator[_Matrix], activation: Activation | None, gated: bool
    ) -> GroupedLinear:
        if "mlp" not in self._spec.biased:
            return self._format.grouped((each.weights for each in matrices), activation, gated)
        linear = self._format.linear
        return OneByOne([linear(each.weights, each.bias, activation, gated) for each in matrices])

    def _unstacking(self, count: int) -> list["MatrixReader"]:
        """A reader for each expert, of tensors that hold them all."""
        stacked = lru_cache(2)(lambda name, shape: self._source(name, (count, *shape)))

        def source_of(index: int) -> TensorSource:
            return lambda name, shape: stacked(name, shape)[index]

        sources = map(source_of, range(count))
        return [MatrixReader(self._spec, source, self._format, self._ranks) for source in sources]

    def _down(self, module: str, size: int) -> _Matrix:
        return self._closing("mlp", module, size, self._shard.inner(self._spec, size))

    def _up(self, modules: Sequence[str], size: int, wanted: Tensor | None) -> _Matrix:
        """`wanted` are the outputs that this rank's `down` multiplies, if they are scattered."""
        own = _indices(self._shard.inner(self._spec, size)) if wanted is None else wanted
        if self._spec.gated:
            return self._opening("mlp", modules, [size, size], torch.cat([own, size + own]))
        return self._opening("mlp", modules, [size], own)

    def _opening(
        self, role: str, modules: Sequence[str], rows: Sequence[int], order: Tensor
    ) -> _Matrix:
        """Fuses the modules' matrices. One module alone holds all the rows."""
        spec = self._spec
        load = (self._format.rounding_to(spec.rounding) if role == "mlp" else self._format).load
        parts = list(zip(modules, rows if len(modules) > 1 else [sum(rows)], strict=True))
        whole = [
            load(self._source, *each, spec.hidden_size, spec.names.transposed) for each in parts
        ]
        taken = None if torch.equal(order, torch.arange(sum(rows))) else order
        return _Matrix(self._format.fuse(whole, taken), self._bias(role, parts, taken))

    def _closing(self, role: str, module: str, columns: int, own: range) -> _Matrix:
        spec = self._spec
        whole = self._format.load(
            self._source, module, spec.hidden_size, columns, spec.names.transposed
        )
        bias = self._bias(role, [(module, spec.hidden_size)], None)
        if self._shard.size == 1:
            return _Matrix(whole, bias)
        weights, inputs = self._format.columns(whole, own)
        # The ranks' results are summed, so only one adds it.
        return _Matrix(weights, None if self._shard.rank else bias, inputs)

    def _bias(
        self, role: str, parts: Sequence[tuple[str, int]], order: Tensor | None
    ) -> Tensor | None:
        if role not in self._spec.biased:
            return None
        bias = torch.cat([self._source(f"{module}.bias", (rows,)) for module, rows in parts])
        return bias if order is None else bias[order]


def paired_order(head_dim: int, rotated_dims: int | None) -> Tensor:
    """A query's or key's components, so that each turned one's partner is half a head away.

    Scores don't depend on their order, so no kernel needs to know of partial rotation.
    """
    order = torch.arange(head_dim)
    if rotated_dims is None:
        return order
    return torch.cat([part.view(2, -1) for part in order.tensor_split([rotated_dims])], 1).flatten()


def _indices(part: range) -> Tensor:
    return torch.arange(part.start, part.stop)
