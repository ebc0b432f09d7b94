"""The forward pass of every supported family: the one definition of a layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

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
    Scan,
)
from affix.engine.errors import ModelError
from affix.engine.models import ops
from affix.engine.models.low_rank import NO_ADAPTERS, AdaptedRows, Adapter, RowMask
from affix.engine.models.ranks import ALONE, Ranks
from affix.engine.models.recurrent import scan_table
from affix.engine.models.spec import LayerAttention, ModelSpec
from affix.engine.models.weights import Layer, Weights
from affix.kvstore.shapes import LatentKV, RecurrentState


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
    """The rows whose final state is wanted, rising. The rest stop once all is cached."""
    depth: int | None = None
    """Stop once this many layers have written their KV. There are then no outputs."""
    observer: Callable[[int, Tensor], None] | None = None
    """Called with each attending layer's index and rotated queries, [rows, heads, head_dim]."""
    causal_block: int = 1
    embeddings: Sequence[tuple[Indices, NDArray[np.floating]]] = ()
    """Some rows, and what takes the place of their tokens' scaled embeddings."""
    scans: Sequence[Scan] = ()
    """They cover the rows in order, if some layers are recurrent."""
    canvas: tuple[Indices, NDArray[np.float32]] | None = None
    """If the rows are canvases': each one's horizon, and its last step's `expected_embedding`."""
    adapters: Mapping[Adapter, RowMask] = field(default_factory=dict)
    rotary: Indices | None = None
    """M-RoPE's time, height and width of each row. They differ only in rows with `embeddings`."""
    window_reads: Sequence[Read] = ()
    """The windowed layers' read map, if they have their own."""

    @property
    def times(self) -> Indices:
        """The positions that rows are rotated to."""
        return self.positions if self.rotary is None else self.rotary[:, 0]

    @property
    def horizons(self) -> Indices:
        """Where each row stands for attention's masks: at the end of its block."""
        if self.canvas:
            return self.canvas[0]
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
    """The rows that go on once all is cached. None means all."""
    output_plan: AttentionPlan | None = None
    """The read map of those rows alone, if there are some."""
    depth: int | None = None
    observer: Callable[[int, Tensor], None] | None = None
    embeddings: Sequence[Sequence[Tensor]] = ()
    scans: Tensor | None = None
    """A `scan_table`."""
    expected: Tensor | None = None
    """Only a canvas's rows have these embeddings."""
    adapted: AdaptedRows = NO_ADAPTERS
    output_adapted: AdaptedRows = NO_ADAPTERS
    rotary: Tensor | None = None
    """Only if some row's three differ."""


@dataclass(frozen=True, slots=True)
class _PlanByWindow:
    full: AttentionPlan
    windowed: AttentionPlan

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        kind: AttentionKind,
        sinks: Tensor | None = None,
        correction: Tensor | None = None,
    ) -> Tensor:
        plan = self.windowed if kind.window else self.full
        return plan.attend(queries, keys, values, kind, sinks, correction)


def upload(batch: Batch, backend: AttentionBackend, device: torch.device) -> Inputs:
    rows = len(batch.tokens)
    outputs = batch.outputs if batch.depth is None else batch.outputs[:0]
    # One transfer for all four.
    packed = np.concatenate([batch.tokens, batch.times, batch.slots, outputs], dtype=np.int64)
    tokens, positions, slots, wanted = (
        torch.from_numpy(packed).to(device).tensor_split([rows, 2 * rows, 3 * rows])
    )
    plan = _plan(batch, backend, None)
    output_plan = _plan(batch, backend, outputs) if 0 < len(outputs) < rows else None
    some = wanted if len(outputs) < rows else None
    given = [[torch.from_numpy(each).to(device) for each in pair] for pair in batch.embeddings]
    scans = scan_table(batch.scans, rows).to(device) if batch.scans else None
    expected = torch.from_numpy(batch.canvas[1]).to(device) if batch.canvas else None
    adapted = AdaptedRows(batch.adapters, device)
    later = adapted.among(outputs) if output_plan else adapted
    rest = batch.depth, batch.observer, given, scans, expected, adapted, later
    rotary = None
    if batch.embeddings and batch.rotary is not None:
        rotary = torch.from_numpy(batch.rotary).to(device)
    return Inputs(tokens, positions, slots, plan, some, output_plan, *rest, rotary=rotary)


def _plan(batch: Batch, backend: AttentionBackend, rows: Indices | None) -> AttentionPlan:
    def planned(reads: Sequence[Read]) -> AttentionPlan:
        if rows is None:
            return backend.plan(reads, batch.horizons)
        return backend.plan(reads_of_rows(reads, rows), batch.horizons[rows])

    plan = planned(batch.reads)
    return _PlanByWindow(plan, planned(batch.window_reads)) if batch.window_reads else plan


def reads_of_rows(reads: Sequence[Read], rows: Indices) -> list[Read]:
    """The read map of a batch that holds only `rows`, which rise."""
    ends = np.cumsum([read.rows for read in reads])
    counts = np.diff(np.searchsorted(rows, ends), prepend=0).tolist()
    return [Read(count, read.runs) for read, count in zip(reads, counts, strict=True) if count]


# A bidirectional pass can't be cut, but its widest activations can be made a slice at a time.
MLP_ROWS = 8192

LayerTensors = Tensor | Mapping[int, Tensor]
"""By layer, the [parts, kv_heads, slots, head_dim] of the pool that it reads, or its states."""


class Model:
    """Holds weights and no state."""

    def __init__(self, spec: ModelSpec, weights: Weights, ranks: Ranks = ALONE) -> None:
        """`spec` counts this rank's heads."""
        computed = {LatentKV: spec.latent, RecurrentState: spec.recurrence}
        for index, cache in enumerate(spec.caches):
            if not computed.get(type(cache), True):
                raise ModelError(f"layer {index} of {spec.name} has an unsupported cache: {cache}")
        self.spec = spec
        self.ranks = ranks
        self.weights = weights
        self.device = weights.embedding.device
        self.dtype = weights.embedding.dtype
        alike = [
            (replace(own, cache=None), spec.head_shape(at)) for at, own in enumerate(spec.attention)
        ]
        distinct = {key: self._kind(key[0]) for key in set(alike)}
        self.kinds = [distinct[key] for key in alike]
        self._last_caching = max(index for index in range(spec.layers) if not spec.borrows(index))

    @torch.no_grad()
    def forward(self, batch: Batch, kv: LayerTensors, backend: AttentionBackend) -> Tensor:
        """Writes the batch's KV, and returns the final states of `batch.outputs`."""
        return self.run(upload(batch, backend, self.device), kv)

    def run(self, inputs: Inputs, kv: LayerTensors) -> Tensor:
        """The device's part of `forward`. It never waits for the device, so it can be captured."""
        spec, plan, last = self.spec, inputs.plan, self._last_for_all_rows(inputs)
        positions = inputs.positions if inputs.rotary is None else inputs.rotary
        rotations, adapted, given = self._rotations(positions), inputs.adapted, inputs.embeddings
        residual, update = self._embed(inputs), None
        injected = self._layer_embeddings(inputs.tokens, residual)
        for index, layer in enumerate(self.weights.layers):
            kind, cache = self.kinds[index], kv[index]
            x = _add_norm(residual, update, layer.attention_norm)
            if layer.recurrent:
                assert inputs.scans is not None
                mixed = layer.recurrent(layer.qkv(x), x, cache, inputs.scans)
            else:
                mixed, turn = self._project(x, index, adapted), rotations.get(kind)
                if spec.borrows(index):
                    mixed = ops.rotate(mixed, turn)
                else:
                    mixed = ops.rotate_and_store(mixed, turn, cache, inputs.slots)
                if inputs.observer:
                    inputs.observer(index, mixed)

            if index == last and (rows := inputs.outputs) is not None:
                if inputs.output_plan is None:
                    return residual[:0]
                plan, residual, x, mixed = inputs.output_plan, residual[rows], x[rows], mixed[rows]
                if index + 1 < spec.layers:
                    rotations = self._rotations(positions[rows])
                given = [_among(rows, *each) for each in given if _adds(each[1], index, residual)]
                injected = None if injected is None else injected[rows]
                adapted = inputs.output_adapted

            if not layer.recurrent:
                mixed = plan.attend(mixed, cache[0], cache[-1], kind, layer.sinks, layer.correction)
                mixed = layer.latent.values(mixed) if layer.latent else mixed.flatten(1)
            if layer.attention_gate:
                adapted.add(index, "attention_gate", x, gates := layer.attention_gate(x))
                mixed *= gates.sigmoid_()
            adapted.add(index, "out", mixed, update := layer.out(mixed))
            if spec.parallel_mlp:
                x = ops.norm(residual, layer.mlp_norm) if layer.mlp_norm else x
                update += _feed_forward(x, residual, layer, index, adapted)
            else:
                update = self._completed(update, layer.attention_post_norm)
                x = _add_norm(residual, update, layer.mlp_norm)
                update = _feed_forward(x, residual, layer, index, adapted)
            update = self._completed(update, layer.mlp_post_norm)
            if (injection := layer.injection) and injected is not None:
                gated = injection.gate(residual.add_(update)) * injected[:, index]
                update = ops.norm(injection.out(gated), injection.norm)
            if (scale := layer.scale if inputs.expected is None else layer.canvas_scale) != 1:
                residual, update = residual.add_(update).mul_(scale), None
            for own, values in given:
                if _adds(values, index, residual):
                    residual[own] += torch.split(values, spec.hidden_size, 1)[index + 1].to(x.dtype)
        return _add_norm(residual, update, self.weights.final_norm)

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocab], before any shift."""
        weights = self.weights
        if weights.head_dense and weights.head_norm:
            hidden = ops.norm(weights.head_dense(hidden), weights.head_norm)
        logits = _scaled(weights.head(hidden).float(), self.spec.logit_scale)
        return logits.div_(cap).tanh_().mul_(cap) if (cap := self.spec.logit_cap) else logits

    @torch.no_grad()
    def expected_embedding(self, probabilities: Tensor) -> Tensor:
        """float32 [rows, hidden], from [rows, vocab]. The table is widened a slice at a time."""
        total = probabilities.new_zeros(len(probabilities), self.spec.hidden_size)
        for tokens in torch.split(torch.arange(self.spec.vocab_size, device=self.device), 2048):
            total.addmm_(probabilities[:, tokens], self.weights.embedding[tokens].float())
        return _scaled(total, self.spec.embedding_scale)

    def _completed(self, update: Tensor, norm: ops.Norm | None) -> Tensor:
        """What a sublayer adds to the residual, given this rank's part of its last product."""
        update = self.ranks.sum(update)
        return _scaled(ops.norm(update, norm) if norm else update, self.spec.residual_scale)

    def _embed(self, inputs: Inputs) -> Tensor:
        weights = self.weights
        x = _scaled(weights.embedding[inputs.tokens], self.spec.embedding_scale)
        for rows, given in inputs.embeddings:
            x[rows] = given[:, : x.shape[1]].to(x.dtype)
        if inputs.expected is not None and (own := weights.self_conditioning):
            x += own.down(own.up(ops.norm(inputs.expected.to(x.dtype), own.norm)))
            x = ops.norm(x, own.post_norm)
        if weights.position_embedding is not None:
            x += weights.position_embedding[inputs.positions]
        return ops.norm(x, weights.embedding_norm) if weights.embedding_norm else x

    def _layer_embeddings(self, tokens: Tensor, embedded: Tensor) -> Tensor | None:
        """[rows, layers, layer_embedding_size]"""
        if self.weights.layer_embeddings is None:
            return None
        spec, (table, projection, norm) = self.spec, self.weights.layer_embeddings
        shape = len(tokens), spec.layers, spec.layer_embedding_size
        projected = projection(embedded).view(shape).mul_(spec.hidden_size**-0.5)
        own = table[tokens].view(shape)
        return ops.norm(projected, norm).add_(own, alpha=shape[2] ** 0.5).mul_(0.5**0.5)

    def _last_for_all_rows(self, inputs: Inputs) -> int:
        """Later layers cache nothing, so only output rows need them, unless they are observed."""
        last = len(self.kinds[: inputs.depth]) - 1
        return last if inputs.observer else min(last, self._last_caching)

    def _rotations(self, positions: Tensor) -> dict[AttentionKind, ops.Rotation]:
        if positions.dim() > 1 and self.spec.vision:
            positions = positions[:, self.spec.vision.axes]
        return {
            kind: ops.rotation(positions, kind.frequencies, kind.gain)
            for kind in set(self.kinds)
            if kind.frequencies is not None
        }

    def _project(self, x: Tensor, index: int, adapted: AdaptedRows) -> Tensor:
        """[rows, heads, head_dim]: the queries, and then whatever the layer caches."""
        spec, layer = self.spec, self.weights.layers[index]
        if layer.latent:
            return layer.latent.project(layer.qkv(x), x)
        kv_heads, head_dim = spec.head_shape(index)
        adapted.add(index, "qkv", x, qkv := layer.qkv(x))
        qkv = torch.unflatten(qkv, 1, (-1, head_dim))
        if spec.qkv_clip:
            qkv.clamp_(-spec.qkv_clip, spec.qkv_clip)
        parts = qkv.tensor_split([spec.heads, spec.heads + kv_heads], 1)
        for part, norm in zip(
            parts, (layer.query_norm, layer.key_norm, layer.value_norm), strict=True
        ):
            if norm:
                part.copy_(ops.norm(part, norm))
        return qkv

    def _kind(self, layer: LayerAttention) -> AttentionKind:
        frequencies, slopes = (
            torch.tensor(values, dtype=torch.float32, device=self.device) if values else None
            for values in (layer.frequencies, layer.slopes)
        )
        causal = not self.spec.bidirectional
        return AttentionKind(layer.scale, causal, layer.window, frequencies, slopes, layer.gain)


def _feed_forward(
    x: Tensor, residual: Tensor, layer: Layer, index: int, adapted: AdaptedRows
) -> Tensor:
    if len(x) > MLP_ROWS:
        rows = np.split(np.arange(len(x)), range(MLP_ROWS, len(x), MLP_ROWS))
        parts = zip(torch.split(x, MLP_ROWS), torch.split(residual, MLP_ROWS), rows, strict=True)
        return torch.cat([_feed_forward(a, b, layer, index, adapted.among(c)) for a, b, c in parts])
    if not (layer.up and layer.down):
        assert layer.mixture
        return layer.mixture(x, x)
    added = adapted.add(index, "up", x, None)
    inner = layer.up(x) if added is None else layer.up(x, added)
    adapted.add(index, "down", inner, dense := layer.down(inner))
    if layer.shared_gate:
        dense *= layer.shared_gate(x).sigmoid_()
    if layer.mixture and (norms := layer.expert_norms):
        mixed = layer.mixture(ops.norm(residual, norms.experts), ops.norm(residual, norms.router))
        return ops.norm(dense, norms.after_mlp).add_(ops.norm(mixed, norms.after_experts))
    return dense.add_(layer.mixture(x, x)) if layer.mixture else dense


def _adds(given: Tensor, layer: int, residual: Tensor) -> bool:
    """Whether embeddings have a part that is added after this layer (Qwen3-VL's DeepStack)."""
    return given.shape[1] > (layer + 1) * residual.shape[1]


def _among(outputs: Tensor, rows: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    kept = torch.isin(rows, outputs)
    return torch.searchsorted(outputs, rows[kept]), values[kept]


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x.mul_(scale)


def _add_norm(residual: Tensor, update: Tensor | None, norm: ops.Norm | None) -> Tensor:
    """There may be no update left to add, and in some models' first layer no norm either."""
    if norm is None:
        return residual
    return ops.norm(residual, norm) if update is None else ops.add_norm(residual, update, norm)
