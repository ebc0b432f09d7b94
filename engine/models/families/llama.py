"""Llama, and the causal families that vary it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from affix.engine.models.families import names
from affix.engine.models.families.positions import Rope, read_rope
from affix.engine.models.families.reading import (
    MakeSpec,
    RawConfig,
    activation_of,
    chosen,
    require,
    typed_config,
)
from affix.engine.models.spec import Experts, LayerAttention, LongContext, ModelSpec
from affix.engine.models.tensor_names import TensorNames
from affix.kvstore.shapes import WindowKV


def llama(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = typed_config("llama", settings)
    return llama_like(config, make, biased=biases(config.attention_bias, config.mlp_bias))


def mistral(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = typed_config("mistral", settings)
    return llama_like(config, make, windows=windows_of(config))


def mixtral(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = typed_config("mixtral", settings)
    experts = experts_in_every_layer(config)
    return llama_like(config, make, names.MIXTRAL, windows_of(config), experts=experts)


def qwen2(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = typed_config("qwen2", settings)
    return llama_like(config, make, windows=windows_of(config), biased=chosen(qkv=True))


def qwen3(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = typed_config("qwen3", settings)
    biased = biases(config.attention_bias)
    return llama_like(config, make, names.QWEN3, windows_of(config), biased=biased)


def qwen3_moe(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = typed_config("qwen3_moe", settings)
    biased, experts = biases(config.attention_bias), qwen_experts(config)
    return llama_like(
        config, make, names.QWEN3_MOE, windows_of(config), biased=biased, experts=experts
    )


def granite(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = typed_config("granite", settings)
    biased = biases(config.attention_bias, config.mlp_bias)
    return with_multipliers(llama_like(config, make, biased=biased), config)


def granite_moe(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = typed_config("granitemoe", settings)
    biased, experts = biases(config.attention_bias), experts_in_every_layer(config)
    spec = llama_like(config, make, names.GRANITE_MOE, biased=biased, experts=experts)
    return with_multipliers(spec, config)


def phi3(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = typed_config("phi3", settings)
    return llama_like(config, make, names.PHI3, windows_of(config), partial_rope=True)


def smollm3(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = typed_config("smollm3", settings)
    biased = biases(config.attention_bias, config.mlp_bias)
    spec = llama_like(config, make, windows=windows_of(config), biased=biased)
    # Despite its name, the list has a 1 for each layer that does have RoPE.
    attention = (
        layer if config.no_rope_layers[index] else LayerAttention(spec.head_dim**-0.5, layer.window)
        for index, layer in enumerate(spec.attention)
    )
    return replace(spec, attention=tuple(attention), long_context=None)


def gpt_oss(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    require(settings, swiglu_limit=7, swiglu_alpha=1.702)
    config = typed_config("gpt_oss", settings)
    biased = biases(config.attention_bias, mlp=True) | {"router"}
    experts = experts_in_every_layer(config)
    spec = llama_like(config, make, names.GPT_OSS, windows_of(config), experts=experts)
    attention = (
        replace(own, cache=WindowKV(spec.kv_heads, spec.head_dim, own.window))
        if own.window
        else own
        for own in spec.attention
    )
    return replace(
        spec,
        attention=tuple(attention),
        long_context=None,
        biased=biased,
        activation="clamped_swiglu",
        overflows_float16=True,
    )


def gemma3(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    """The text model, alone or within a multimodal one."""
    text = settings.get("text_config") or settings
    require(text, attn_logit_softcapping=None, final_logit_softcapping=None)
    require(text, use_bidirectional_attention=False)
    config = typed_config("gemma3_text", text)
    ropes = {kind: read_rope(config, config.head_dim, kind) for kind in set(config.layer_types)}
    layers = zip(config.layer_types, windows_of(config), strict=True)
    rescale = (config.head_dim / config.query_pre_attn_scalar) ** 0.5
    return make(
        **sizes_of(config),
        names=names.GEMMA3,
        max_positions=min(rope.max_positions for rope in ropes.values()),
        attention=tuple(
            replace(ropes[kind].attention(window), scale=ropes[kind].scale * rescale)
            for kind, window in layers
        ),
        movable_spans=all(rope.static for rope in ropes.values()),
        norm_offset=1.0,
        activation=activation_of(config.hidden_activation),
        embedding_scale=config.hidden_size**0.5,
        overflows_float16=True,
        biased=biases(config.attention_bias),
    )


def llama_like(
    config: Any,
    make: MakeSpec,
    tensors: TensorNames = names.LLAMA,
    windows: Sequence[int | None] | None = None,
    *,
    partial_rope: bool = False,
    **fields: object,
) -> ModelSpec:
    """`fields` are the spec's own, for what sets a family apart."""
    sizes = sizes_of(config)
    short, long = (
        read_rope(config, sizes["head_dim"], may_be_partial=partial_rope, long=long)
        for long in (False, True)
    )

    def layers(rope: Rope) -> tuple[LayerAttention, ...]:
        return tuple(map(rope.attention, windows or [None] * config.num_hidden_layers))

    return make(
        **sizes,
        names=tensors,
        max_positions=short.max_positions,
        attention=layers(short),
        long_context=None if long == short else LongContext(long.max_positions, layers(long)),
        rotated_dims=short.rotated_dims,
        movable_spans=short.static,
        activation=activation_of(config.hidden_act),
        **fields,
    )


def sizes_of(config: Any) -> dict[str, Any]:
    heads = config.num_attention_heads
    return {
        "hidden_size": config.hidden_size,
        "heads": heads,
        "kv_heads": config.num_key_value_heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "mlp_size": getattr(config, "intermediate_size", 0),
        "vocab_size": config.vocab_size,
        "norm_eps": config.rms_norm_eps,
        "tied_head": config.tie_word_embeddings,
    }


def windows_of(config: Any) -> list[int | None]:
    """Without a list of types, every layer has the window, if there is one."""
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]


def biases(attention: bool, mlp: bool = False) -> frozenset[str]:
    return chosen(qkv=attention, out=attention, mlp=mlp)


def experts_in_every_layer(config: Any) -> Experts:
    return Experts(
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        size=config.intermediate_size,
        layers=frozenset(range(config.num_hidden_layers)),
    )


def qwen_experts(config: Any) -> Experts:
    step = getattr(config, "decoder_sparse_step", 1)
    sparse = frozenset(range(step - 1, config.num_hidden_layers, step))
    return Experts(
        count=config.num_experts,
        chosen=config.num_experts_per_tok,
        size=config.moe_intermediate_size,
        layers=sparse.difference(getattr(config, "mlp_only_layers", ())),
        renormalized=getattr(config, "norm_topk_prob", True),
    )


def with_multipliers(spec: ModelSpec, config: Any) -> ModelSpec:
    # A layer's scale may hold RoPE's factor too.
    rescale = config.attention_multiplier * spec.head_dim**0.5
    return replace(
        spec,
        attention=tuple(replace(layer, scale=layer.scale * rescale) for layer in spec.attention),
        long_context=None,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
