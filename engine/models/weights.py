"""A checkpoint's tensors, brought into the one layout that the forward pass reads."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from affix.engine.models.formats.interface import Linear, Table, TensorSource, WeightFormat
from affix.engine.models.matrices import MatrixReader, paired_order
from affix.engine.models.ops import Mixture, Norm
from affix.engine.models.ranks import ALONE, Ranks
from affix.engine.models.spec import ModelSpec


@dataclass(slots=True)
class Layer:
    attention_norm: Norm | None
    qkv: Linear
    """All query heads, then the keys, then the values."""
    query_norm: Norm | None
    key_norm: Norm | None
    out: Linear
    attention_post_norm: Norm | None
    mlp_norm: Norm | None
    up: Linear | None
    down: Linear | None
    mixture: Mixture | None
    """Beside it, `up` and `down` are the shared MLP, if there is one."""
    mlp_post_norm: Norm | None

    @property
    def norms(self) -> tuple[Norm | None, ...]:
        before = self.attention_norm, self.query_norm, self.key_norm, self.mlp_norm
        return *before, self.attention_post_norm, self.mlp_post_norm


@dataclass(slots=True)
class Weights:
    embedding: Table
    position_embedding: Table | None
    embedding_norm: Norm | None
    layers: list[Layer]
    final_norm: Norm
    head_dense: Linear | None
    head_norm: Norm | None
    head: Linear


class WeightReader:
    """Knows which modules a model has. How a matrix is stored and multiplied is its format's."""

    def __init__(
        self,
        spec: ModelSpec,
        source: TensorSource,
        layer_format: WeightFormat[Any],
        head_format: WeightFormat[Any],
        ranks: Ranks = ALONE,
    ) -> None:
        self._spec = spec
        self._source = source
        self._matrices = MatrixReader(spec, source, layer_format, ranks)
        self._tables = MatrixReader(spec, source, head_format, ranks)
        self._head_format = head_format

    def read(self) -> Weights:
        spec, names, width = self._spec, self._spec.names, self._spec.hidden_size
        head_format = self._head_format
        # The largest matrices, read while memory is emptiest.
        embedding, head = self._tables.vocabulary()
        dense = positions = None
        if module := names.head_dense:
            matrix, bias = self._table(module, width), self._bias("head_dense", module, width)
            dense = head_format.linear(matrix, bias, spec.head_activation, False)
        if module := names.position_embedding:
            positions = head_format.embedding(self._table(module, spec.max_positions))
        return Weights(
            embedding=embedding,
            position_embedding=positions,
            embedding_norm=self._norm(names.embedding_norm) if names.embedding_norm else None,
            layers=[self._layer(index) for index in range(spec.layers)],
            final_norm=self._norm(names.final_norm),
            head_dense=dense,
            head_norm=self._norm(names.head_norm) if names.head_norm else None,
            head=head,
        )

    def _layer(self, index: int) -> Layer:
        spec, names, matrices = self._spec, self._spec.names, self._matrices
        prefix = f"{names.layer}.{index}."

        def norm(name: str | None, order: Tensor | None = None) -> Norm | None:
            return self._norm(prefix + name, order) if name else None

        mixture, mlp_size, mlp = None, spec.mlp_size, [*names.up, names.down]
        if spec.experts and names.experts and index in spec.experts.layers:
            mixture = matrices.mixture(prefix, names.experts, spec.experts)
            mlp_size = spec.experts.shared_size
            mlp = [name.replace("mlp", names.experts.shared) for name in mlp]
        *ups, last = (prefix + name for name in mlp)
        up, down = matrices.mlp(ups, last, mlp_size) if mlp_size else (None, None)
        already_normed = index == 0 and names.embedding_norm
        return Layer(
            attention_norm=None if already_normed else norm(names.attention_norm),
            qkv=matrices.qkv([prefix + name for name in names.qkv]),
            query_norm=norm(names.query_norm, paired_order(spec)),
            key_norm=norm(names.key_norm, paired_order(spec)),
            out=matrices.out(prefix + names.out),
            attention_post_norm=norm(names.attention_post_norm),
            mlp_norm=norm(names.mlp_norm),
            up=up,
            down=down,
            mixture=mixture,
            mlp_post_norm=norm(names.mlp_post_norm),
        )

    def _norm(self, name: str, head_order: Tensor | None = None) -> Norm:
        spec = self._spec
        size = spec.hidden_size if head_order is None else spec.head_dim
        weight = self._source(f"{name}.weight", (size,)) + spec.norm_offset
        weight = weight if head_order is None else weight[head_order]
        return Norm(weight, self._bias("norm", name, size), spec.norm_eps, spec.rms_norm)

    def _table(self, name: str, rows: int) -> object:
        return self._head_format.load(self._source, name, rows, self._spec.hidden_size)

    def _bias(self, role: str, name: str, size: int) -> Tensor | None:
        return self._source(f"{name}.bias", (size,)) if role in self._spec.biased else None
