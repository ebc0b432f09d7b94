"""A checkpoint's tensors, brought into the one layout that the forward pass reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from affix.engine.models.formats.interface import Linear, Table, TensorSource, WeightFormat
from affix.engine.models.ops import Norm
from affix.engine.models.spec import Activation, ModelSpec


@dataclass(slots=True)
class Layer:
    attention_norm: Norm | None
    qkv: Linear
    """All query heads, then the keys, then the values."""
    query_norm: Norm | None
    key_norm: Norm | None
    out: Linear
    mlp_norm: Norm | None
    up: Linear
    down: Linear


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
    ) -> None:
        self._spec = spec
        self._source = source
        self._layer_format = layer_format
        self._head_format = head_format

    def read(self) -> Weights:
        spec, names, width = self._spec, self._spec.names, self._spec.hidden_size
        head_format = self._head_format
        embedding, head = self._vocabulary()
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

    def _vocabulary(self) -> tuple[Table, Linear]:
        """The largest matrices, read while memory is emptiest."""
        spec, names = self._spec, self._spec.names
        matrix = self._table(names.embedding, spec.vocab_size)
        embedding = self._head_format.embedding(matrix)
        if not spec.tied_head:
            matrix = self._table(names.head, spec.vocab_size)
        bias = self._bias("head", names.head, spec.vocab_size)
        return embedding, self._head_format.linear(matrix, bias, None, False)

    def _layer(self, index: int) -> Layer:
        spec, names, width = self._spec, self._spec.names, self._spec.hidden_size
        prefix = f"{names.layer}.{index}."

        def norm(name: str | None, size: int = width) -> Norm | None:
            return self._norm(prefix + name, size) if name else None

        def modules(*parts: str) -> list[str]:
            return [prefix + part for part in parts]

        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        order = self._ungrouped_rows() if names.grouped_qkv else None
        qkv = self._linear("qkv", modules(*names.qkv), [queries, keys, keys], width, order=order)
        halves = [spec.mlp_size] * (2 if spec.gated else 1)
        up = self._linear("mlp", modules(*names.up), halves, width, spec.activation, spec.gated)
        already_normed = index == 0 and names.embedding_norm
        return Layer(
            attention_norm=None if already_normed else norm(names.attention_norm),
            qkv=qkv,
            query_norm=norm(names.query_norm, spec.head_dim),
            key_norm=norm(names.key_norm, spec.head_dim),
            out=self._linear("out", modules(names.out), [width], queries),
            mlp_norm=norm(names.mlp_norm),
            up=up,
            down=self._linear("mlp", modules(names.down), [width], spec.mlp_size),
        )

    def _linear(
        self,
        role: str,
        modules: Sequence[str],
        rows: Sequence[int],
        columns: int,
        activation: Activation | None = None,
        gated: bool = False,
        order: Tensor | None = None,
    ) -> Linear:
        """Fuses the modules' matrices. One module alone holds all the rows."""
        weight_format, transposed = self._layer_format, self._spec.names.transposed
        parts = list(zip(modules, rows if len(modules) > 1 else [sum(rows)], strict=True))
        matrix = weight_format.fuse(
            [weight_format.load(self._source, *part, columns, transposed) for part in parts], order
        )
        biases = [bias for part in parts if (bias := self._bias(role, *part)) is not None]
        bias = torch.cat(biases)[slice(None) if order is None else order] if biases else None
        return weight_format.linear(matrix, bias, activation, gated)

    def _ungrouped_rows(self) -> Tensor:
        """Takes rows that go by KV head to all the queries, then the keys, then the values."""
        spec = self._spec
        groups = torch.arange(spec.qkv_size).view(spec.kv_heads, -1, spec.head_dim)
        return torch.cat([part.flatten() for part in groups.tensor_split([-2, -1], dim=1)])

    def _norm(self, name: str, size: int | None = None) -> Norm:
        size = size or self._spec.hidden_size
        weight = self._source(f"{name}.weight", (size,))
        return Norm(
            weight, self._bias("norm", name, size), self._spec.norm_eps, self._spec.rms_norm
        )

    def _table(self, name: str, rows: int) -> object:
        return self._head_format.load(self._source, name, rows, self._spec.hidden_size)

    def _bias(self, role: str, name: str, size: int) -> Tensor | None:
        return self._source(f"{name}.bias", (size,)) if role in self._spec.biased else None
