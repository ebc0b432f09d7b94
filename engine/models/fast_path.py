"""Runs all the layers in one call to native/forward.c, where that computes what the model asks.

Every field of the classes that describe a model is listed here, with the values that the C code
honours. A field that isn't listed turns the fast path off, whatever its value, so none can be
skipped. List a new one with its neutral value, and widen that only once the C code computes it.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from affix.engine.attention.cpu.backend import NativePlan
from affix.engine.attention.int8_kv import head_dim_of
from affix.engine.attention.interface import AttentionKind
from affix.engine.kernels import structs
from affix.engine.kernels.library import Library
from affix.engine.models import ops
from affix.engine.models.ops import Mixture, Norm
from affix.engine.models.ranks import ALONE, Ranks
from affix.engine.models.spec import Experts, LayerAttention, ModelSpec
from affix.engine.models.transformer import Inputs, LayerTensors, Model
from affix.engine.models.weights import Layer, Weights

Honoured = Mapping[str, Callable[[Any], bool]]


def _any_value(names: str) -> Honoured:
    return dict.fromkeys(names.split(), lambda value: True)


def _absent_or_native(linear: Any) -> bool:
    return linear is None or linear.struct is not None


_SUPPORTED: Mapping[type, Honoured] = {
    ModelSpec: {
        **_any_value("hidden_size heads kv_heads head_dim mlp_size attention"),
        **_any_value("parallel_mlp qkv_clip residual_scale"),
        # These reach the layers only through the norms, products and kinds that are checked below.
        **_any_value("names norm_eps rms_norm activation gated biased diffusion"),
        **_any_value("experts norm_offset rotated_dims causal_block"),
        **_any_value("recurrence latent keys_as_values doubled_mlps layer_embedding_size"),
        **_any_value("value_norm attention_gate logit_cap canvas"),
        # These have no bearing on a layer.
        **_any_value("name folder commit family stored_dtype vocab_size max_positions tied_head"),
        **_any_value("quantization rounding long_context overflows_float16 request_defaults"),
        **_any_value("embedding_scale logit_scale"),
        **_any_value(
            "head_activation movable_spans masked_lm shifted_logits mask_token eos_tokens"
        ),
    },
    LayerAttention: {
        **_any_value("scale window frequencies slopes gain"),
        "cache": lambda cache: cache is None,
    },
    AttentionKind: _any_value("scale causal window frequencies slopes gain"),
    Weights: {
        **_any_value("layers final_norm"),
        # Python applies these on either path.
        **_any_value(
            "layer_embeddings embedding position_embedding embedding_norm head_dense head_norm head"
        ),
    },
    Layer: {
        **_any_value("attention_norm query_norm key_norm mlp_norm"),
        **_any_value("attention_post_norm mlp_post_norm mixture"),
        **dict.fromkeys(("qkv", "out", "up", "down"), _absent_or_native),
        **dict.fromkeys(
            [
                "recurrent",
                "latent",
                "value_norm",
                "sinks",
                "attention_gate",
                "shared_gate",
                "expert_norms",
                "injection",
            ],
            lambda value: value is None,
        ),
        "scale": lambda scale: scale == 1,
    },
    Mixture: {
        **_any_value("experts bias"),
        "gains": lambda gains: gains is None,
        "router": _absent_or_native,
        **dict.fromkeys(("up", "down"), lambda grouped: grouped.structs is not None),
    },
    Experts: _any_value(
        "count chosen size layers shared_size sigmoid renormalized scale groups chosen_groups"
    ),
    Norm: _any_value("weight bias eps rms"),
}
_INPUTS = _any_value(
    "tokens positions slots plan outputs output_plan depth observer embeddings scans"
)


def unsupported(model: Model) -> list[str]:
    """The fields, like `Layer.up`, that keep a model off the fast path."""
    spec, weights = model.spec, model.weights
    found = [f"Inputs.{field.name}" for field in fields(Inputs) if field.name not in _INPUTS]
    parts = [spec, *spec.attention, *model.kinds, weights, weights.final_norm, *weights.layers]
    for layer in weights.layers:
        parts += filter(
            None, (*layer.norms, layer.mixture, layer.mixture and layer.mixture.experts)
        )
    return sorted({*found, *(name for part in parts for name in _unsupported_fields(part))})


def _unsupported_fields(part: object) -> Iterator[str]:
    kind = type(part)
    if kind not in _SUPPORTED or not is_dataclass(part):
        yield kind.__name__  # A subclass may compute anything.
        return
    for field in fields(part):
        honours = _SUPPORTED[kind].get(field.name)
        if honours is None or not honours(getattr(part, field.name)):
            yield f"{kind.__name__}.{field.name}"


# Of each layer, in native/forward.c: up to its KV; attention; the MLP; adding that.
_STEPS = 4
_STORED, _ATTENDED, _FED = 1, 2, 3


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
        self._distinct_kinds = list(dict.fromkeys(self.kinds))
        self._pointees: list[object] = []
        """Keeps alive what the structures point to."""
        layers = map(self._describe, weights.layers, self.kinds)
        self._layers = (structs.LayerStruct * spec.layers)(*layers)
        self._inner_size = max(layer.down.inputs for layer in self._layers)
        self._mixture = next((each.mixture for each in self._layers if each.mixture.ups), None)
        post_norms = any(each.attention_post_norm or each.mlp_post_norm for each in weights.layers)
        self._adds_directly = not post_norms and spec.residual_scale == 1 and ranks.shard.size == 1
        self._final_norm = self._describe_norm(weights.final_norm)
        if most_rows is None and weights.head_norm:
            weights.head_norm = _in_float32(weights.head_norm)

    @torch.no_grad()
    def run(self, inputs: Inputs, kv: LayerTensors) -> Tensor:
        assert isinstance(kv, Tensor)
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
                done = advance(done, _STEPS * index + _STORED)
                inputs.observer(index, queries)
        if inputs.outputs is not None:
            done = advance(done, _STEPS * (layers - 1) + _STORED)
            if not isinstance(inputs.output_plan, NativePlan):
                return residual[:0]
            state = [buffer[inputs.outputs] for buffer in state]
            advance = self._stepper(inputs, inputs.output_plan, state, kv)
        advance(done, _STEPS * layers)
        return state[1].to(self.dtype) if self._most_rows else state[1]

    def _stepper(
        self, inputs: Inputs, plan: NativePlan, state: list[Tensor], kv: Tensor
    ) -> Callable[[int, int], int]:
        """Runs steps [first, end) of native/forward.c on `state`: residual, normed and QKV rows."""
        spec, rows = self.spec, len(state[0])
        tables = plan.tables(spec.heads, spec.kv_heads)
        kinds = (structs.KindStruct * len(self._distinct_kinds))(
            *(
                structs.KindStruct(tables.plan_address(k), structs.address(k.frequencies), k.gain)
                for k in self._distinct_kinds
            )
        )
        rotations = state[0].new_empty(rows, len(kinds), spec.head_dim)
        inner = state[0].new_empty(rows, self._inner_size)
        update = None if self._adds_directly else torch.empty_like(state[0])
        size = self._library.mixture_bytes(self._mixture, rows) if self._mixture else 0
        mixing = torch.empty(size, dtype=torch.uint8)
        attended = state[0].new_empty(rows, spec.heads * spec.head_dim)
        partials = tables.new_partials(spec.head_dim)
        call = structs.PassStruct(
            ctypes.addressof(self._layers),
            ctypes.addressof(kinds),
            *map(
                structs.address,
                (inputs.slots, inputs.positions, *state, inner, rotations, update, mixing),
            ),
            final_norm=self._final_norm,
            attention=tables.call(state[2], kv[0, 0], kv[0, 1], attended, partials),
            layer_stride=kv.stride(0) * kv.itemsize,
            rows=rows,
            layer_count=spec.layers,
            kind_count=len(kinds),
            parallel_mlp=spec.parallel_mlp,
            qkv_clip=spec.qkv_clip or 0,
            residual_scale=spec.residual_scale,
        )
        call.attention.halved = self.dtype == torch.bfloat16
        call.pointees = (tables, kinds, rotations, state, inner, attended, partials, mixing)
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
            return end

        return advance

    def _check(self, slots: Tensor, kv: Tensor) -> None:
        """C would write wherever it is told to."""
        spec = self.spec
        shape = (spec.layers, 2, spec.kv_heads, kv.shape[3], spec.head_dim)
        if (*kv.shape[:4], head_dim_of(kv)) != shape or kv.dtype not in (self.dtype, torch.int8):
            raise ValueError(f"the pool must be {self.dtype} {list(shape)}")
        written = slots.tolist()
        if not 0 <= min(written) <= max(written) < kv.shape[3]:
            raise IndexError(f"the slot mapping must lie within the pool's {kv.shape[3]} slots")

    def _describe(self, layer: Layer, kind: AttentionKind) -> structs.LayerStruct:
        linears = (layer.qkv, layer.out, layer.up, layer.down)
        return structs.LayerStruct(
            *map(self._describe_norm, layer.norms),
            *(linear.struct if linear else structs.LinearStruct() for linear in linears),
            self._describe_mixture(layer.mixture) if layer.mixture else structs.MixtureStruct(),
            self._distinct_kinds.index(kind),
        )

    def _describe_mixture(self, mixture: Mixture) -> structs.MixtureStruct:
        experts, bias = mixture.experts, None if mixture.bias is None else mixture.bias.float()
        ups, downs = (
            (structs.LinearStruct * experts.count)(*grouped.structs or ())
            for grouped in (mixture.up, mixture.down)
        )
        self._pointees += (ups, downs, bias)
        return structs.MixtureStruct(
            mixture.router.struct,
            *map(ctypes.addressof, (ups, downs)),
            bias=structs.address(bias),
            count=experts.count,
            chosen=experts.chosen,
            groups=experts.groups,
            chosen_groups=experts.chosen_groups,
            sigmoid=experts.sigmoid,
            renormalized=experts.renormalized,
            scale=experts.scale,
        )

    def _describe_norm(self, norm: ops.Norm | None) -> structs.NormStruct:
        if norm is None:
            return structs.NormStruct()
        self._pointees.append(norm := _in_float32(norm))
        return structs.NormStruct(
            *map(structs.address, (norm.weight, norm.bias)), norm.eps, norm.rms
        )


def _in_float32(norm: ops.Norm) -> ops.Norm:
    bias = None if norm.bias is None else norm.bias.float()
    return replace(norm, weight=norm.weight.float(), bias=bias)
