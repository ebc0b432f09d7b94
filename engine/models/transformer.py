"""The forward pass of every supported family: the one definition of a layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from affix.engine.attention.interface import (
    AttentionBackend,
    AttentionKind,
    AttentionPlan,
    Indices,
    Read,
)
from affix.engine.errors import ModelError
from affix.engine.models import ops
from affix.engine.models.ranks import ALONE, Ranks
from affix.engine.models.spec import LayerAttention, ModelSpec
from affix.engine.models.weights import Layer, Weights
from affix.kvstore.shapes import BorrowedKV, LayerKV


@dataclass(frozen=True, slots=True)
class Batch:
    """Ragged rows of any number of sequences, with no padding."""

    tokens: Indices
    positions: Indices
    slots: Indices
    """The slot mapping: the pool slot that takes each row's key and value."""
    reads: Sequence[Read]
    """The read map. It covers the rows in order."""
    outputs: Indices
    """The rows whose final state is wanted, rising. The rest stop at the last layer's KV."""
    depth: int | None = None
    """Stop once this many layers have written their KV. There are then no outputs."""
    observer: Callable[[int, Tensor], None] | None = None
    """Called with each layer's index and all its rotated queries, [rows, heads, head_dim]."""
    causal_block: int = 1
    embeddings: Sequence[tuple[Indices, NDArray[np.floating]]] = ()
    """Some rows, and what takes the place of their tokens' scaled embeddings."""

    @property
    def horizons(self) -> Indices:
        """Where each row stands for attention's masks: at the end of its block."""
        block = self.causal_block
        return self.positions if block == 1 else self.positions // block * block + block - 1


@dataclass(frozen=True, slots=True)
class Inputs:
    """See `Batch`. The tensors are on the device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    plan: AttentionPlan
    outputs: Tensor | None = None
    """The rows that go on after the last layer's KV. None means all."""
    output_plan: AttentionPlan | None = None
    """The read map of those rows alone, if there are some."""
    depth: int | None = None
    observer: Callable[[int, Tensor], None] | None = None
    embeddings: Sequence[Sequence[Tensor]] = ()


def upload(batch: Batch, backend: AttentionBackend, device: torch.device) -> Inputs:
    rows = len(batch.tokens)
    outputs = batch.outputs if batch.depth is None else batch.outputs[:0]
    # One transfer for all four.
    packed = np.concatenate([batch.tokens, batch.positions, batch.slots, outputs], dtype=np.int64)
    tokens, positions, slots, wanted = (
        torch.from_numpy(packed).to(device).tensor_split([rows, 2 * rows, 3 * rows])
    )
    plan = backend.plan(batch.reads, batch.horizons)
    output_plan = None
    if 0 < len(outputs) < rows:
        output_plan = backend.plan(reads_of_rows(batch.reads, outputs), batch.horizons[outputs])
    some = wanted if len(outputs) < rows else None
    given = [[torch.from_numpy(each).to(device) for each in pair] for pair in batch.embeddings]
    return Inputs(
        tokens, positions, slots, plan, some, output_plan, batch.depth, batch.observer, given
    )


def reads_of_rows(reads: Sequence[Read], rows: Indices) -> list[Read]:
    """The read map of a batch that holds only `rows`, which rise."""
    ends = np.cumsum([read.rows for read in reads])
    counts = np.diff(np.searchsorted(rows, ends), prepend=0).tolist()
    return [Read(count, read.runs) for read, count in zip(reads, counts, strict=True) if count]


# A bidirectional pass can't be cut, but its widest activations can be made a slice at a time.
MLP_ROWS = 8192

LayerTensors = Tensor | Mapping[int, Tensor]
"""By layer, the [2, kv_heads, slots, head_dim] of the pool that it reads."""


class Model:
    """Holds weights and no state."""

    def __init__(self, spec: ModelSpec, weights: Weights, ranks: Ranks = ALONE) -> None:
        """`spec` counts this rank's heads."""
        for index, cache in enumerate(spec.caches):
            usual = LayerKV(spec.kv_heads, spec.head_dim, spec.attention[index].window)
            if cache != usual and not isinstance(cache, BorrowedKV):
                raise ModelError(f"layer {index} of {spec.name} has an unsupported cache: {cache}")
        self.spec = spec
        self.ranks = ranks
        self.weights = weights
        self.device = weights.embedding.device
        self.dtype = weights.embedding.dtype
        distinct = {layer: self._kind(layer) for layer in set(spec.attention)}
        self.kinds = [distinct[layer] for layer in spec.attention]

    def forward(self, batch: Batch, kv: LayerTensors, backend: AttentionBackend) -> Tensor:
        """Writes the batch's KV, and returns the final states of `batch.outputs`."""
        return self.run(upload(batch, backend, self.device), kv)

    @torch.no_grad()
    def run(self, inputs: Inputs, kv: LayerTensors) -> Tensor:
        """The device's part of `forward`. It never waits for the device, so it can be captured."""
        layers = self.weights.layers[: inputs.depth]
        rotations = {
            kind: ops.rotation(inputs.positions, kind.frequencies, kind.gain)
            for kind in set(self.kinds)
            if kind.frequencies is not None
        }
        plan = inputs.plan
        residual, update = self._embed(inputs), None
        for index, layer in enumerate(layers):
            kind, layer_kv = self.kinds[index], kv[index]
            x = _add_norm(residual, update, layer.attention_norm)
            qkv = self._project(x, layer)
            if isinstance(self.spec.attention[index].cache, BorrowedKV):
                queries = ops.rotate(qkv[:, : self.spec.heads], rotations.get(kind))
            else:
                queries = ops.rotate_and_store(qkv, rotations.get(kind), layer_kv, inputs.slots)
            if inputs.observer:
                inputs.observer(index, queries)

            if index == len(layers) - 1 and (rows := inputs.outputs) is not None:
                if inputs.output_plan is None:
                    return residual[:0]
                plan = inputs.output_plan
                residual, x, queries = residual[rows], x[rows], queries[rows]

            attended = plan.attend(queries, layer_kv[0], layer_kv[1], kind)
            update = layer.out(attended.flatten(1))
            if self.spec.parallel_mlp:
                x = ops.norm(residual, layer.mlp_norm) if layer.mlp_norm else x
                update += _feed_forward(x, layer)
            else:
                update = self._completed(update, layer.attention_post_norm)
                update = _feed_forward(_add_norm(residual, update, layer.mlp_norm), layer)
            update = self._completed(update, layer.mlp_post_norm)
        return _add_norm(residual, update, self.weights.final_norm)

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocab], before any shift."""
        weights = self.weights
        if weights.head_dense and weights.head_norm:
            hidden = ops.norm(weights.head_dense(hidden), weights.head_norm)
        return _scaled(weights.head(hidden).float(), self.spec.logit_scale)

    def _completed(self, update: Tensor, norm: ops.Norm | None) -> Tensor:
        """What a sublayer adds to the residual, given this rank's part of its last product."""
        update = self.ranks.sum(update)
        return _scaled(ops.norm(update, norm) if norm else update, self.spec.residual_scale)

    def _embed(self, inputs: Inputs) -> Tensor:
        weights = self.weights
        x = _scaled(weights.embedding[inputs.tokens], self.spec.embedding_scale)
        for rows, given in inputs.embeddings:
            x[rows] = given.to(x.dtype)
        if weights.position_embedding is not None:
            x += weights.position_embedding[inputs.positions]
        return ops.norm(x, weights.embedding_norm) if weights.embedding_norm else x

    def _project(self, x: Tensor, layer: Layer) -> Tensor:
        """[rows, heads + 2 * kv_heads, head_dim]"""
        spec = self.spec
        qkv = torch.unflatten(layer.qkv(x), 1, (-1, spec.head_dim))
        if spec.qkv_clip:
            qkv.clamp_(-spec.qkv_clip, spec.qkv_clip)
        if layer.query_norm and layer.key_norm:
            queries, keys = qkv[:, : spec.heads], qkv[:, spec.heads : -spec.kv_heads]
            queries.copy_(ops.norm(queries, layer.query_norm))
            keys.copy_(ops.norm(keys, layer.key_norm))
        return qkv

    def _kind(self, layer: LayerAttention) -> AttentionKind:
        frequencies, slopes = (
            torch.tensor(values, dtype=torch.float32, device=self.device) if values else None
            for values in (layer.frequencies, layer.slopes)
        )
        causal = not self.spec.bidirectional
        return AttentionKind(layer.scale, causal, layer.window, frequencies, slopes, layer.gain)


def _feed_forward(x: Tensor, layer: Layer) -> Tensor:
    if len(x) > MLP_ROWS:
        return torch.cat([_feed_forward(part, layer) for part in torch.split(x, MLP_ROWS)])
    if not (layer.up and layer.down):
        assert layer.mixture
        return layer.mixture(x)
    dense = layer.down(layer.up(x))
    return dense.add_(layer.mixture(x)) if layer.mixture else dense


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x.mul_(scale)


def _add_norm(residual: Tensor, update: Tensor | None, norm: ops.Norm | None) -> Tensor:
    """The first layer has no update to add, and in some models no norm either."""
    if norm is None:
        return residual
    return ops.norm(residual, norm) if update is None else ops.add_norm(residual, update, norm)
