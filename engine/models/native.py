"""The forward pass on a CPU: the whole stack of layers in one call to the native kernels."""

import ctypes
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from affix.engine.attention.cpu.native import NativePlan
from affix.engine.attention.interface import AttentionKind
from affix.engine.kernels import structs
from affix.engine.kernels.library import Library, native_library
from affix.engine.kernels.processor import has_matrix_unit, multiplies_natively
from affix.engine.models import ops
from affix.engine.models.formats.packed import Arena, NativeLinear, OneDnnLinear, onednn_packs
from affix.engine.models.hardware import free_memory
from affix.engine.models.inputs import Inputs
from affix.engine.models.spec import ModelSpec
from affix.engine.models.transformer import Model
from affix.engine.models.weights import Layer, Weights

# With AMX or Arm's bfloat16, oneDNN wins once a pass is bound by arithmetic: beyond a few rows,
# and beyond this many multiplications a layer, which take about as long as Python's calls do.
_MEMORY_BOUND_ROWS = 4
_CALL_BOUND_PRODUCTS = 1 << 27


def cpu_model(spec: ModelSpec, weights: Weights) -> Model:
    """The fastest model that this processor can run. It takes over `weights`."""
    library, dtype = native_library(), weights.embedding.dtype
    if dtype == torch.float16:
        return Model(spec, weights)
    if dtype == torch.float32 or not multiplies_natively(dtype) or (library and library.paired):
        return NativeModel(spec, weights, library) if library else Model(spec, weights)

    # Each path packs its own copy of the layers, so both are kept only where memory is plentiful.
    if library and 8 * spec.parameters * dtype.itemsize < free_memory(weights.embedding.device):
        products = (spec.parameters - spec.vocab_size * spec.hidden_size) // spec.layers
        rows = 0 if has_matrix_unit(dtype) else _CALL_BOUND_PRODUCTS // products
        model: Model = NativeModel(spec, weights, library, max(rows, _MEMORY_BOUND_ROWS))
    else:
        model = Model(spec, weights)
    if onednn_packs(dtype):
        for layer in weights.layers:
            layer.qkv, layer.out, layer.up, layer.down = map(OneDnnLinear, _projections(layer))
        weights.head = OneDnnLinear(weights.head)
    return model


class NativeModel(Model):
    """Between products, activations are float32 whatever the dtype."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, library: Library, most_rows: int | None = None
    ) -> None:
        """With `most_rows`, larger batches go through torch, and `weights` stays as it is."""
        super().__init__(spec, weights)
        self._library = library
        self._most_rows = most_rows
        self._distinct_kinds = list(dict.fromkeys(self.kinds))
        self._owned: list[object] = []
        arena = Arena()
        self._layers = (structs.Layer * spec.layers)()
        for index, layer in enumerate(weights.layers):
            packed = [NativeLinear(linear, library, arena) for linear in _projections(layer)]
            self._layers[index] = self._describe(layer, packed, self.kinds[index])
            if most_rows is None:
                layer.qkv, layer.out, layer.up, layer.down = packed
        self._final_norm = self._describe_norm(weights.final_norm)
        if most_rows is None:
            weights.head = NativeLinear(weights.head, library, arena)
            if weights.head_dense and (norm := weights.head_norm):
                weights.head_dense = NativeLinear(weights.head_dense, library, arena)
                weights.head_norm = _in_float32(norm)

    @torch.no_grad()
    def run(self, inputs: Inputs, kv: Tensor) -> Tensor:
        rows, spec = len(inputs.tokens), self.spec
        if not isinstance(inputs.plan, NativePlan) or rows > (self._most_rows or rows):
            return super().run(inputs, kv)
        self._check(inputs.slots, kv)
        residual = self._embed(inputs).float()
        state = [residual, torch.empty_like(residual), residual.new_empty(rows, spec.qkv_size)]
        advance = self._stepper(inputs, inputs.plan, state, kv)

        layers, done = len(self.kinds[: inputs.depth]), 0
        if inputs.observer:
            queries = state[2].view(rows, -1, spec.head_dim)[:, : spec.heads]
            for index in range(layers):
                done = advance(done, 2 * index + 1)
                inputs.observer(index, queries)
        if inputs.outputs is not None:
            done = advance(done, 2 * layers - 1)
            if not isinstance(inputs.output_plan, NativePlan):
                return residual[:0]
            state = [buffer[inputs.outputs] for buffer in state]
            advance = self._stepper(inputs, inputs.output_plan, state, kv)
        advance(done, 2 * layers)
        return state[1].to(self.dtype) if self._most_rows else state[1]

    def _stepper(
        self, inputs: Inputs, plan: NativePlan, state: list[Tensor], kv: Tensor
    ) -> Callable[[int, int], int]:
        """Runs steps [first, end) of native/forward.c on `state`: residual, normed and QKV rows."""
        spec, rows = self.spec, len(state[0])
        tables = plan.tables(spec.heads, spec.kv_heads)
        kinds = (structs.Kind * len(self._distinct_kinds))(
            *(
                structs.Kind(tables.plan_address(k), structs.address(k.frequencies))
                for k in self._distinct_kinds
            )
        )
        rotations = state[0].new_empty(rows, len(kinds), spec.head_dim)
        inner = state[0].new_empty(rows, spec.mlp_size)
        attended = state[0].new_empty(rows, spec.heads * spec.head_dim)
        partials = tables.new_partials(spec.head_dim)
        call = structs.Pass(
            ctypes.addressof(self._layers),
            ctypes.addressof(kinds),
            *map(structs.address, (inputs.slots, inputs.positions, *state, inner, rotations)),
            final_norm=self._final_norm,
            attention=tables.call(state[2], kv[0, 0], kv[0, 1], attended, partials),
            layer_stride=kv.stride(0) * kv.itemsize,
            rows=rows,
            layer_count=spec.layers,
            kind_count=len(kinds),
            parallel_mlp=spec.parallel_mlp,
            qkv_clip=spec.qkv_clip or 0,
        )
        call.pointees = (tables, kinds, rotations, state, inner, attended, partials)

        def advance(first: int, end: int) -> int:
            call.first_step, call.end_step = first, end
            self._library.call("affix_forward", call)
            return end

        return advance

    def _check(self, slots: Tensor, kv: Tensor) -> None:
        """C would write wherever it is told to."""
        spec = self.spec
        shape = (spec.layers, 2, spec.kv_heads, kv.shape[3], spec.head_dim)
        if kv.shape != shape or kv.dtype != self.dtype:
            raise ValueError(f"the pool must be {self.dtype} {list(shape)}")
        written = slots.tolist()
        if not 0 <= min(written) <= max(written) < kv.shape[3]:
            raise IndexError(f"the write map must lie within the pool's {kv.shape[3]} slots")

    def _describe(
        self, layer: Layer, packed: list[NativeLinear], kind: AttentionKind
    ) -> structs.Layer:
        self._owned += packed
        norms = (layer.attention_norm, layer.query_norm, layer.key_norm, layer.mlp_norm)
        return structs.Layer(
            *map(self._describe_norm, norms),
            *(linear.struct for linear in packed),
            self._distinct_kinds.index(kind),
        )

    def _describe_norm(self, norm: ops.Norm | None) -> structs.Norm:
        if norm is None:
            return structs.Norm()
        self._owned.append(norm := _in_float32(norm))
        return structs.Norm(*map(structs.address, (norm.weight, norm.bias)), norm.eps, norm.rms)


def _in_float32(norm: ops.Norm) -> ops.Norm:
    bias = None if norm.bias is None else norm.bias.float()
    return replace(norm, weight=norm.weight.float(), bias=bias)


def _projections(layer: Layer) -> list[ops.Linear]:
    return [layer.qkv, layer.out, layer.up, layer.down]
