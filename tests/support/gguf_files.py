"""GGUF files written by the `gguf` package, with checkpoints of the weights that it reads back."""

import json
import re
import shutil

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from support.gguf_layouts import add_settings, laid_out
from support.tiny_models import CHATML

Type = gguf.GGMLQuantizationType
# Where each type that the package can't write keeps its float16 numbers, and their size.
_FACTORS = {"Q4_K": {0: 4e-4, 2: 3e-3}, "Q5_K": {0: 2e-4, 2: 3e-3}, "Q6_K": {208: 1e-4}}
_FACTORS |= {"Q2_K": {80: 8e-3, 82: 1e-2}, "Q3_K": {108: 3e-3}, "IQ4_XS": {0: 1e-4}}
_FACTORS |= {kind: {0: 2e-3} for kind in ("IQ4_NL", "IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S")}
# IQ1_M keeps its number in the top nibbles of four words, and the last has the exponent's.
_FACTORS |= {"IQ3_XXS": {0: 1e-3}, "IQ3_S": {0: 1e-3}, "IQ1_M": {54: 2e-3}}
_ARCHITECTURES = {
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "granitemoehybrid": "granitehybrid",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "deepseek_v3": "deepseek2",
    "glm4_moe_lite": "deepseek2",
}
_OFFSET_NORMS = ("gemma3", "qwen3next", "qwen35", "qwen35moe")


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
    return blocks.reshape(*weights.shape[:-1], -1)


def write_gguf(folder, path, kind_of, change=None, twin=None, rearrange=None, **split):
    """`kind_of` takes a tensor's name. `twin` becomes a folder with the same rounded weights.

    `rearrange` may change the dictionary of the file's tensors, and is given the checkpoint's too.
    """
    config = AutoConfig.from_pretrained(folder)
    family = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, family, **split)
    add_settings(writer, family, config)
    _add_tokenizer(writer, folder, config)

    # The layout is worked out on each weight's place in one long row, which leads back from it.
    tensors = load_file(folder / "model.safetensors")
    sizes = [tensor.numel() for tensor in tensors.values()]
    row = torch.cat([tensor.flatten().float() for tensor in tensors.values()])
    places = torch.arange(len(row)).split(sizes)
    places = {name: at.view(tensors[name].shape) for name, at in zip(tensors, places, strict=True)}
    layout = laid_out(family, config, places)
    if rearrange:
        rearrange(layout, places)
    for stored, at in layout.items():
        is_matrix = at.dim() > 1 and not re.search(r"gate_inp|conv1d|norm|bias|ssm_[ad]$", stored)
        kind, values = kind_of(stored) if is_matrix else "F32", row[at]
        if at.shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0]:
            kind = "F16"
        if stored.endswith("ssm_a"):
            values = -values.exp()
        elif family in _OFFSET_NORMS and re.search(r"(?<!ssm)_norm", stored):
            values += 1
        data = quantized(values.contiguous().numpy(), kind)
        writer.add_tensor(stored, data, raw_dtype=Type[kind])
        if is_matrix:
            row[at] = torch.tensor(gguf.dequantize(data, Type[kind]))
    if change:
        change(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if twin:
        shutil.copytree(folder, twin)
        rounded = {name: row[at] for name, at in places.items()}
        save_file(rounded, twin / "model.safetensors", {"format": "pt"})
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
