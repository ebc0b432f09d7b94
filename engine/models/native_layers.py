"""Describes a model's layers to native/forward.c, where that computes what the model asks.

Every field of the classes that describe a model is listed here, with the values that the C code
honours. A field that isn't listed turns the fast path off, whatever its value, so none can be
skipped. List a new one with its neutral value, and widen that only once the C code computes it.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields, is_dataclass, replace
from typing import Any

from affix.engine.attention.interface import AttentionKind
from affix.engine.kernels import structs
from affix.engine.models.formats.interface import GroupedLinear, Linear
from affix.engine.models.latent import Absorbed
from affix.engine.models.ops import Mixture, Norm
from affix.engine.models.recurrent import Recurrent
from affix.engine.models.spec import Experts, LayerAttention, ModelSpec, Recurrence
from affix.engine.models.transformer import Inputs, Model
from affix.engine.models.weights import Injection, Layer, Weights

Honoured = Mapping[str, Callable[[Any], bool]]


def _any_value(names: str) -> Honoured:
    return dict.fromkeys(names.split(), lambda value: True)


def _native(names: str) -> Honoured:
    return dict.fromkeys(names.split(), lambda linear: linear is None or linear.struct is not None)


def _native_group(grouped: GroupedLinear) -> bool:
    return grouped.structs is not None


_SUPPORTED: Mapping[type, Honoured] = {
    ModelSpec: {
        **_any_value("hidden_size heads kv_heads head_dim mlp_size attention"),
        **_any_value("parallel_mlp qkv_clip residual_scale"),
        # These reach the layers only through the norms, products and kinds that are checked below.
        **_any_value("names norm_eps rms_norm activation gated biased diffusion"),
        **_any_value("experts norm_offset rotated_dims causal_block value_norm attention_gate"),
        **_any_value("recurrence latent keys_as_values doubled_mlps layer_embedding_size"),
        # These have no bearing on a layer.
        **_any_value("name folder commit family stored_dtype vocab_size max_positions tied_head"),
        **_any_value("quantization rounding long_context overflows_float16 request_defaults"),
        **_any_value("embedding_scale logit_scale logit_cap head_activation movable_spans"),
        **_any_value("canvas masked_lm shifted_logits mask_token eos_tokens vision"),
    },
    LayerAttention: _any_value("scale window frequencies slopes gain cache"),
    AttentionKind: _any_value("scale causal window frequencies slopes gain"),
    Weights: {
        **_any_value("layers final_norm scattered"),
        # Python applies these on either path.
        **_any_value("embedding position_embedding embedding_norm layer_embeddings"),
        **_any_value("self_conditioning head_dense head_norm head"),
    },
    Layer: {
        **_any_value("attention_norm query_norm key_norm value_norm mlp_norm expert_norms"),
        **_any_value("attention_post_norm mlp_post_norm sinks correction scale canvas_scale"),
        **_any_value("mixture recurrent latent injection"),
        **_native("qkv attention_gate out up down shared_gate"),
    },
    Mixture: {
        **_any_value("experts bias gains"),
        **_native("router"),
        **dict.fromkeys(("up", "down"), _native_group),
    },
    Experts: _any_value(
        "count chosen size layers shared_size sigmoid renormalized scale groups chosen_groups"
    ),
    Recurrent: {**_any_value("sizes conv conv_bias decay step_bias skip norm"), **_native("rates")},
    Recurrence: _any_value("delta_rule heads key_heads key_dim value_dim taps"),
    Absorbed: {
        **_any_value("heads query_norm key_norm"),
        **_native("query_up key"),
        **dict.fromkeys(("absorb", "expand"), _native_group),
    },
    Injection: {**_any_value("norm"), **_native("gate out")},
    Norm: _any_value("weight bias eps rms"),
}
_INPUTS = _any_value(
    "tokens positions slots plan outputs output_plan depth observer embeddings scans expected "
    "adapted output_adapted rotary"
)


def unsupported(model: Model) -> list[str]:
    """The fields, like `Layer.up`, that keep a model off the fast path."""
    spec, weights = model.spec, model.weights
    found = [f"Inputs.{field.name}" for field in fields(Inputs) if field.name not in _INPUTS]
    parts = [spec, *spec.attention, *model.kinds, weights, *weights.layers]
    return sorted({*found, *(name for part in parts for name in _unsupported_fields(part))})


def _unsupported_fields(part: object) -> Iterator[str]:
    kind = type(part)
    if kind not in _SUPPORTED or not is_dataclass(part):
        yield kind.__name__  # A subclass may compute anything.
        return
    for field in fields(part):
        honours, value = _SUPPORTED[kind].get(field.name), getattr(part, field.name)
        if honours is None or not honours(value):
            yield f"{kind.__name__}.{field.name}"
        elif isinstance(value, tuple(_SUPPORTED)):
            yield from _unsupported_fields(value)


class NativeLayers:
    """Owns what its structures point to."""

    def __init__(self, weights: Weights, kinds: Sequence[int]) -> None:
        """`kinds` has each layer's place among the kinds of a pass."""
        self._pointees: list[object] = []
        layers = map(self._layer, weights.layers, kinds)
        self.layers = (structs.LayerStruct * len(kinds))(*layers)
        self.final_norm = self._norm(weights.final_norm)

    def _layer(self, layer: Layer, kind: int) -> structs.LayerStruct:
        injection, latent = layer.injection, layer.latent
        norms = [layer.attention_norm, layer.query_norm, layer.key_norm, layer.value_norm]
        norms += layer.mlp_norm, layer.attention_post_norm, layer.mlp_post_norm
        norms += *(layer.expert_norms or [None] * 4), injection.norm if injection else None
        linears = [layer.qkv, layer.attention_gate, layer.out, layer.up, layer.down]
        linears += (
            layer.shared_gate,
            *((injection.gate, injection.out) if injection else [None] * 2),
        )
        size = (
            _linear(latent.key).stride * (latent.heads + 1) if latent else _linear(layer.qkv).stride
        )
        return structs.LayerStruct(
            *map(self._norm, norms),
            *map(_linear, linears),
            self._mixture(layer.mixture) if layer.mixture else structs.MixtureStruct(),
            self._recurrent(layer.recurrent) if layer.recurrent else structs.RecurrentStruct(),
            self._latent(latent) if latent else structs.LatentStruct(),
            sinks=structs.address(layer.sinks),
            correction=structs.address(layer.correction),
            kind=kind,
            qkv_size=size,
            scale=layer.scale,
            canvas_scale=layer.canvas_scale,
        )

    def _mixture(self, mixture: Mixture) -> structs.MixtureStruct:
        experts, bias = mixture.experts, None if mixture.bias is None else mixture.bias.float()
        self._pointees.append(bias)
        return structs.MixtureStruct(
            mixture.router.struct,
            *map(self._group, (mixture.up, mixture.down)),
            *map(structs.address, (bias, mixture.gains)),
            count=experts.count,
            chosen=experts.chosen,
            groups=experts.groups,
            chosen_groups=experts.chosen_groups,
            sigmoid=experts.sigmoid,
            renormalized=experts.renormalized,
            scale=experts.scale,
        )

    def _recurrent(self, own: Recurrent) -> structs.RecurrentStruct:
        tensors = own.conv, own.conv_bias, own.decay, own.step_bias, own.skip
        return structs.RecurrentStruct(
            own.rates.struct,
            self._norm(own.norm),
            *map(structs.address, tensors),
            **asdict(own.sizes),
        )

    def _latent(self, own: Absorbed) -> structs.LatentStruct:
        return structs.LatentStruct(
            *map(self._norm, (own.query_norm, own.key_norm)),
            *map(_linear, (own.query_up, own.key)),
            *map(self._group, (own.absorb, own.expand)),
            heads=own.heads,
            rank=own.key_norm.weight.numel(),
        )

    def _group(self, grouped: GroupedLinear) -> int:
        each = grouped.structs or ()
        self._pointees.append(array := (structs.LinearStruct * len(each))(*each))
        return ctypes.addressof(array)

    def _norm(self, norm: Norm | None) -> structs.NormStruct:
        if norm is None:
            return structs.NormStruct()
        self._pointees.append(norm := in_float32(norm))
        return structs.NormStruct(
            *map(structs.address, (norm.weight, norm.bias)), norm.eps, norm.rms
        )


def _linear(linear: Linear | None) -> structs.LinearStruct:
    return linear.struct if linear and linear.struct else structs.LinearStruct()


def in_float32(norm: Norm) -> Norm:
    bias = None if norm.bias is None else norm.bias.float()
    return replace(norm, weight=norm.weight.float(), bias=bias)
