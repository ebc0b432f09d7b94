"""From a GGUF architecture's metadata to its family's config.json. Keys lack their prefix."""

from collections.abc import Callable, Mapping
from typing import Any

from affix.engine.errors import ModelError

Metadata = Mapping[str, Any]
Shapes = Mapping[str, list[int]]

# What each architecture's config calls its number of experts.
_EXPERT_COUNTS = {
    **dict.fromkeys(("llama", "granitemoe", "granitehybrid", "gpt-oss"), "num_local_experts"),
    **dict.fromkeys(("qwen3moe", "qwen3next", "qwen35moe", "gemma4"), "num_experts"),
    "deepseek2": "n_routed_experts",
}
_UNSHARED = ("llama", "granitemoe", "qwen3moe")
_YARN = {name: name for name in ("beta_fast", "beta_slow", "truncate")}
_YARN["attn_factor"] = "attention_factor"
_REFUSED = {
    "prism.hadamard.version": "a rotation of its weights",
    "attention.temperature_scale": "attention that sharpens with position",
}
_SIGMOID = 2
_GEMMA_27B_LAYERS = 62


def check_architecture(name: object) -> None:
    if not isinstance(name, str) or name not in _ARCHITECTURES:
        raise ModelError(
            f"the GGUF architecture {name!r} is not supported, only {', '.join(_ARCHITECTURES)}"
        )


def config_of(architecture: str, own: Metadata, tensors: Shapes) -> dict[str, Any]:
    for key, what in _REFUSED.items():
        if own.get(key):
            raise ModelError(f"{what} ({key}) is not supported")
    if not own.get("attention.causal", True):
        raise ModelError("it is an encoder, whose attention isn't causal")
    heads = int(own["attention.head_count"])
    head_dim = own.get("attention.key_length") or own["embedding_length"] // heads
    rope = _rope(own)
    if (rotated := own.get("rope.dimension_count", head_dim)) != head_dim:
        rope["partial_rotary_factor"] = rotated / head_dim
    model_type, finish = _ARCHITECTURES[architecture]
    config = {
        "model_type": model_type,
        "hidden_size": own["embedding_length"],
        "intermediate_size": own.get("feed_forward_length"),
        # The last may predict further tokens, for drafts.
        "num_hidden_layers": own["block_count"] - own.get("nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": max(_by_layer(own, "attention.head_count_kv", heads)),
        "head_dim": head_dim,
        "max_position_embeddings": own["context_length"],
        "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith(".attn_output.bias") for name in tensors),
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "pad_token_id": None,
    }
    if own.get("expert_count"):
        config |= _experts(architecture, own, tensors)
    config |= finish(own, config, tensors) if finish else {}
    if config["intermediate_size"] is None:
        raise KeyError("feed_forward_length")
    return config


def _by_layer(own: Metadata, key: str, default: object = None) -> list[Any]:
    """A file gives one value for all layers, or a list."""
    value = own[key] if default is None else own.get(key, default)
    return value if isinstance(value, list) else [value] * own["block_count"]


def _rope(own: Metadata) -> dict[str, Any]:
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear")
    kind = own.get("rope.scaling.type", "linear")
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10000.0)}
    if factor and kind != "none":
        rope |= {"rope_type": kind, "factor": factor}
    if rope["rope_type"] == "yarn":
        original = own.get("rope.scaling.original_context_length", own["context_length"])
        rope["original_max_position_embeddings"] = original
        given = {name: own.get(f"rope.scaling.yarn_{key}") for key, name in _YARN.items()}
        rope |= {name: value for name, value in given.items() if value is not None}
    return rope


def _experts(architecture: str, own: Metadata, tensors: Shapes) -> dict[str, Any]:
    last = f"blk.{own['block_count'] - 1}"
    stacked, shared = (f"{last}.ffn_down_{kind}.weight" in tensors for kind in ("exps", "shexp"))
    if architecture not in _EXPERT_COUNTS or not stacked or (shared and architecture in _UNSHARED):
        raise ModelError("mixtures of experts that are stored in this way are not supported")
    config = {
        "num_experts_per_tok": own["expert_used_count"],
        **({"model_type": "mixtral"} if architecture == "llama" else {}),
        (count := _EXPERT_COUNTS[architecture]): own["expert_count"],
    }
    if count != "num_local_experts":
        config["moe_intermediate_size"] = own["expert_feed_forward_length"]
        config["norm_topk_prob"] = True
    return config


def _granite(own: Metadata, config: Metadata, tensors: Shapes) -> dict[str, Any]:
    return {
        "attention_multiplier": own.get("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": own.get("embedding_scale") or 1.0,
        "residual_multiplier": own.get("residual_scale") or 1.0,
        "logits_scaling": own["logit_scale"],
    }


def _granite_hybrid(own: Metadata, config: Metadata, tensors: Shapes) -> dict[str, Any]:
    attends = _by_layer(own, "attention.head_count_kv")
    mlp = tensors.get("blk.0.ffn_down_shexp.weight") or tensors["blk.0.ffn_down.weight"]
    return _granite(own, config, tensors) | {
        "layer_types": ["full_attention" if each else "linear_attention" for each in attends],
        "position_embedding_type": "rope" if own.get("rope.scaling.finetuned", True) else "nope",
        "num_local_experts": own.get("expert_count", 0),
        "num_experts_per_tok": own.get("expert_used_count", 0),
        "shared_intermediate_size": mlp[1],
        "mamba_n_heads": own["ssm.time_step_rank"],
        "mamba_n_groups": own["ssm.group_count"],
        "mamba_d_state": own["ssm.state_size"],
        "mamba_d_conv": own["ssm.conv_kernel"],
        "mamba_expand": own["ssm.inner_size"] // config["hidden_size"],
        "mamba_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in tensors),
    }


def _qwen_hybrid(own: Metadata, config: Metadata, tensors: Shapes) -> dict[str, Any]:
    recurs = (f"blk.{index}.ssm_a" in tensors for index in range(config["num_hidden_layers"]))
    hybrid = {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurs],
        "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"],
        "linear_conv_kernel_dim": own["ssm.conv_kernel"],
        "linear_num_key_heads": own["ssm.group_count"],
        "linear_key_head_dim": own["ssm.state_size"],
        "linear_num_value_heads": own["ssm.time_step_rank"],
        "linear_value_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
    }
    if own.get("expert_count"):
        shared = tensors["blk.0.ffn_down_shexp.weight"][1]
        hybrid |= dict.fromkeys(("shared_expert_intermediate_size", "intermediate_size"), shared)
    return hybrid


def _gpt_oss(own: Metadata, config: Metadata, tensors: Shapes) -> dict[str, Any]:
    rope = config["rope_parameters"]
    return {
        "intermediate_size": own["expert_feed_forward_length"],
        "layer_types": _window_types(own, 2),
        "sliding_window": own["attention.sliding_window"],
        # The published files don't say.
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


def _deepseek(own: Metadata, config: Metadata, tensors: Shapes) -> dict[str, Any]:
    """GLM-4.7-Flash too, whose files may not name their router's function."""
    steered = f"blk.{config['num_hidden_layers'] - 1}.exp_probs_b.bias" in tensors
    if not steered or own.get("expert_gating_func", _SIGMOID) != _SIGMOID:
        raise ModelError("of the architecture deepseek2, only DeepSeek-V3's router is supported")
    # Early files have no `_mla` sizes, and those in their place.
    key, value = (
        own.get(f"attention.{kind}_length_mla") or own[f"attention.{kind}_length"]
        for kind in ("key", "value")
    )
    rope, rotated = _rope(own), own["rope.dimension_count"]
    if tenth := own.get("rope.scaling.yarn_log_multiplier"):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * tenth, 6))
    return {
        "num_key_value_heads": config["num_attention_heads"],
        "head_dim": rotated,
        "rope_parameters": rope,
        "q_lora_rank": own.get("attention.q_lora_rank") or None,
        "kv_lora_rank": own["attention.kv_lora_rank"],
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key - rotated,
        "v_head_dim": value,
        "first_k_dense_replace": own.get("leading_dense_block_count", 0),
        "n_shared_experts": own["expert_shared_count"],
        "n_group": own.get("expert_group_count") or 1,
        "topk_group": own.get("expert_group_used_count") or 1,
        "routed_scaling_factor": own.get("expert_weights_scale") or 1.0,
        "norm_topk_prob": own.get("expert_weights_norm", False),
    }


def _window_types(own: Metadata, period: int) -> list[str]:
    """Unless the file says otherwise, the last layer of each `period` has no window."""
    slides = own.get("attention.sliding_window_pattern", period)
    if not own.get("attention.sliding_window"):
        slides = 1
    if isinstance(slides, int):
        slides = [(index + 1) % slides for index in range(own["block_count"])]
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _gemma(own: Metadata, config: Metadata) -> dict[str, Any]:
    local = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 10000.0)}
    return {
        "layer_types": _window_types(own, 6),
        "sliding_window": own.get("attention.sliding_window"),
        "rope_parameters": {
            "sliding_attention": local,
            "full_attention": config["rope_parameters"],
        },
    }


def _gemma3(own: Metadata, config: Metadata, tensors: Shapes) -> dict[str, Any]:
    """A file leaves out what llama.cpp knows of the published sizes."""
    by_width = config["hidden_size"] // config["num_attention_heads"]
    scalar = by_width if own["block_count"] == _GEMMA_27B_LAYERS else config["head_dim"]
    return _gemma(own, config) | {
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": own.get("final_logit_softcapping") or None,
    }


def _gemma4(own: Metadata, config: Metadata, tensors: Shapes) -> dict[str, Any]:
    """Which pairs the layers without a window turn is a tensor, and applied with the weights."""
    common = _gemma(own, config)
    local, whole = map(common["layer_types"].index, ("sliding_attention", "full_attention"))
    kv_heads, widths = (
        _by_layer(own, key) for key in ("attention.head_count_kv", "feed_forward_length")
    )
    return common | {
        "final_logit_softcapping": own.get("final_logit_softcapping") or None,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "head_dim": own["attention.key_length_swa"],
        "global_head_dim": own["attention.key_length"],
        "num_key_value_heads": kv_heads[local],
        "num_global_key_value_heads": kv_heads[whole],
        "attention_k_eq_v": f"blk.{whole}.attn_k.weight" in tensors
        and f"blk.{whole}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": own.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": own.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": tensors.get("per_layer_token_embd.weight", [0])[0],
        "enable_moe_block": bool(own.get("expert_count")),
        "top_k_experts": own.get("expert_used_count"),
    }


def _phi(own: Metadata, config: Metadata, tensors: Shapes) -> dict[str, Any]:
    rope = config["rope_parameters"]
    original = own.get("rope.scaling.original_context_length", own["context_length"])
    if factors := tensors.get("rope_factors_long.weight"):
        # They are tensors, which are applied with the weights.
        rope = {
            **rope,
            **{name: [1.0] * factors[0] for name in ("short_factor", "long_factor")},
            "rope_type": "longrope",
            "attention_factor": own["rope.scaling.attn_factor"],
        }
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": original,
        "sliding_window": own.get("attention.sliding_window") or None,
    }


# Each one's model type, and what adds the settings of its family.
_ARCHITECTURES: dict[str, tuple[str, Callable[[Metadata, Metadata, Shapes], Metadata] | None]] = {
    "llama": ("llama", None),
    "qwen2": ("qwen2", None),
    "qwen3": ("qwen3", None),
    "qwen3moe": ("qwen3_moe", None),
    "qwen3next": ("qwen3_next", _qwen_hybrid),
    "qwen35": ("qwen3_5_text", _qwen_hybrid),
    "qwen35moe": ("qwen3_5_moe_text", _qwen_hybrid),
    "granite": ("granite", _granite),
    "granitemoe": ("granitemoe", _granite),
    "granitehybrid": ("granitemoehybrid", _granite_hybrid),
    "gemma3": ("gemma3_text", _gemma3),
    "gemma4": ("gemma4_text", _gemma4),
    "gpt-oss": ("gpt_oss", _gpt_oss),
    "deepseek2": ("deepseek_v3", _deepseek),
    "phi3": ("phi3", _phi),
    "smollm3": ("smollm3", None),
}
