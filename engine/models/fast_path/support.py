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
from affix.engine.models.ops import Norm
from affix.engine.models.spec import LayerAttention, ModelSpec
from affix.engine.models.transformer import Model
from affix.engine.models.weights import Layer, Weights

Honoured = Mapping[str, Callable[[Any], bool]]


def _any_value(names: str) -> Honoured:
    return dict.fromkeys(names.split(), lambda value: True)


_SUPPORTED: Mapping[type, Honoured] = {
    ModelSpec: {
        **_any_value("hidden_size heads kv_heads head_dim mlp_size attention"),
        **_any_value("parallel_mlp qkv_clip"),
        # These reach the layers only through the norms, products and kinds that are checked below.
        **_any_value("names norm_eps rms_norm activation gated biased diffusion"),
        # These have no bearing on a layer.
        **_any_value("name folder commit family stored_dtype vocab_size max_positions tied_head"),
        **_any_value("quantization rounding"),
        **_any_value(
            "head_activation movable_spans masked_lm shifted_logits mask_token eos_tokens"
        ),
    },
    LayerAttention: _any_value("scale window frequencies slopes"),
    AttentionKind: _any_value("scale causal window frequencies slopes"),
    Weights: {
        **_any_value("layers final_norm"),
        # Python applies these on either path.
        **_any_value("embedding position_embedding embedding_norm head_dense head_norm head"),
    },
    Layer: {
        **_any_value("attention_norm query_norm key_norm mlp_norm"),
        **dict.fromkeys(("qkv", "out", "up", "down"), lambda linear: linear.struct is not None),
    },
    Norm: _any_value("weight bias eps rms"),
}
_INPUTS = _any_value("tokens positions slots plan outputs output_plan depth observer")


def unsupported(model: Model) -> list[str]:
    """The fields, like `Layer.up`, that keep a model off the fast path."""
    spec, weights = model.spec, model.weights
    found = [f"Inputs.{field.name}" for field in fields(Inputs) if field.name not in _INPUTS]
    parts = [spec, *spec.attention, *model.kinds, weights, weights.final_norm, *weights.layers]
    for layer in weights.layers:
        norms = (layer.attention_norm, layer.query_norm, layer.key_norm, layer.mlp_norm)
        parts += filter(None, norms)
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
