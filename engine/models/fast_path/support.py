"""What native/forward.c computes. A model with anything else runs the Python pass.

Every field of the classes that describe a model is listed here, with the values that the C code
honours. A field that isn't listed turns the fast path off, whatever its value, so none can be
skipped. List a new one with its neutral value, and widen that only once the C code computes it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from affix.engine.attention.interface import AttentionKind
from affix.engine.models.batch import Inputs
from affix.engine.models.mixture import Mixture
from affix.engine.models.ops import Norm
from affix.engine.models.spec import Experts, LayerAttention, ModelSpec
from affix.engine.models.transformer import Model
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
        # These have no bearing on a layer.
        **_any_value("name folder commit family stored_dtype vocab_size max_positions tied_head"),
        **_any_value("quantization rounding long_context overflows_float16 request_defaults"),
        **_any_value("embedding_scale logit_scale"),
        **_any_value(
            "head_activation movable_spans masked_lm shifted_logits mask_token eos_tokens"
        ),
    },
    LayerAttention: _any_value("scale window frequencies slopes gain"),
    AttentionKind: _any_value("scale causal window frequencies slopes gain"),
    Weights: {
        **_any_value("layers final_norm"),
        # Python applies these on either path.
        **_any_value("embedding position_embedding embedding_norm head_dense head_norm head"),
    },
    Layer: {
        **_any_value("attention_norm query_norm key_norm mlp_norm"),
        **_any_value("attention_post_norm mlp_post_norm mixture"),
        **dict.fromkeys(("qkv", "out", "up", "down"), _absent_or_native),
    },
    Mixture: {
        **_any_value("experts bias"),
        "router": _absent_or_native,
        **dict.fromkeys(("up", "down"), lambda grouped: grouped.structs is not None),
    },
    Experts: _any_value(
        "count chosen size layers shared_size sigmoid renormalized scale groups chosen_groups"
    ),
    Norm: _any_value("weight bias eps rms"),
}
_INPUTS = _any_value("tokens positions slots plan outputs output_plan depth observer")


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
