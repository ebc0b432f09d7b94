"""The diffusion families. Most are causal networks under another mask."""

from dataclasses import replace
from functools import partial
from typing import Any

from affix.engine.errors import ModelError
from affix.engine.models.families import names
from affix.engine.models.families.llama import llama_like, qwen2, qwen3, qwen3_moe
from affix.engine.models.families.positions import read_rope
from affix.engine.models.families.reading import (
    MakeSpec,
    RawConfig,
    activation_of,
    chosen,
    require,
    typed_config,
)
from affix.engine.models.spec import Experts, ModelSpec
from affix.engine.models.tensor_names import TensorNames

# Their published code has these, and their configs may not. LLaDA-MoE and LLaDA2 share a tokenizer.
_LING_MASK = 156895
_SDAR_MASK = 151669
_LLAMA_SETTINGS = (
    "hidden_size", "hidden_act", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "vocab_size", "max_position_embeddings", "rms_norm_eps",
    "tie_word_embeddings", "rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor",
)  # fmt: skip


def dream(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    require(settings, use_sliding_window=False, use_mrope=False)
    make = partial(make, diffusion=True, shifted_logits=True, mask_token=settings["mask_token_id"])
    return replace(qwen2(settings, make), request_defaults={"temperature": 0})


def llada(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    require(settings, block_type="llama", block_group_size=1, layer_norm_type="rms", rope=True)
    require(settings, alibi=False, attention_layer_norm=False, input_emb_norm=False)
    require(settings, include_bias=False, include_qkv_bias=False, bias_for_layer_norm=False)
    require(settings, scale_logits=False, multi_query_attention=False, activation_type="silu")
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
    return llama_like(typed_config("llama", as_llama), make, names.LLADA)


def llada_moe(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    require(settings, shared_expert_intermediate_size=None, clip_qkv=None, attention_bias=False)
    require(settings, moe_router_score_function="softmax", moe_router_enable_expert_bias=False)
    require(settings, routed_scaling_factor=1)
    layers = settings["num_hidden_layers"]
    sparse = settings.get("moe_layer_freq") or [1] * layers
    experts = Experts(
        count=settings["num_experts"],
        chosen=settings["num_experts_per_tok"],
        size=settings["expert_intermediate_size"],
        layers=frozenset(index for index in range(layers) if sparse[index]),
        renormalized=bool(settings.get("norm_topk_prob")),
    )
    dense = {"intermediate_size": settings.get("dense_intermediate_size") or experts.size}
    tensors = _with_head_norms(names.QWEN3_MOE, settings.get("qk_layernorm"))
    make = partial(make, diffusion=True, mask_token=settings.get("mask_token_id") or _LING_MASK)
    return llama_like(_as_llama({**settings, **dense}), make, tensors, experts=experts)


def llada2(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    require(settings, score_function="sigmoid", norm_topk_prob=True, use_sliding_window=False)
    require(settings, expert_capacity=None, _moe_implementation="eager")
    size, chosen_experts = settings["moe_intermediate_size"], settings["num_experts_per_tok"]
    experts = Experts(
        count=settings["num_experts"],
        chosen=chosen_experts,
        size=size,
        layers=frozenset(range(settings["first_k_dense_replace"], settings["num_hidden_layers"])),
        shared_size=size * (settings.get("num_shared_experts") or 0),
        sigmoid=True,
        renormalized=chosen_experts > 1,
        scale=settings["routed_scaling_factor"],
        groups=settings["n_group"],
        chosen_groups=settings["topk_group"],
    )
    return llama_like(
        _as_llama(settings),
        _block_causal(settings, make, block=32, mask=_LING_MASK),
        _with_head_norms(names.LLADA2, settings.get("use_qk_norm", True)),
        partial_rope=True,
        experts=experts,
        biased=chosen(qkv=settings.get("use_qkv_bias"), out=settings.get("use_bias")),
        request_defaults={"temperature": 0, "confidence_threshold": 0.95},
    )


def sdar(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    require(settings, use_sliding_window=False)
    network = qwen3_moe if settings.get("num_experts") else qwen3
    return network(settings, _block_causal(settings, make, block=4, mask=_SDAR_MASK))


def modernbert(settings: RawConfig, make: MakeSpec) -> ModelSpec:
    config = typed_config("modernbert", settings)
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
        activation=activation_of(config.hidden_activation),
        head_activation=activation_of(config.classifier_activation),
        tied_head=config.tie_word_embeddings,
        biased=chosen(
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


def _as_llama(settings: RawConfig) -> Any:
    given = {name: settings[name] for name in _LLAMA_SETTINGS if settings.get(name) is not None}
    return typed_config("llama", given)


def _with_head_norms(tensors: TensorNames, present: object) -> TensorNames:
    return tensors if present else replace(tensors, query_norm=None, key_norm=None)


def _block_causal(settings: RawConfig, make: MakeSpec, block: int, mask: int) -> MakeSpec:
    block = settings.get("block_size") or block
    if not isinstance(block, int) or block < 2:
        raise ModelError(f"block_size={block!r} in its config must be a whole number from 2")
    mask = settings.get("mask_token_id") or mask
    return partial(make, diffusion=True, causal_block=block, mask_token=mask)
