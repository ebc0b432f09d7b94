"""Diffusion families that transformers lacks, each as a causal class with the same network.

Their masks are the tests' to give. The checkpoints have the published configs and tensor names.
"""

import json
import re
from functools import cache

MASK = 259
_SHAPE = {
    "vocab_size": 260,
    "eos_token_id": 258,
    "hidden_size": 64,
    "head_dim": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "intermediate_size": 96,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 50000.0,
    "tie_word_embeddings": False,
}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GROUPED_EXPERTS = {
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "first_k_dense_replace": 1,
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
}
# transformers' type and its settings, then the published config's.
PUBLISHED_AS_CODE = {
    "sdar": ("qwen3", {}, {"model_type": "sdar", "architectures": ["SDARForCausalLM"]}),
    "sdar_moe": (
        "qwen3_moe",
        _QWEN_EXPERTS,
        {**_QWEN_EXPERTS, "model_type": "sdar_moe", "block_size": 6},
    ),
    "llada_moe": (
        "qwen3_moe",
        {**_QWEN_EXPERTS, "norm_topk_prob": False},
        {
            "model_type": "llada",
            "architectures": ["LLaDAMoEModel"],
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "expert_intermediate_size": 64,
            "norm_topk_prob": None,
            "qk_layernorm": True,
        },
    ),
    "llada2_moe": (
        "glm4_moe",
        {**_GROUPED_EXPERTS, "n_routed_experts": 12, "n_shared_experts": 1},
        {
            **_GROUPED_EXPERTS,
            "model_type": "llada2_moe",
            "architectures": ["LLaDA2MoeModelLM"],
            "num_experts": 12,
            "num_shared_experts": 1,
            "score_function": "sigmoid",
        },
    ),
}
_LLADA2_NAMES = {
    "embed_tokens": "word_embeddings",
    "self_attn.q_proj": "attention.query_key_value",
    "self_attn.q_norm": "attention.query_layernorm",
    "self_attn.k_norm": "attention.key_layernorm",
    "self_attn.o_proj": "attention.dense",
    "e_score_correction_bias": "expert_bias",
}


@cache
def stand_in(family):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, settings, _ = PUBLISHED_AS_CODE[family]
    with torch.random.fork_rng([]):
        config = AutoConfig.for_model(model_type, **_SHAPE, **settings)
        model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.normal_(1.0 if name.endswith("norm.weight") else 0.0, 0.2, generator=generator)
    return model


def write_as_published(family, folder):
    import torch
    from safetensors.torch import load_file, save_file

    stand_in(family).save_pretrained(folder)
    config = {**_SHAPE, **PUBLISHED_AS_CODE[family][2], "mask_token_id": MASK}
    (folder / "config.json").write_text(json.dumps(config))
    if family != "llada2_moe":
        return
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if "q_proj" in name]:
        tensors[name] = torch.cat([tensors.pop(name.replace("q_", f"{x}_")) for x in "qkv"])
    pattern = re.compile("|".join(_LLADA2_NAMES))
    renamed = {pattern.sub(lambda old: _LLADA2_NAMES[old[0]], n): t for n, t in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
