"""Tiny random checkpoints of each family, written by transformers as it writes real ones."""

import json
import tempfile
from functools import cache
from pathlib import Path

from support.stand_ins import PUBLISHED_AS_CODE, stand_in, write_as_published

FIXTURES = Path(__file__).parent.parent / "fixtures"
CAUSAL_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "falcon", "mpt", "gpt2")
RECENT_FAMILIES = (
    "granite",
    "granitemoe",
    "mixtral",
    "qwen3_moe",
    "gemma3_text",
    "phi3",
    "smollm3",
)
HYBRID_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "granitemoehybrid")
LATEST_FAMILIES = (*HYBRID_FAMILIES, "gemma4_text", "gpt_oss", "deepseek_v3", "glm4_moe_lite")
DIFFUSION_FAMILIES = ("llada", "dream", "modernbert")

CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role + '\n' + message.content }}<|im_end|>{{ '\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
# A byte's id is its value, and the control tokens follow from 256.
_CAUSAL_CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_MASKED_CONTROLS = ["[CLS]", "[SEP]", "[PAD]", "[MASK]"]

_CAUSAL = {"vocab_size": 259, "bos_token_id": 256, "eos_token_id": 258}
_SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "max_position_embeddings": 4096,
}
_LLAMA = {**_CAUSAL, **_SIZES, "num_key_value_heads": 2, "intermediate_size": 96}
_GRANITE = {
    **_LLAMA,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.125,
    "logits_scaling": 1.5,
}
_GEMMA = {
    **_LLAMA,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "sliding_window": 24,
    "head_dim": 32,
    "query_pre_attn_scalar": 48,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    },
    "tie_word_embeddings": False,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "image_size": 32}
_QWEN3_5 = {
    **_LLAMA,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
_QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
# As E2B, whose last layers borrow their KV.
_GEMMA4 = {
    **_LLAMA,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 259,
    "final_logit_softcapping": 30.0,
    "pad_token_id": 256,
    "tie_word_embeddings": False,
}
_GEMMA4_VISION = _VISION | {"num_hidden_layers": 1, "position_embedding_size": 16}
# Overrides that make it as 26B-A4B.
GEMMA4_EXPERTS = {
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
_LATENT = {
    **_LLAMA,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
_CONFIGS = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _QWEN_EXPERTS,
    "qwen3_next": _QWEN3_5 | _QWEN_EXPERTS | {"mlp_only_layers": [1]},
    "qwen3_5": {
        "text_config": _QWEN3_5,
        "vision_config": _QWEN_VISION,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe": {"text_config": _QWEN3_5 | _QWEN_EXPERTS, "vision_config": _QWEN_VISION},
    "granitemoehybrid": {
        **_GRANITE,
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "position_embedding_type": "nope",
        "intermediate_size": 32,
        "shared_intermediate_size": 64,
        "num_local_experts": 4,
        "mamba_n_heads": 4,
        "mamba_d_state": 16,
        "mamba_chunk_size": 32,
    },
    "gemma4_text": _GEMMA4,
    "gemma4": {
        "text_config": _GEMMA4 | {"tie_word_embeddings": True},
        "vision_config": _GEMMA4_VISION,
    },
    "diffusion_gemma": {
        "text_config": {
            **_LLAMA,
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 24,
            "head_dim": 16,
            "global_head_dim": 32,
            "num_global_key_value_heads": 1,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
        "vision_config": _GEMMA4_VISION | {"model_type": "gemma4_vision"},
        "canvas_length": 16,
    },
    "gpt_oss": {
        **_LLAMA,
        "head_dim": 16,
        "intermediate_size": 64,
        "sliding_window": 24,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "deepseek_v3": {
        **_LATENT,
        "first_k_dense_replace": 1,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "glm4_moe_lite": _LATENT,
    "granite": _GRANITE,
    "granitemoe": {**_GRANITE, "num_local_experts": 6, "num_experts_per_tok": 3},
    "mixtral": {**_LLAMA, "num_local_experts": 4},
    "qwen3_moe": {
        **_LLAMA,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
    "gemma3_text": _GEMMA,
    "gemma3": {
        "text_config": _GEMMA | {"tie_word_embeddings": True},
        "vision_config": _VISION | {"num_hidden_layers": 1},
        "mm_tokens_per_image": 4,
    },
    # As Phi-4-mini: three quarters of each head are turned.
    "phi3": {
        **_LLAMA,
        "pad_token_id": 256,
        "original_max_position_embeddings": 1024,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
        },
    },
    "smollm3": {
        **_LLAMA,
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "pad_token_id": 256,
        "tie_word_embeddings": False,
    },
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": 24},
    "qwen2": {**_LLAMA, "tie_word_embeddings": True},
    "qwen3": {**_LLAMA, "head_dim": 32},
    "falcon": {**_CAUSAL, **_SIZES},
    "mpt": {**_CAUSAL, "d_model": 96, "n_heads": 6, "n_layers": 2, "max_seq_len": 4096},
    "gpt2": {**_CAUSAL, "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 4096},
    "modernbert": {
        **_SIZES,
        "num_hidden_layers": 3,
        "global_attn_every_n_layers": 2,
        "intermediate_size": 96,
        "local_attention": 16,
        "vocab_size": 260,
        **dict.fromkeys(["bos_token_id", "cls_token_id"], 256),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], 257),
        "pad_token_id": 258,
    },
}


def tiny_model(family, **config_overrides):
    """The folder of a float32 model, made once per test session. Copy it before changing it.

    Causal models have a ChatML template. ModernBERT, like the real one, has none.
    """
    if family in ("llada", "dream"):
        assert not config_overrides, "these are fixtures"
        return FIXTURES / f"{family}-tiny"
    if family in PUBLISHED_AS_CODE:
        assert not config_overrides
        return _republished(family)
    return _build(family, json.dumps(config_overrides, sort_keys=True))


def reference_model(source):
    """transformers' own float32 model for a folder or hub name."""
    import torch
    from transformers import AutoConfig

    if (family := getattr(source, "name", "")) in PUBLISHED_AS_CODE:
        return stand_in(family)
    auto = _auto_class(AutoConfig.from_pretrained(source).model_type)
    return auto.from_pretrained(source, dtype=torch.float32).eval().requires_grad_(False)


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="affix-tiny-")


@cache
def _republished(family):
    folder = Path(_scratch().name) / family
    folder.mkdir()
    write_as_published(family, folder)
    _write_tokenizer(folder, masked=False)
    return folder


@cache
def _build(family, overrides):
    import torch
    from transformers import AutoConfig

    config = AutoConfig.for_model(family, **{**_CONFIGS.get(family, {}), **json.loads(overrides)})
    with torch.random.fork_rng([]):
        model = _auto_class(family).from_config(config)
    # Wider than a training start, so that attention is sharp and every norm and bias matters.
    generator = torch.Generator().manual_seed(0)
    stored = [each for each in model.named_buffers() if each[0].endswith(("scalar", "tion_bias"))]
    for name, tensor in [*model.named_parameters(), *stored]:
        tensor.data.normal_(*_spread(family, name, tensor.dim()), generator=generator)
    folder = Path(tempfile.mkdtemp(prefix=f"{family}-", dir=_scratch().name))
    model.save_pretrained(folder)
    _write_tokenizer(folder, masked=family == "modernbert")
    return folder


def _spread(family, name, dimensions):
    """A tensor's mean and deviation."""
    if name.endswith("A_log"):
        return -3.0, 1.5  # Some heads then remember for hundreds of tokens.
    if name.endswith(("sinks", "gate_up_proj_bias")):
        return 0.0, 3.0  # Enough to draw attention, and to be clamped.
    if family.startswith(("gemma4", "diffusion_gemma")) and name.endswith("q_norm.weight"):
        return 0.3, 0.05  # Nothing else scales its scores down.
    adds_one = family.startswith(("gemma3", "qwen3_5", "qwen3_next")) and "attn.norm" not in name
    scales = dimensions == 1 and name.endswith(("weight", "scale", "scalar"))
    return float(scales and not adds_one), 0.2


def _auto_class(family):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMaskedLM

    if family in ("qwen3_5", "qwen3_5_moe", "diffusion_gemma", "qwen3_vl", "idefics3", "smolvlm"):
        return AutoModelForImageTextToText
    return AutoModelForMaskedLM if family == "modernbert" else AutoModelForCausalLM


def _write_tokenizer(folder, masked):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer = Tokenizer(models.BPE({text: byte for byte, text in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_MASKED_CONTROLS if masked else _CAUSAL_CONTROLS)
    if masked:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 256), ("[SEP]", 257)]
        )
        roles = ["cls_token", "sep_token", "pad_token", "mask_token"]
        settings = dict(zip(roles, _MASKED_CONTROLS, strict=True))
    else:
        settings = {
            "bos_token": "<|endoftext|>",
            "eos_token": "<|im_end|>",
            "chat_template": CHATML,
        }
    tokenizer.save(str(folder / "tokenizer.json"))
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
