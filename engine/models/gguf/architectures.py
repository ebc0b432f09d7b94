"""From a GGUF architecture's metadata to its family's config.json. Keys lack their prefix."""

from collections.abc import Collection, Mapping
from typing import Any

from affix.engine.errors import ModelError

Metadata = Mapping[str, Any]

_MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "gemma3": "gemma3_text",
    "phi3": "phi3",
    "smollm3": "smollm3",
}
_GEMMA_27B_LAYERS = 62


def check_architecture(name: object) -> None:
    if not isinstance(name, str) or name not in _MODEL_TYPES:
        raise ModelError(
            f"the GGUF architecture {name!r} is not supported, only {', '.join(_MODEL_TYPES)}"
        )


def config_of(architecture: str, own: Metadata, tensors: Collection[str]) -> dict[str, Any]:
    heads = int(own["attention.head_count"])
    head_dim = own.get("attention.key_length") or own["embedding_length"] // heads
    rope = _rope(own)
    if (rotated := own.get("rope.dimension_count", head_dim)) != head_dim:
        rope["partial_rotary_factor"] = rotated / head_dim
    config = {
        "model_type": _MODEL_TYPES[architecture],
        "hidden_size": own["embedding_length"],
        "intermediate_size": own["feed_forward_length"],
        "num_hidden_layers": own["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": own["context_length"],
        "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
        "rope_parameters": rope,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "pad_token_id": None,
    }
    if own.get("expert_count"):
        config |= _experts(architecture, own, tensors)
    if architecture.startswith("granite"):
        config |= _granite(own, head_dim)
    elif architecture == "gemma3":
        config |= _gemma(own, config)
    elif architecture == "phi3":
        config |= _phi(own, rope, rotated // 2, "rope_factors_long.weight" in tensors)
    return config


def _rope(own: Metadata) -> dict[str, Any]:
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear")
    kind = own.get("rope.scaling.type", "linear")
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10000.0)}
    if factor and kind != "none":
        rope |= {"rope_type": kind, "factor": factor}
    if rope["rope_type"] == "yarn":
        original = own.get("rope.scaling.original_context_length", own["context_length"])
        rope["original_max_position_embeddings"] = original
    return rope


def _experts(architecture: str, own: Metadata, tensors: Collection[str]) -> dict[str, Any]:
    known = architecture in ("llama", "granitemoe", "qwen3moe")
    stacked, shared = (f"blk.0.ffn_up_{kind}.weight" in tensors for kind in ("exps", "shexp"))
    if shared or not (known and stacked):
        raise ModelError("mixtures of experts that are stored in this way are not supported")
    count, chosen = own["expert_count"], {"num_experts_per_tok": own["expert_used_count"]}
    if architecture != "qwen3moe":
        model_type = "mixtral" if architecture == "llama" else architecture
        return chosen | {"model_type": model_type, "num_local_experts": count}
    return chosen | {
        "num_experts": count,
        "moe_intermediate_size": own["expert_feed_forward_length"],
        "norm_topk_prob": True,
    }


def _granite(own: Metadata, head_dim: int) -> dict[str, Any]:
    return {
        "attention_multiplier": own.get("attention.scale") or head_dim**-0.5,
        "embedding_multiplier": own.get("embedding_scale") or 1.0,
        "residual_multiplier": own.get("residual_scale") or 1.0,
        "logits_scaling": own["logit_scale"],
    }


def _gemma(own: Metadata, config: Metadata) -> dict[str, Any]:
    """A file leaves out what llama.cpp knows of the published sizes."""
    layers, window = own["block_count"], own.get("attention.sliding_window")
    slides = own.get("attention.sliding_window_pattern", 6) if window else 1
    if isinstance(slides, int):
        slides = [(index + 1) % slides for index in range(layers)]
    local = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 10000.0)}
    by_width = config["hidden_size"] // config["num_attention_heads"]
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": window,
        "rope_parameters": {
            "sliding_attention": local,
            "full_attention": config["rope_parameters"],
        },
        "query_pre_attn_scalar": by_width if layers == _GEMMA_27B_LAYERS else config["head_dim"],
        "final_logit_softcapping": own.get("final_logit_softcapping") or None,
    }


def _phi(own: Metadata, rope: Metadata, pairs: int, has_factors: bool) -> dict[str, Any]:
    original = own.get("rope.scaling.original_context_length", own["context_length"])
    if has_factors:
        # They are tensors, which are applied with the weights.
        rope = {
            **rope,
            **{name: [1.0] * pairs for name in ("short_factor", "long_factor")},
            "rope_type": "longrope",
            "attention_factor": own["rope.scaling.attn_factor"],
        }
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": original,
        "sliding_window": own.get("attention.sliding_window") or None,
    }
