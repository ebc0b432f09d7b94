"""A checkpoint's tensors, brought into the one layout that the forward pass reads."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from affix.engine.models.formats.interface import (
    Activated,
    Linear,
    Table,
    TensorSource,
    WeightFormat,
)
from affix.engine.models.latent import Absorbed, read_latent
from affix.engine.models.matrices import MatrixReader, paired_order
from affix.engine.models.ops import Mixture, Norm
from affix.engine.models.ranks import ALONE, Ranks
from affix.engine.models.recurrent import Recurrent, read_recurrent
from affix.engine.models.spec import Experts, ModelSpec
from affix.engine.models.tensor_names import ExpertNames


class ExpertNorms(NamedTuple):
    """For experts that run beside the MLP as a branch of their own, from the residual."""

    router: Norm
    experts: Norm
    after_mlp: Norm
    after_experts: Norm


@dataclass(slots=True)
class Injection:
    """Adds `norm(out(gate(residual) * embedding))`, with the token's embedding for this layer."""

    gate: Linear
    out: Linear
    norm: Norm


class LayerEmbeddings(NamedTuple):
    table: Table
    projection: Linear
    """Of the token's usual embedding. Each layer's part is normed, and joins the table's."""
    norm: Norm


class SelfConditioning(NamedTuple):
    """An MLP of what a canvas's last step predicted, which joins its embeddings before a norm."""

    norm: Norm
    up: Linear
    down: Linear
    post_norm: Norm


@dataclass(slots=True, kw_only=True)
class Layer:
    attention_norm: Norm | None
    qkv: Linear
    """All query heads, then any keys and values. `recurrent` and `latent` say what they take."""
    recurrent: Recurrent | None = None
    latent: Absorbed | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    sinks: Tensor | None = None
    correction: Tensor | None = None
    """A calibration's, for `AttentionPlan.attend`."""
    attention_gate: Linear | None = None
    out: Linear
    attention_post_norm: Norm | None
    mlp_norm: Norm | None
    up: Activated | None
    down: Linear | None
    mixture: Mixture | None = None
    """Beside it, `up` and `down` are the shared MLP, if there is one."""
    shared_gate: Linear | None = None
    """One output, whose sigmoid scales the shared MLP."""
    expert_norms: ExpertNorms | None = None
    mlp_post_norm: Norm | None
    injection: Injection | None
    scale: float
    """Of the residual, at the layer's end."""
    canvas_scale: float


@dataclass(slots=True)
class Weights:
    embedding: Table
    position_embedding: Table | None
    embedding_norm: Norm | None
    layer_embeddings: LayerEmbeddings | None
    self_conditioning: SelfConditioning | None
    layers: list[Layer]
    final_norm: Norm
    head_dense: Linear | None
    head_norm: Norm | None
    head: Linear
    scattered: dict[str, Tensor]
    """See `MatrixReader.scattered`."""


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
        layer_embeddings = self._layer_embeddings() if spec.layer_embedding_size else None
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
            layer_embeddings=layer_embeddings,
            self_conditioning=self._self_conditioning() if spec.canvas else None,
            layers=[self._layer(index) for index in range(spec.layers)],
            final_norm=self._norm(names.final_norm),
            head_dense=dense,
            head_norm=self._norm(names.head_norm) if names.head_norm else None,
            head=head,
            scattered=self._matrices.scattered,
        )

    def _layer(self, index: int) -> Layer:
        spec, names, matrices = self._spec, self._spec.names, self._matrices
        prefix, width = f"{names.layer}.{index}.", spec.hidden_size

        def norm(name: str | None) -> Norm | None:
            return self._norm(prefix + name) if name else None

        def scalar(name: str | None) -> float:
            return self._source(name.format(index), (1,)).item() if name else 1.0

        mlp, mixture, injection = [*names.up, names.down], {}, None
        if (experts := spec.experts_of(index)) and names.experts:
            mixture = self._mixture(prefix, names.experts, experts)
            mlp = [name.replace("mlp", names.experts.shared) for name in mlp]
        *ups, last = (prefix + name for name in mlp)
        mlp_size = spec.mlp_size_of(index)
        up, down = matrices.mlp(ups, last, mlp_size) if mlp_size else (None, None)
        if size := spec.layer_embedding_size:
            injection = Injection(
                matrices.whole(f"{prefix}per_layer_input_gate", size, width, spec.activation),
                matrices.whole(f"{prefix}per_layer_projection", width, size),
                self._norm(f"{prefix}post_per_layer_input_norm"),
            )
        already_normed = index == 0 and names.embedding_norm
        return Layer(
            attention_norm=None if already_normed else norm(names.attention_norm),
            **self._mixing(prefix, index),
            attention_post_norm=norm(names.attention_post_norm),
            mlp_norm=norm(names.mlp_norm),
            up=up,
            down=down,
            **mixture,
            mlp_post_norm=norm(names.mlp_post_norm),
            injection=injection,
            scale=scalar(names.layer_scale),
            canvas_scale=scalar(names.canvas_scale),
        )

    def _mixing(self, prefix: str, index: int) -> dict[str, Any]:
        """A layer's fields from `qkv` to `out`."""
        spec, names, matrices, source = self._spec, self._spec.names, self._matrices, self._source
        if (recurrence := spec.recurrence_of(index)) and names.recurrent:
            module = prefix + names.recurrent.module
            qkv, recurrent = read_recurrent(spec, module, source, matrices)
            out = matrices.out(f"{module}.out_proj", recurrence.value_size, "recurrent")
            return {"qkv": qkv, "recurrent": recurrent, "out": out}
        if spec.latent:
            qkv, latent = read_latent(spec, f"{prefix}self_attn", source, matrices)
            out = matrices.out(prefix + names.out, spec.heads * spec.latent.value_dim)
            return {"qkv": qkv, "latent": latent, "out": out}
        head_dim, stores = spec.head_shape(index)[1], not spec.borrows(index)
        order = paired_order(head_dim, spec.rotated_dims)
        fields: dict[str, Any] = {
            "qkv": matrices.qkv([prefix + name for name in names.qkv], index),
            "out": matrices.out(prefix + names.out, spec.heads * head_dim),
        }
        if names.query_norm:
            fields["query_norm"] = self._norm(prefix + names.query_norm, order)
        if names.key_norm and stores:
            fields["key_norm"] = self._norm(prefix + names.key_norm, order)
        if spec.value_norm and stores:
            fields["value_norm"] = _weightless(fields["key_norm"])
        if spec.attention_gate:
            fields["attention_gate"] = matrices.attention_gate(prefix + names.qkv[0])
        if names.sinks:
            fields["sinks"] = source(prefix + names.sinks, (spec.heads,)).float()
        return fields

    def _mixture(self, prefix: str, names: ExpertNames, experts: Experts) -> dict[str, Any]:
        spec, matrices = self._spec, self._matrices
        fields: dict[str, Any] = {"mixture": matrices.mixture(prefix, names, experts)}
        if gate := names.shared_gate:
            fields["shared_gate"] = matrices.unrounded().whole(prefix + gate, 1, spec.hidden_size)
        if names.norms:
            router, *rest = (
                self._source(prefix + name, (spec.hidden_size,)) for name in names.norms
            )
            weights = router * spec.hidden_size**-0.5, *rest
            norms = (Norm(weight, None, spec.norm_eps, True) for weight in weights)
            fields["expert_norms"] = ExpertNorms(*norms)
        return fields

    def _layer_embeddings(self) -> LayerEmbeddings:
        spec, tables = self._spec, self._head_format
        width = spec.layers * spec.layer_embedding_size
        table = tables.load(self._source, "model.embed_tokens_per_layer", spec.vocab_size, width)
        return LayerEmbeddings(
            tables.embedding(table),
            self._matrices.whole("model.per_layer_model_projection", width, spec.hidden_size),
            self._norm("model.per_layer_projection_norm", torch.arange(spec.layer_embedding_size)),
        )

    def _self_conditioning(self) -> SelfConditioning:
        *ups, down = (f"model.self_conditioning.{name}_proj" for name in ("gate", "up", "down"))
        norm = self._norm("model.self_conditioning.pre_norm")
        mlp = self._matrices.mlp(ups, down, self._spec.mlp_size)
        return SelfConditioning(norm, *mlp, _weightless(norm))

    def _norm(self, name: str, order: Tensor | None = None) -> Norm:
        """Without an order for its components, it is of the hidden state."""
        spec = self._spec
        size = spec.hidden_size if order is None else len(order)
        weight = self._source(f"{name}.weight", (size,)) + spec.norm_offset
        weight = weight if order is None else weight[order]
        return Norm(weight, self._bias("norm", name, size), spec.norm_eps, spec.rms_norm)

    def _table(self, name: str, rows: int) -> object:
        return self._head_format.load(self._source, name, rows, self._spec.hidden_size)

    def _bias(self, role: str, name: str, size: int) -> Tensor | None:
        return self._source(f"{name}.bias", (size,)) if role in self._spec.biased else None


def _weightless(like: Norm) -> Norm:
    return replace(like, weight=torch.ones_like(like.weight))
