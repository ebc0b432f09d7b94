"""The causal families with LayerNorm and no gate: Falcon, MPT and GPT-2."""

from dataclasses import replace

from affix.engine.models.families import names
from affix.engine.models.families.positions import alibi_slopes, read_rope
from affix.engine.models.families.reading import (
    MakeSpec,
    RawConfig,
    activation_of,
    chosen,
    require,
    typed_config,
)
from affix.engine.models.spec import LayerAttention, ModelSpec


def falcon(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = typed_config("falcon", settings)
    heads, modern = config.num_attention_heads, config.new_decoder_architecture
    limit, static = config.max_position_embeddings, True
    if config.alibi:
        # Falcon scales the sum of scores and bias.
        scale = config.head_dim**-0.5
        attention = LayerAttention(scale, slopes=alibi_slopes(heads, scale=scale))
    else:
        rope = read_rope(config, config.head_dim)
        attention, limit, static = rope.attention(), rope.max_positions, rope.static
    tensors = names.FALCON
    if modern and config.num_ln_in_parallel_attn != 1:
        tensors = replace(tensors, attention_norm="ln_attn", mlp_norm="ln_mlp")
    elif config.parallel_attn:
        tensors = replace(tensors, mlp_norm=None)
    return make(
        names=tensors,
        hidden_size=config.hidden_size,
        heads=heads,
        kv_heads=config.num_kv_heads if modern else 1 if config.multi_query else heads,
        head_dim=config.head_dim,
        mlp_size=config.ffn_hidden_size,
        vocab_size=config.vocab_size,
        max_positions=limit,
        attention=(attention,) * config.num_hidden_layers,
        movable_spans=static,
        norm_eps=config.layer_norm_epsilon,
        rms_norm=False,
        activation=activation_of(config.activation),
        gated=False,
        parallel_mlp=bool(modern or config.parallel_attn),
        tied_head=config.tie_word_embeddings,
        biased=chosen(norm=True, qkv=config.bias, out=config.bias, mlp=config.bias),
    )


def mpt(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    # Read apart, because transformers rejects values that published files have here.
    options = settings.get("attn_config") or {}
    require(options, alibi=True, attn_type="multihead_attention", prefix_lm=False, qk_ln=False)
    require(settings, no_bias=True, logit_scale=None)
    config = typed_config("mpt", {**settings, "attn_config": None})
    head_dim = config.d_model // config.n_heads
    attention = LayerAttention(
        options.get("softmax_scale") or head_dim**-0.5,
        slopes=alibi_slopes(config.n_heads, options.get("alibi_bias_max", 8)),
    )
    return make(
        names=names.MPT,
        hidden_size=config.d_model,
        heads=config.n_heads,
        kv_heads=config.n_heads,
        head_dim=head_dim,
        mlp_size=config.expansion_ratio * config.d_model,
        vocab_size=config.vocab_size,
        max_positions=config.max_seq_len,
        attention=(attention,) * config.n_layers,
        norm_eps=config.layer_norm_epsilon,
        rms_norm=False,
        activation="gelu",
        gated=False,
        qkv_clip=options.get("clip_qkv"),
        tied_head=config.tie_word_embeddings,
    )


def gpt2(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    require(settings, add_cross_attention=False)
    config = typed_config("gpt2", settings)
    head_dim = config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    return make(
        names=names.GPT2,
        hidden_size=config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        mlp_size=config.n_inner or 4 * config.n_embd,
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        attention=tuple(
            LayerAttention(scale / (layer + 1) if config.scale_attn_by_inverse_layer_idx else scale)
            for layer in range(config.n_layer)
        ),
        norm_eps=config.layer_norm_epsilon,
        rms_norm=False,
        activation=activation_of(config.activation_function),
        gated=False,
        tied_head=config.tie_word_embeddings,
        biased=chosen(norm=True, qkv=True, out=True, mlp=True),
    )
