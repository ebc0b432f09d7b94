"""Each family's metadata and tensors, as llama.cpp's converter writes them."""

import re
from collections import defaultdict

import gguf
import numpy as np
import torch

_INTERLEAVED = ("llama", "granite", "granitemoe", "granitehybrid", "smollm3")
# What the converter renames before it asks the `gguf` package.
_RENAMED = {
    r"\.dt_bias$": ".dt_proj.bias",
    r"(sinks|layer_scalar|experts\.(gate_up|down)_proj)$": r"\1.weight",
    r"(proj|correction)_bias$": r"\1.bias",
    r"experts\.\d+": "experts",
}
_SCALES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def laid_out(family, config, tensors):
    """Renames, cuts and reorders, and changes no value."""
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names, parts = (
        gguf.get_tensor_name_map(architecture, config.num_hidden_layers),
        defaultdict(list),
    )
    for name in sorted(tensors, key=lambda name: (len(name), name)):
        usual = name
        for pattern, replacement in _RENAMED.items():
            usual = re.sub(pattern, replacement, usual)
        layer = f"blk.{name.split('.')[2]}." if ".layers." in name else ""
        pieces = _pieces(family, config, usual, _reordered(family, config, usual, tensors[name]))
        for own, tensor in pieces.items():
            parts[layer + own if own else names.get_name(usual, (".weight", ".bias"))].append(
                tensor
            )
    return {name: torch.stack(own) if len(own) > 1 else own[0] for name, own in parts.items()}


def _reordered(family, config, name, tensor):
    if family in _INTERLEAVED and re.search("[qk]_proj", name):
        heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
        return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if "conv1d.weight" in name:
        tensor = tensor[:, 0]
    if re.search(r"mamba\.(A_log|D)", name):
        return tensor[:, None]
    if "mamba.norm" in name:
        return tensor.view(config.mamba_n_groups, -1)
    if family.startswith("qwen35") and re.search(r"linear_attn\.(?!norm)", name):
        # Value heads take turns among the key heads.
        key_heads, axis = config.linear_num_key_heads, int("out_proj" in name)
        keys = 2 * key_heads * config.linear_key_head_dim if re.search("qkv|conv", name) else 0
        kept, values = tensor.movedim(axis, 0).tensor_split([keys])
        values = values.unflatten(0, (key_heads, config.linear_num_value_heads // key_heads, -1))
        return torch.cat([kept, values.transpose(0, 1).flatten(0, 2)]).movedim(0, axis)
    if family == "gpt-oss" and "experts" in name and "weight" in name:
        return tensor.mT
    return tensor


def _pieces(family, config, name, tensor):
    """By their names within a layer, or under none if the `gguf` package knows it."""
    kind = name.rpartition(".")[2]
    if "put_linear" in name:
        shared = "_shexp" if config.num_local_experts else ""
        ending = f"{shared if 'shared_mlp' in name else '_exps'}.weight"
        if "output" in name:
            return {f"ffn_down{ending}": tensor}
        return dict(zip((f"ffn_gate{ending}", f"ffn_up{ending}"), tensor.chunk(2, -2), strict=True))
    if family == "gpt-oss" and "gate_up" in name:
        return {f"ffn_gate_exps.{kind}": tensor[:, ::2], f"ffn_up_exps.{kind}": tensor[:, 1::2]}
    if "qkvz" in name:
        by_head, key = (
            tensor.unflatten(0, (config.linear_num_key_heads, -1)),
            config.linear_key_head_dim,
        )
        value = by_head.shape[1] // 2 - key
        *qkv, z = (part.flatten(0, 1) for part in by_head.split([key, key, value, value], 1))
        return {"attn_qkv.weight": torch.cat(qkv), "attn_gate.weight": z}
    if "kv_b_proj" in name:
        by_head = tensor.unflatten(0, (config.num_attention_heads, -1))
        keys, values = by_head.tensor_split([config.qk_nope_head_dim], 1)
        return {"attn_k_b.weight": keys.mT, "attn_v_b.weight": values}
    return {_SCALES.get(name.split(".", 3)[-1], ""): tensor}


def add_settings(writer, family, config):
    # Gemma 4's sizes differ by layer, and the last has no window.
    last = config.per_layer_config[-1] if family == "gemma4" else config
    head_dim = getattr(last, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    if hasattr(config, "intermediate_size"):
        writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(last.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if original := rope.get("original_max_position_embeddings"):
        writer.add_rope_scaling_orig_ctx_len(original)
    writer.add_rope_dimension_count(int(head_dim * rope.get("partial_rotary_factor", 1)))
    if family.startswith(("gemma", "gpt-oss")):
        writer.add_sliding_window(config.sliding_window)
    if count := _first(config, "num_local_experts", "num_experts"):
        writer.add_expert_count(count)
        writer.add_expert_used_count(_first(config, "num_experts_per_tok", "top_k_experts"))
        size = _first(config, "moe_intermediate_size", "intermediate_size")
        writer.add_expert_feed_forward_length(size)
    if shared := _first(config, "shared_expert_intermediate_size", "shared_intermediate_size"):
        writer.add_expert_shared_feed_forward_length(shared)
    for prefix, add in _FAMILY_SETTINGS.items():
        if family.startswith(prefix):
            add(writer, config, rope)


def _first(config, *names):
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _add_state(writer, taps, groups, state, heads, head_dim):
    writer.add_ssm_conv_kernel(taps)
    writer.add_ssm_group_count(groups)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_inner_size(heads * head_dim)


def _delta_net(writer, config, rope):
    sizes = (
        "conv_kernel_dim",
        "num_key_heads",
        "key_head_dim",
        "num_value_heads",
        "value_head_dim",
    )
    _add_state(writer, *(getattr(config, f"linear_{size}") for size in sizes))
    recurs = [kind == "linear_attention" for kind in config.layer_types]
    writer.add_array(f"{writer.arch}.attention.recurrent_layers", recurs)
    writer.add_rope_dimension_sections([*rope.get("mrope_section", [11, 11, 10]), 0])


def _granite(writer, config, rope):
    writer.add_attention_scale(config.attention_multiplier)
    writer.add_embedding_scale(config.embedding_multiplier)
    writer.add_residual_scale(config.residual_multiplier)
    writer.add_logit_scale(config.logits_scaling)


def _mamba(writer, config, rope):
    sizes = ("d_conv", "n_groups", "d_state", "n_heads", "d_head")
    _add_state(writer, *(getattr(config, f"mamba_{size}") for size in sizes))
    attends = [kind == "full_attention" for kind in config.layer_types]
    writer.add_head_count_kv([config.num_key_value_heads * each for each in attends])
    writer.add_rope_scaling_finetuned(config.position_embedding_type == "rope")


def _gemma4(writer, config, rope):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    shared, factor = config.num_kv_shared_layers, 1 + config.use_double_wide_mlp
    widths = [1] * (len(layers) - shared) + [factor] * shared
    writer.add_feed_forward_length([config.intermediate_size * each for each in widths])
    writer.add_head_count_kv([layer.num_key_value_heads for layer in layers])
    writer.add_rope_dimension_count(layers[-1].head_dim)
    writer.add_rope_dimension_count_swa(layers[0].head_dim)
    writer.add_key_length_swa(layers[0].head_dim)
    writer.add_value_length_swa(layers[0].head_dim)
    writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    writer.add_shared_kv_layers(shared)
    writer.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
    writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
    writer.add_final_logit_softcapping(config.final_logit_softcapping or 0.0)
    pairs = np.arange(layers[-1].head_dim // 2)
    turned = pairs < int(len(pairs) * rope["partial_rotary_factor"])
    writer.add_tensor("rope_freqs.weight", np.float32(np.where(turned, 1, 1e30)))


def _deepseek(writer, config, rope):
    writer.add_head_count_kv(1)
    writer.add_rope_dimension_count(config.qk_rope_head_dim)
    writer.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
    writer.add_value_length(config.kv_lora_rank)
    writer.add_key_length_mla(config.qk_head_dim)
    writer.add_value_length_mla(config.v_head_dim)
    writer.add_q_lora_rank(config.q_lora_rank or 0)
    writer.add_kv_lora_rank(config.kv_lora_rank)
    writer.add_leading_dense_block_count(getattr(config, "first_k_dense_replace", 1))
    writer.add_expert_shared_count(config.n_shared_experts)
    writer.add_expert_group_count(config.n_group)
    writer.add_expert_group_used_count(config.topk_group)
    writer.add_expert_weights_scale(config.routed_scaling_factor)
    writer.add_expert_weights_norm(config.norm_topk_prob)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    if "mscale_all_dim" in rope:
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"] / 10)


def _phi(writer, config, rope):
    original = config.original_max_position_embeddings
    writer.add_rope_scaling_orig_ctx_len(original)
    writer.add_rope_scaling_attn_factors(
        np.emath.logn(original, config.max_position_embeddings) ** 0.5
    )
    for kind in ("long", "short"):
        writer.add_tensor(f"rope_factors_{kind}.weight", np.float32(rope[f"{kind}_factor"]))


# By the start of an architecture's name.
_FAMILY_SETTINGS = {
    ("qwen35", "qwen3next"): _delta_net,
    "granite": _granite,
    "granitehybrid": _mamba,
    "gemma4": _gemma4,
    "deepseek2": _deepseek,
    "phi3": _phi,
}
