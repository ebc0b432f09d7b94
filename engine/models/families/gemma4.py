"""Gemma 4's text model, whose local and global layers have heads of their own sizes."""

import math
from dataclasses import replace
from typing import Any

from affix.engine.errors import ModelError
from affix.engine.models.families import llama, names
from affix.engine.models.families.positions import read_rope
from affix.engine.models.families.reading import (
    MakeSpec,
    RawConfig,
    activation_of,
    require,
    text_settings,
    typed_config,
)
from affix.engine.models.spec import CanvasSpec, Experts, LayerAttention, ModelSpec
from affix.kvstore.shapes import BorrowedKV, LayerKV, WindowKV

_SIZES_BY_LAYER = {"head_dim", "num_key_value_heads"}
_DENOISING = {
    "max_denoising_steps": ("steps", int, 1),
    "t_max": ("t_max", float, 0),
    "t_min": ("t_min", float, 0),
    "entropy_bound": ("entropy_bound", float, 0),
    "stability_threshold": ("stability", int, 0),
    "confidence_threshold": ("confidence", float, 0),
}


def gemma4(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    text = text_settings(settings)
    require(text, use_bidirectional_attention="vision")
    for own in (text.get("per_layer_config") or {}).values():
        if other := own.keys() - _SIZES_BY_LAYER:
            raise ModelError(f"{min(other)} in its per_layer_config is not supported")
    config = typed_config("gemma4_text", text)
    if (
        config.hidden_size_per_layer_input
        and config.vocab_size_per_layer_input != config.vocab_size
    ):
        raise ModelError("a vocab_size_per_layer_input other than vocab_size is not supported")
    kinds, layers = config.layer_types, range(config.num_hidden_layers)
    borrowing = layers[len(layers) - config.num_kv_shared_layers :]
    lenders = {kinds[index]: index for index in layers if index not in borrowing}
    sized = {kind: config.per_layer_config[kind] for kind in set(kinds)}
    ropes = {kind: read_rope(own, own.head_dim, kind) for kind, own in sized.items()}

    def attention(index: int) -> LayerAttention:
        kind, own = kinds[index], sized[kinds[index]]
        window = config.sliding_window if kind == "sliding_attention" else None
        stored = (WindowKV if window else LayerKV)(own.num_key_value_heads, own.head_dim, window)
        cache = BorrowedKV(lenders[kind]) if index in borrowing else stored
        # Its scores aren't divided by the root of the head's size.
        scale = ropes[kind].scale * own.head_dim**0.5
        return replace(ropes[kind].attention(window), scale=scale, cache=cache)

    unused = rf"layers\.({'|'.join(map(str, borrowing))})\.self_attn\.[kv]_"
    full = frozenset(index for index in layers if kinds[index] == "full_attention")
    return make(
        **llama.sizes_of(sized[kinds[0]]),
        names=replace(names.GEMMA4, unused=unused),
        max_positions=min(rope.max_positions for rope in ropes.values()),
        attention=tuple(map(attention, layers)),
        movable_spans=all(rope.static for rope in ropes.values()),
        experts=_experts(config) if config.enable_moe_block else None,
        keys_as_values=full if config.attention_k_eq_v else frozenset(),
        doubled_mlps=frozenset(borrowing if config.use_double_wide_mlp else ()),
        layer_embedding_size=config.hidden_size_per_layer_input,
        value_norm=True,
        activation=activation_of(config.hidden_activation),
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        overflows_float16=True,
        biased=llama.biases(config.attention_bias),
    )


def diffusion_gemma(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    """Gemma 4 with experts. Its prompt's and its canvas's passes have the same matrices."""
    require(text := text_settings(settings), tie_word_embeddings=True)
    fixed = {"enable_moe_block": True, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
    require(text, num_kv_shared_layers=0, **fixed)
    spec = gemma4({"final_logit_softcapping": 30.0, **text, **fixed}, make)
    canvas = CanvasSpec(length=settings.get("canvas_length") or 256)
    return replace(spec, names=names.DIFFUSION_GEMMA, canvas=canvas)


def denoising(canvas: CanvasSpec, generation: RawConfig) -> CanvasSpec:
    """With what generation_config.json recommends."""
    sampler = generation.get("sampler_config") or {}
    require(sampler, _cls_name="EntropyBoundSamplerConfig")
    given = {**generation, **sampler}
    for key, (name, kind, least) in _DENOISING.items():
        if (value := given.get(key)) is None:
            continue
        if type(value) not in (int, kind) or not least <= value < math.inf:
            raise ModelError(f"{key}={value!r} in its generation_config.json is not supported")
        canvas = replace(canvas, **{name: value})
    return canvas


def _experts(config: Any) -> Experts:
    return Experts(
        count=config.num_experts,
        chosen=config.top_k_experts,
        size=config.moe_intermediate_size,
        layers=frozenset(range(config.num_hidden_layers)),
        shared_size=config.intermediate_size,
    )
