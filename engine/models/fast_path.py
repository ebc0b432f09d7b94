"""Runs all the layers in one call to native/forward.c."""

import ctypes
import operator
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from affix.engine.attention.cpu.backend import NativePlan
from affix.engine.attention.interface import AttentionKind
from affix.engine.attention.quantized_kv import head_dim_of
from affix.engine.kernels import structs
from affix.engine.kernels.library import Library
from affix.engine.models.low_rank import AdaptedRows, Adapter, NativeAdapter
from affix.engine.models.native_layers import NativeLayers, in_float32, unsupported
from affix.engine.models.ranks import ALONE, Ranks
from affix.engine.models.spec import ModelSpec
from affix.engine.models.transformer import Inputs, LayerTensors, Model
from affix.engine.models.weights import Weights
from affix.kvstore.shapes import RecurrentState

# Of each layer, in native/forward.c: up to what it caches; attention; the MLP; adding that.
_STEPS = 4
_STORED, _ATTENDED, _FED = 1, 2, 3


class _Rows(NamedTuple):
    """What passes from one step to the next."""

    positions: Tensor
    residual: Tensor
    normed: Tensor
    qkv: Tensor
    """Flat, since layers' rows differ in size."""
    injected: Tensor | None


class _BoundCaches:
    """Where each layer's cache lies. C would write wherever it is told to, so all is checked."""

    def __init__(self, model: Model, kv: LayerTensors) -> None:
        self._held = _tensors_of(kv)
        self.structs = (structs.CacheStruct * model.spec.layers)()
        self.keys: dict[AttentionKind, Tensor] = {}
        """The fewest that a layer of each kind has."""
        self._states = 1 << 62
        for index, cache in enumerate(model.spec.caches):
            own, kind = kv[index], model.kinds[index]
            if isinstance(cache, RecurrentState):
                fits = own.shape[1:] == (cache.size,) and own.dtype == torch.float32
                self._states = min(self._states, len(own))
                self.structs[index] = structs.CacheStruct(own.data_ptr())
            else:
                parts = 1 if model.spec.latent or own.dtype == torch.uint8 else 2
                fits = (*own.shape[:2], head_dim_of(own)) == (parts, *model.spec.head_shape(index))
                fits = fits and own.dtype in (model.dtype, torch.int8, torch.uint8)
                self.keys[kind] = min(own[0], self.keys.get(kind, own[0]), key=Tensor.numel)
                planes = own[0].data_ptr(), own[-1].data_ptr()
                self.structs[index] = structs.CacheStruct(*planes, own.stride(1) * own.itemsize)
            if not (fits and own.is_contiguous()):
                raise ValueError(f"the pool must hold {cache} in {model.dtype} for layer {index}")
        self._slots = min(keys.shape[1] for keys in self.keys.values())
        self._recurrent = model.spec.recurrence is not None

    def holds(self, kv: LayerTensors) -> bool:
        tensors = _tensors_of(kv)
        return len(tensors) == len(self._held) and all(map(operator.is_, tensors, self._held))

    def check(self, inputs: Inputs) -> None:
        written = inputs.slots.tolist()
        if not 0 <= min(written) <= max(written) < self._slots:
            raise IndexError(f"the slot mapping must lie within the pool's {self._slots} slots")
        if self._recurrent:
            scans = [] if inputs.scans is None else inputs.scans.tolist()
            if not scans or not all(
                -1 <= min(old, mapping, prior) <= max(old, new, mapping, prior) < self._states
                and new >= 0
                and (prior < 0 or min(old, mapping) >= 0)
                for _, _, old, new, mapping, prior, _ in scans
            ):
                raise IndexError(f"the scans must lie within the pool's {self._states} states")


class FastPathModel(Model):
    """Between products, activations are float32 whatever the dtype."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        library: Library,
        most_rows: int | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        """Batches of more than `most_rows` rows go through the Python pass."""
        super().__init__(spec, weights, ranks)
        if obstacles := unsupported(self):
            raise ValueError(f"the fast path doesn't support {', '.join(obstacles)}")
        self._library = library
        self._most_rows = most_rows
        self._caches: _BoundCaches | None = None
        self._adapters = WeakKeyDictionary[Adapter, NativeAdapter]()
        self._attending = [index for index in range(spec.layers) if not spec.recurrence_of(index)]
        self._shapes = {self.kinds[index]: spec.head_shape(index) for index in self._attending}
        places = {kind: place for place, kind in enumerate(self._shapes)}
        self._native = NativeLayers(weights, [places.get(kind, -1) for kind in self.kinds])
        layers = self._native.layers
        self._mixture = next((each.mixture for each in layers if each.mixture.ups), None)

        # Numbers for each row, in the buffers that layers put to several uses.
        widest_head = max(head_dim for _, head_dim in self._shapes.values())
        if latent := spec.latent:
            widest_head = max(widest_head, latent.unrotated + latent.rotated, latent.value_dim)
        self._qkv_size = max(layer.qkv_size for layer in layers)
        self._attended_size = max(spec.heads * widest_head, *(each.out.inputs for each in layers))
        self._inner_size = max(spec.hidden_size, *map(_inner_size, layers))
        self._by_head_size = 2 * spec.heads * widest_head if latent else 0

        self._adds_directly = (spec.residual_scale, ranks.shard.size) == (1, 1) and not any(
            each.attention_post_norm
            or each.mlp_post_norm
            or each.expert_norms
            or each.injection
            or (each.scale, each.canvas_scale) != (1, 1)
            for each in weights.layers
        )
        if most_rows is None and weights.head_norm:
            weights.head_norm = in_float32(weights.head_norm)

    @torch.no_grad()
    def run(self, inputs: Inputs, kv: LayerTensors) -> Tensor:
        count, spec = len(inputs.tokens), self.spec
        if not isinstance(inputs.plan, NativePlan) or count > (self._most_rows or count):
            return super().run(inputs, kv)
        if inputs.rotary is not None:  # C has neither three axes nor DeepStack.
            return super().run(inputs, kv)
        if self._caches is None or not self._caches.holds(kv):
            self._caches = _BoundCaches(self, kv)
        self._caches.check(inputs)
        embedded = self._embed(inputs)
        injected, residual = self._layer_embeddings(inputs.tokens, embedded), embedded.float()
        rows = _Rows(
            inputs.positions,
            residual,
            torch.empty_like(residual),
            residual.new_empty(count * self._qkv_size),
            None if injected is None else injected.float(),
        )
        advance = self._stepper(inputs, inputs.plan, rows, self._caches, inputs.adapted)

        def qkv_of(index: int) -> Tensor:
            return rows.qkv[: count * self._native.layers[index].qkv_size].view(count, -1)

        last, done = self._last_for_all_rows(inputs), 0
        if inputs.observer:
            for index in (index for index in self._attending if index <= last):
                done = advance(done, _STEPS * index + _STORED)
                heads = qkv_of(index).view(count, -1, spec.head_shape(index)[1])
                inputs.observer(index, heads[:, : spec.heads])
        if (wanted := inputs.outputs) is not None:
            done = advance(done, _STEPS * last + _STORED)
            if not isinstance(inputs.output_plan, NativePlan):
                return residual[:0]
            kept, qkv = (
                qkv_of(last)[wanted].flatten(),
                residual.new_empty(len(wanted) * self._qkv_size),
            )
            qkv[: len(kept)] = kept
            injected = None if rows.injected is None else rows.injected[wanted]
            rows = _Rows(
                rows.positions[wanted], residual[wanted], rows.normed[wanted], qkv, injected
            )
            advance = self._stepper(
                inputs, inputs.output_plan, rows, self._caches, inputs.output_adapted
            )
        advance(done, _STEPS * spec.layers)
        return rows.normed.to(self.dtype) if self._most_rows else rows.normed

    def _stepper(
        self,
        inputs: Inputs,
        plan: NativePlan,
        rows: _Rows,
        caches: _BoundCaches,
        adapted: AdaptedRows,
    ) -> Callable[[int, int], int]:
        """Runs steps [first, end) of native/forward.c."""
        spec, count, empty = self.spec, len(rows.residual), rows.residual.new_empty
        attended, inner = empty(count, self._attended_size), empty(count, self._inner_size)
        update = None if self._adds_directly else torch.empty_like(rows.residual)
        size = self._library.mixture_bytes(self._mixture, count) if self._mixture else 0
        mixing = torch.empty(max(size, 4 * count * self._by_head_size), dtype=torch.uint8)
        kinds = (structs.KindStruct * len(self._shapes))()
        pointees: list[object] = [plan, kinds, rows, attended, inner, mixing]
        for place, (kind, (kv_heads, head_dim)) in enumerate(self._shapes.items()):
            tables, keys = plan.tables(spec.heads, kv_heads), caches.keys[kind]
            partials, rotations = tables.new_partials(head_dim), empty(count, head_dim)
            pointees += partials, rotations
            attention = tables.call(kind, rows.qkv, keys, keys, attended, partials)
            turning = map(structs.address, (kind.frequencies, rotations))
            kinds[place] = structs.KindStruct(attention, *turning, kind.gain)
        buffers = inputs.slots, *rows, attended, inner, update, mixing, inputs.scans
        call = structs.PassStruct(
            ctypes.addressof(self._native.layers),
            ctypes.addressof(kinds),
            ctypes.addressof(caches.structs),
            *map(structs.address, buffers),
            scan_count=0 if inputs.scans is None else len(inputs.scans),
            final_norm=self._native.final_norm,
            rows=count,
            layer_count=spec.layers,
            kind_count=len(kinds),
            parallel_mlp=spec.parallel_mlp,
            canvas=inputs.expected is not None,
            qkv_clip=spec.qkv_clip or 0,
            residual_scale=spec.residual_scale,
            fills_rotations=True,
        )
        call.pointees = pointees
        if adapted.masks:
            call.terms = self._terms(adapted, count, pointees)
        summed = (_FED,) if spec.parallel_mlp else (_ATTENDED, _FED)

        def advance(first: int, end: int) -> int:
            if update is not None and self.ranks.shard.size > 1:
                for step in [at for at in range(first + 1, end) if at % _STEPS in summed]:
                    first = compute(first, step)
                    self.ranks.sum(update)
            return compute(first, end)

        def compute(first: int, end: int) -> int:
            call.first_step, call.end_step = first, end
            self._library.call("affix_forward", call)
            call.fills_rotations = False
            return end

        return advance

    def _terms(
        self, adapted: AdaptedRows, count: int, pointees: list[object]
    ) -> structs.TermsStruct:
        for new in (each for each in adapted.masks if each not in self._adapters):
            self._adapters[new] = NativeAdapter(new, self._native.layers[:], self._library.lanes)
        native = [self._adapters[each] for each in adapted.masks]
        rows, which = np.stack([*adapted.masks.values()], 1).reshape(count, len(native)).nonzero()
        factors = np.array([ctypes.addressof(each.structs) for each in native])[which]
        terms = np.stack([factors, rows], 1)
        most_rank = max(each.most_rank for each in native)
        shrunk = np.empty((len(rows), most_rank), np.float32)
        arrays = terms, rows.searchsorted(np.arange(count + 1)), shrunk
        pointees += arrays
        return structs.TermsStruct(*(each.ctypes.data for each in arrays), len(rows), most_rank)


def _inner_size(layer: structs.LayerStruct) -> int:
    products = [layer.up, layer.attention_gate, layer.injection_gate]
    products += layer.recurrent.rates, layer.latent.key
    return int(max(layer.latent.query_up.inputs, *(each.stride for each in products)))


def _tensors_of(kv: LayerTensors) -> list[Tensor]:
    return [kv] if isinstance(kv, Tensor) else list(kv.values())
