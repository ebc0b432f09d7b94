"""GGUF files written by the `gguf` package, with checkpoints of the weights that it reads back."""

import json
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


def write_gguf(folder, path, kind_of, change=None, twin=None):
    """`kind_of` takes a tensor's name. `twin` becomes a folder with the same rounded weights."""
    config = AutoConfig.from_pretrained(folder)
    family, layers = config.model_type, config.num_hidden_layers
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer = gguf.GGUFWriter(path, family)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))
    _add_tokenizer(writer, folder, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], layers)
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        stored, order = names.get_name(name, (".weight", ".bias")), np.arange(len(tensor))
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            order = order.reshape(-1, 2, head_dim // 2).swapaxes(1, 2).flatten()
        kind = kind_of(stored) if tensor.dim() == 2 else "F32"
        data = quantized(tensor.float().numpy()[order], kind)
        writer.add_tensor(stored, data, raw_dtype=Type[kind])
        tensors[name] = torch.tensor(gguf.dequantize(data, Type[kind])[order.argsort()])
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
