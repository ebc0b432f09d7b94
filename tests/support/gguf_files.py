"""GGUF files written by the `gguf` package, with checkpoints of the weights that it reads back."""

import json
import re
import shutil

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from support.tiny_models import CHATML

Type = gguf.GGMLQuantizationType
# Where each type that the package can't write keeps its float16 numbers, and their size.
_FACTORS = {"Q4_K": {0: 4e-4, 2: 3e-3}, "Q5_K": {0: 2e-4, 2: 3e-3}, "Q6_K": {208: 1e-4}}
_ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
_INTERLEAVED = ("llama", "granite", "granitemoe", "smollm3")


def quantized(weights, kind):
    """K-quants get random blocks, which exercise a reader no less."""
    if kind not in _FACTORS:
        return gguf.quantize(weights, Type[kind])
    values, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    random = np.random.default_rng(weights.view(np.uint32).flat[0])
    blocks = random.integers(0, 256, (weights.size // values, size), np.uint8)
    for at, factor in _FACTORS[kind].items():
        numbers = random.uniform(factor / 2, factor, (len(blocks), 1))
        blocks[:, at : at + 2] = numbers.astype(np.float16).view(np.uint8)
    return blocks.reshape(len(weights), -1)


def write_gguf(folder, path, kind_of, change=None, twin=None, **split):
    """`kind_of` takes a tensor's name. `twin` becomes a folder with the same rounded weights."""
    config = AutoConfig.from_pretrained(folder)
    family, layers = config.model_type, config.num_hidden_layers
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    family = _ARCHITECTURES.get(family, family)
    writer = gguf.GGUFWriter(path, family, **split)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(float(rope["rope_theta"]))
    _add_family_settings(writer, family, config, rope, head_dim)
    _add_tokenizer(writer, folder, config)

    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, layers)
    tensors, stored_data = load_file(folder / "model.safetensors"), {}
    for name in sorted(tensors):
        stored = names.get_name(re.sub(r"experts\.\d+", "experts", name), (".weight", ".bias"))
        tensor, order = tensors[name], np.arange(len(tensors[name]))
        if "input_linear" in name:
            stored = f"blk.{name.split('.')[2]}.ffn_gate_exps.weight"
        if family in _INTERLEAVED and ("q_proj" in name or "k_proj" in name):
            order = order.reshape(-1, 2, head_dim // 2).swapaxes(1, 2).flatten()
        kind = kind_of(stored) if tensor.dim() > 1 and "gate_inp" not in stored else "F32"
        data = quantized(tensor.float().numpy()[order], kind)
        tensors[name] = torch.tensor(gguf.dequantize(data, Type[kind])[order.argsort()])
        if "input_linear" in name:
            data, up = np.split(data, 2, axis=1)
            stored_data[stored.replace("gate", "up"), kind] = [up]
        offset = family == "gemma3" and "norm" in name
        stored_data.setdefault((stored, kind), []).append(data + 1 if offset else data)
    for (stored, kind), parts in stored_data.items():
        data = np.stack(parts) if len(parts) > 1 else np.ascontiguousarray(parts[0])
        writer.add_tensor(stored, data, raw_dtype=Type[kind])
    if change:
        change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if twin:
        shutil.copytree(folder, twin)
        save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    return path


def _add_family_settings(writer, family, config, rope, head_dim):
    """As llama.cpp's converter writes them."""
    if chosen := getattr(config, "num_experts_per_tok", None):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(chosen)
    if family == "qwen3moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if family.startswith("granite"):
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    if family == "gemma3":
        writer.add_sliding_window(config.sliding_window)
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if family == "phi3":
        original = config.original_max_position_embeddings
        writer.add_rope_scaling_orig_ctx_len(original)
        writer.add_rope_dimension_count(int(head_dim * rope["partial_rotary_factor"]))
        writer.add_rope_scaling_attn_factors(
            np.emath.logn(original, config.max_position_embeddings) ** 0.5
        )
        for kind in ("long", "short"):
            writer.add_tensor(f"rope_factors_{kind}.weight", np.float32(rope[f"{kind}_factor"]))


def _add_tokenizer(writer, folder, config):
    published = json.loads((folder / "tokenizer.json").read_text())
    controls = {token["content"]: token["id"] for token in published["added_tokens"]}
    ids = published["model"]["vocab"] | controls
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in controls else 1 for token in tokens])
    merges = [m if isinstance(m, str) else " ".join(m) for m in published["model"]["merges"]]
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_chat_template(CHATML)
