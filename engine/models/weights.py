"""A checkpoint's tensors, brought into the one layout that the forward pass reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from affix.engine.models.ops import Linear, Norm
from affix.engine.models.spec import ModelSpec

TensorSource = Callable[[str, tuple[int, ...]], Tensor]
"""Gives the tensor of a name and shape, on the model's device and in its dtype."""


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
    embedding: Tensor
    position_embedding: Tensor | None
    embedding_norm: Norm | None
    layers: list[Layer]
    final_norm: Norm
    head_dense: Linear | None
    head_norm: Norm | None
    head: Linear


class WeightReader:
    def __init__(self, spec: ModelSpec, source: TensorSource) -> None:
        self._spec = spec
        self._source = source

    def read(self) -> Weights:
        spec, names, width = self._spec, self._spec.names, self._spec.hidden_size
        embedding = self._table(names.embedding, spec.vocab_size)
        positions, dense = names.position_embedding, None
        if names.head_dense:
            dense = self._linear("head_dense", [names.head_dense], [width], width)
            dense.activation = spec.head_activation
        return Weights(
            embedding=embedding,
            position_embedding=self._table(positions, spec.max_positions) if positions else None,
            embedding_norm=self._norm(names.embedding_norm) if names.embedding_norm else None,
            layers=[self._layer(index) for index in range(spec.layers)],
            final_norm=self._norm(names.final_norm),
            head_dense=dense,
            head_norm=self._norm(names.head_norm) if names.head_norm else None,
            head=Linear(
                embedding if spec.tied_head else self._table(names.head, spec.vocab_size),
                self._bias("head", names.head, spec.vocab_size),
            ),
        )

    def _layer(self, index: int) -> Layer:
        spec, names, width = self._spec, self._spec.names, self._spec.hidden_size
        prefix = f"{names.layer}.{index}."

        def norm(name: str | None, size: int = width) -> Norm | None:
            return self._norm(prefix + name, size) if name else None

        def linear(role: str, parts: Sequence[str], rows: Sequence[int], columns: int) -> Linear:
            return self._linear(role, [prefix + part for part in parts], rows, columns)

        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        qkv = linear("qkv", names.qkv, [queries, keys, keys], width)
        if names.grouped_qkv:
            bias = None if qkv.bias is None else self._ungrouped(qkv.bias)
            qkv = Linear(self._ungrouped(qkv.weight), bias)
        up = linear("mlp", names.up, [spec.mlp_size] * (2 if spec.gated else 1), width)
        already_normed = index == 0 and names.embedding_norm
        return Layer(
            attention_norm=None if already_normed else norm(names.attention_norm),
            qkv=qkv,
            query_norm=norm(names.query_norm, spec.head_dim),
            key_norm=norm(names.key_norm, spec.head_dim),
            out=linear("out", [names.out], [width], queries),
            mlp_norm=norm(names.mlp_norm),
            up=replace(up, activation=spec.activation, gated=spec.gated),
            down=linear("mlp", [names.down], [width], spec.mlp_size),
        )

    def _linear(self, role: str, names: Sequence[str], rows: Sequence[int], columns: int) -> Linear:
        """Stacks the named matrices. One name alone holds all the rows."""
        parts = list(zip(names, rows if len(names) > 1 else [sum(rows)], strict=True))
        weights = [self._matrix(name, size, columns) for name, size in parts]
        biases = [b for name, size in parts if (b := self._bias(role, name, size)) is not None]
        return Linear(torch.cat(weights), torch.cat(biases) if biases else None)

    def _matrix(self, name: str, rows: int, columns: int) -> Tensor:
        if self._spec.names.transposed:
            return self._source(f"{name}.weight", (columns, rows)).T.contiguous()
        return self._source(f"{name}.weight", (rows, columns))

    def _ungrouped(self, fused: Tensor) -> Tensor:
        groups = torch.unflatten(fused, 0, (self._spec.kv_heads, -1, self._spec.head_dim))
        parts = groups[:, :-2], groups[:, -2:-1], groups[:, -1:]
        return torch.cat([part.flatten(0, 2) for part in parts])

    def _norm(self, name: str, size: int | None = None) -> Norm:
        size = size or self._spec.hidden_size
        weight = self._source(f"{name}.weight", (size,))
        return Norm(
            weight, self._bias("norm", name, size), self._spec.norm_eps, self._spec.rms_norm
        )

    def _table(self, name: str, rows: int) -> Tensor:
        return self._source(f"{name}.weight", (rows, self._spec.hidden_size))

    def _bias(self, role: str, name: str, size: int) -> Tensor | None:
        return self._source(f"{name}.bias", (size,)) if role in self._spec.biased else None
