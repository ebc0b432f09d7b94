"""Each supported family's configuration, translated into a `ModelSpec`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import AutoConfig

from affix.engine.errors import ModelError
from affix.engine.models.families import names
from affix.engine.models.families.positions import alibi_slopes, read_rope
from affix.engine.models.spec import Activation, LayerAttention, ModelSpec

RawConfig = Mapping[str, Any]
MakeSpec = Callable[..., ModelSpec]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def describe(family: str, settings: RawConfig, make: MakeSpec) -> ModelSpec:
    """`settings` is the content of config.json. `make` supplies the fields that it doesn't hold."""
    special = {
        "llada": _llada,
        "dream": _dream,
        "modernbert": _modernbert,
        "falcon": _falcon,
        "mpt": _mpt,
        "gpt2": _gpt2,
    }
    if family in special:
        return special[family](settings, make)
    return _llama_like(_config(family, settings), make)


def _llama_like(config: Any, make: MakeSpec) -> ModelSpec:
    family = config.model_type
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = read_rope(config, head_dim)
    if family != "llama" and getattr(config, "layer_types", None):
        sliding = [kind == "sliding_attention" for kind in config.layer_types]
    else:
        sliding = [family == "mistral"] * config.num_hidden_layers
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    return make(
        names=names.QWEN3 if family == "qwen3" else names.LLAMA,
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        mlp_size=config.intermediate_size,
        vocab_size=config.vocab_size,
        max_positions=rope.max_positions,
        attention=tuple(rope.attention(config.sliding_window if on else None) for on in sliding),
        movable_spans=rope.static,
        norm_eps=config.rms_norm_eps,
        activation=_activation(config.hidden_act),
        tied_head=config.tie_word_embeddings,
        biased=_chosen(
            qkv=attention_bias or family == "qwen2",
            out=attention_bias,
            mlp=family == "llama" and config.mlp_bias,
        ),
    )


def _dream(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    _require(settings, use_sliding_window=False, use_mrope=False)
    make = partial(make, diffusion=True, shifted_logits=True, mask_token=settings["mask_token_id"])
    return _llama_like(_config("qwen2", settings), make)


def _llada(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    _require(settings, block_type="llama", block_group_size=1, layer_norm_type="rms", rope=True)
    _require(settings, alibi=False, attention_layer_norm=False, input_emb_norm=False)
    _require(settings, include_bias=False, include_qkv_bias=False, bias_for_layer_norm=False)
    _require(settings, scale_logits=False, multi_query_attention=False, activation_type="silu")
    as_llama = {
        "hidden_size": settings["d_model"],
        "num_hidden_layers": settings["n_layers"],
        "num_attention_heads": settings["n_heads"],
        "num_key_value_heads": settings.get("n_kv_heads"),
        "intermediate_size": settings["mlp_hidden_size"],
        "vocab_size": settings.get("embedding_size") or settings["vocab_size"],
        "max_position_embeddings": settings["max_sequence_length"],
        "rms_norm_eps": settings["rms_norm_eps"],
        "rope_theta": settings["rope_theta"],
        "tie_word_embeddings": settings["weight_tying"],
    }
    make = partial(make, diffusion=True, mask_token=settings["mask_token_id"])
    return replace(_llama_like(_config("llama", as_llama), make), names=names.LLADA)


def _modernbert(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = _config("modernbert", settings)
    head_dim = config.hidden_size // config.num_attention_heads
    ropes = {kind: read_rope(config, head_dim, kind) for kind in set(config.layer_types)}
    windows = {"sliding_attention": config.local_attention // 2 + 1, "full_attention": None}
    return make(
        names=names.MODERNBERT,
        hidden_size=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_attention_heads,
        head_dim=head_dim,
        mlp_size=config.intermediate_size,
        vocab_size=config.vocab_size,
        max_positions=min(rope.max_positions for rope in ropes.values()),
        attention=tuple(ropes[kind].attention(windows[kind]) for kind in config.layer_types),
        movable_spans=all(rope.static for rope in ropes.values()),
        norm_eps=config.norm_eps,
        rms_norm=False,
        activation=_activation(config.hidden_activation),
        head_activation=_activation(config.classifier_activation),
        tied_head=config.tie_word_embeddings,
        biased=_chosen(
            norm=config.norm_bias,
            qkv=config.attention_bias,
            out=config.attention_bias,
            mlp=config.mlp_bias,
            head_dense=config.classifier_bias,
            head=config.decoder_bias,
        ),
        diffusion=True,
        masked_lm=True,
    )


def _falcon(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = _config("falcon", settings)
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
        activation=_activation(config.activation),
        gated=False,
        parallel_mlp=bool(modern or config.parallel_attn),
        tied_head=config.tie_word_embeddings,
        biased=_chosen(norm=True, qkv=config.bias, out=config.bias, mlp=config.bias),
    )


def _mpt(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    # Read apart, because transformers rejects values that published files have here.
    options = settings.get("attn_config") or {}
    _require(options, alibi=True, attn_type="multihead_attention", prefix_lm=False, qk_ln=False)
    _require(settings, no_bias=True, logit_scale=None)
    config = _config("mpt", {**settings, "attn_config": None})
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


def _gpt2(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    _require(settings, add_cross_attention=False)
    config = _config("gpt2", settings)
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
        activation=_activation(config.activation_function),
        gated=False,
        tied_head=config.tie_word_embeddings,
        biased=_chosen(norm=True, qkv=True, out=True, mlp=True),
    )


def _config(model_type: str, settings: RawConfig) -> Any:
    """transformers' own class for the type, which fills in defaults and older spellings."""
    ours = ("model_type", "auto_map", "quantization_config")
    own = {key: value for key, value in settings.items() if key not in ours}
    return AutoConfig.for_model(model_type, **own)


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise ModelError(f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name]


def _require(settings: RawConfig, **expected: object) -> None:
    for key, value in expected.items():
        if settings.get(key) not in (None, value):
            raise ModelError(f"{key}={settings[key]!r} in its config is not supported")


def _chosen(**flags: bool | None) -> frozenset[str]:
    return frozenset(name for name, flag in flags.items() if flag)
