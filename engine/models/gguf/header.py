"""Translates a GGUF header into config.json, a tokenizer's files and a table of tensors."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from affix.engine.errors import ModelError
from affix.engine.models.gguf.tokenizer import write_tokenizer

ARCHITECTURES = ("llama", "qwen2", "qwen3")
FLOAT_TYPES = ("F32", "F16", "BF16")
# The bits that a weight of each type takes in memory.
INTEGER_TYPES = {
    "Q8_0": 8.5,
    "Q4_0": 4.5,
    "Q4_1": 5,
    "Q5_0": 5.5,
    "Q5_1": 6,
    "Q4_K": 5,
    "Q5_K": 6,
    "Q6_K": 7,
}
_TENSORS = "tensors.json"


class Entry(NamedTuple):
    kind: str
    shape: list[int]
    """In torch's order."""
    offset: int
    size: int


def translate(file: Path, folder: Path) -> None:
    """Only the header of `file` is read. Raises `ModelError`."""
    metadata, tensors = _read(file)
    try:
        config = _config(metadata, tensors)
        write_tokenizer(metadata, folder)
    except KeyError as error:
        raise ModelError(f"its metadata lacks {error}") from None
    except (TypeError, ZeroDivisionError) as error:
        raise ModelError(f"its metadata has a value that can't be right: {error}") from error
    (folder / "config.json").write_text(json.dumps(config))
    (folder / _TENSORS).write_text(json.dumps(tensors))


def read_entries(folder: Path) -> dict[str, Entry]:
    listed = json.loads((folder / _TENSORS).read_bytes())
    return {name: Entry(*fields) for name, fields in listed.items()}


def layer_types(entries: Mapping[str, Entry]) -> Counter[str]:
    """How many of the layers' weights each type holds."""
    counts = Counter[str]()
    for name, entry in entries.items():
        if name.startswith("blk.") and len(entry.shape) == 2:
            counts[entry.kind] += entry.shape[0] * entry.shape[1]
    return counts


def check_architecture(name: object) -> None:
    if name not in ARCHITECTURES:
        raise ModelError(
            f"the GGUF architecture {name!r} is not supported, only {', '.join(ARCHITECTURES)}"
        )


def unsupported_type(name: str) -> ModelError:
    supported = ", ".join((*FLOAT_TYPES, *INTEGER_TYPES))
    return ModelError(f"the GGUF type {name} is not supported (supported: {supported})")


def _read(file: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    from gguf import GGUFReader

    try:
        reader = GGUFReader(file)
        metadata = {name: field.contents() for name, field in reader.fields.items()}
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise ModelError(f"it is damaged, incomplete or not a GGUF file: {error}") from error
    if reader.byte_order != "I":
        raise ModelError("big-endian GGUF files are not supported")
    return metadata, {
        tensor.name: Entry(
            tensor.tensor_type.name,
            tensor.shape.tolist()[::-1],
            int(tensor.data_offset),
            int(tensor.n_bytes),
        )
        for tensor in reader.tensors
    }


def _config(metadata: Mapping[str, Any], tensors: Mapping[str, Entry]) -> dict[str, Any]:
    if metadata.get("split.count", 1) > 1:
        raise ModelError("it is one part of a split file; join them with llama-gguf-split --merge")
    if metadata.get("general.type", "model") != "model":
        raise ModelError(f"it holds no model, but the type {metadata['general.type']!r}")
    check_architecture(family := metadata.get("general.architecture"))
    if unknown := {entry.kind for entry in tensors.values()} - {*FLOAT_TYPES, *INTEGER_TYPES}:
        raise unsupported_type(min(unknown))
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items()}
    if own.get("expert_count"):
        raise ModelError("mixtures of experts are not supported")
    for name in ("token_embd.weight", f"blk.{own['block_count'] - 1}.attn_norm.weight"):
        if name not in tensors:
            raise ModelError(f"it has no {name}")
    heads = int(own["attention.head_count"])
    head_dim = own.get("attention.key_length") or own["embedding_length"] // heads
    if own.get("rope.dimension_count", head_dim) != head_dim:
        raise ModelError("RoPE over part of a head is not supported")
    ends = (metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    return {
        "model_type": family,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": own["embedding_length"],
        "intermediate_size": own["feed_forward_length"],
        "num_hidden_layers": own["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": own["context_length"],
        "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(own),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": [token for token in ends if token is not None],
    }


def _rope(own: Mapping[str, Any]) -> dict[str, Any]:
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear")
    kind = own.get("rope.scaling.type", "linear")
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10000.0)}
    if factor and kind != "none":
        rope |= {"rope_type": kind, "factor": factor}
    if rope["rope_type"] == "yarn":
        original = own.get("rope.scaling.original_context_length", own["context_length"])
        rope["original_max_position_embeddings"] = original
    return rope
