"""Writes random weights in a published model's shape, for timing it where it can't be had."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from transformers.convert_slow_tokenizer import bytes_to_unicode

Metadata = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

# Where a block has its scale, and about how far its random codes spread before that.
_SCALES = {Type.Q4_0: (0, 4.6), Type.Q6_K: (208, 1370.0)}
_SPREAD = 0.02


def _qwen3_5() -> tuple[str, Metadata, Shapes]:
    width, inner, layers, head, value_heads, values = 1024, 3584, 24, 256, 16, 2048
    metadata = {
        "block_count": layers,
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": 8,
        "attention.head_count_kv": 2,
        "attention.key_length": head,
        "attention.value_length": head,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": values,
    }
    recurrent: Shapes = {
        "attn_qkv_gate.weight": (4 * values, width),
        "ssm_beta_alpha.weight": (2 * value_heads, width),
        "ssm_conv1d.weight": (3 * values, 4),
        "ssm_a": (value_heads,),
        "ssm_dt.bias": (value_heads,),
        "ssm_norm.weight": (128,),
        "ssm_out.weight": (width, values),
    }
    attention = _attention(width, 8, 2, head) | {"attn_q.weight": (2 * 8 * head, width)}
    shapes: Shapes = {"token_embd.weight": (248_320, width), "output_norm.weight": (width,)}
    for index in range(layers):
        layer = (attention if index % 4 == 3 else recurrent) | _mlp(width, inner)
        layer |= {f"{name}.weight": (width,) for name in ("attn_norm", "post_attention_norm")}
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return "qwen35", metadata, shapes


def _gemma4() -> tuple[str, Metadata, Shapes]:
    width, layers, shared, extra, vocabulary = 1536, 35, 20, 256, 262_144
    slides = [index % 5 != 4 for index in range(layers)]
    inner = [6144] * (layers - shared) + [12288] * shared
    metadata = {
        "block_count": layers,
        "embedding_length": width,
        "embedding_length_per_layer_input": extra,
        "feed_forward_length": inner,
        "final_logit_softcapping": 30.0,
        "attention.head_count": 8,
        "attention.head_count_kv": 1,
        "attention.shared_kv_layers": shared,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": slides,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        metadata |= {key: 512, f"{key}_swa": 256}
    shapes: Shapes = {
        "token_embd.weight": (vocabulary, width),
        "per_layer_token_embd.weight": (vocabulary, layers * extra),
        "per_layer_model_proj.weight": (layers * extra, width),
        "per_layer_proj_norm.weight": (extra,),
        "output_norm.weight": (width,),
        "rope_freqs.weight": (256,),
    }
    norms = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm")
    for index in range(layers):
        layer = _attention(width, 8, 1, 256 if slides[index] else 512) | _mlp(width, inner[index])
        layer |= {f"{name}.weight": (width,) for name in norms}
        layer |= {"inp_gate.weight": (extra, width), "proj.weight": (width, extra)}
        layer["layer_output_scale.weight"] = (1,)
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return "gemma4", metadata, shapes


_SHAPES: dict[str, Callable[[], tuple[str, Metadata, Shapes]]] = {
    "qwen3.5-0.8b": _qwen3_5,
    "gemma-4-e2b": _gemma4,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shape", choices=_SHAPES)
    parser.add_argument("file", type=Path, help="the GGUF file to create")


def run(args: argparse.Namespace) -> None:
    args.file.touch(exist_ok=False)
    architecture, metadata, shapes = _SHAPES[args.shape]()
    writer = gguf.GGUFWriter(args.file, architecture)
    metadata |= {"context_length": 8192, "attention.layer_norm_rms_epsilon": 1e-6}
    for key, value in metadata.items():
        scalar = writer.add_uint32 if isinstance(value, int) else writer.add_float32
        (writer.add_array if isinstance(value, list) else scalar)(f"{architecture}.{key}", value)
    _add_vocabulary(writer, shapes["token_embd.weight"][0])
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        kind = _type_of(name, shape)
        writer.add_tensor(name, _draw(name, shape, kind, random), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _attention(width: int, heads: int, kv_heads: int, head: int) -> Shapes:
    return {
        "attn_q.weight": (heads * head, width),
        "attn_output.weight": (width, heads * head),
        **{f"attn_{kind}.weight": (kv_heads * head, width) for kind in "kv"},
        **{f"attn_{kind}_norm.weight": (head,) for kind in "qk"},
    }


def _mlp(width: int, inner: int) -> Shapes:
    opening = {f"ffn_{kind}.weight": (inner, width) for kind in ("gate", "up")}
    return {**opening, "ffn_down.weight": (width, inner)}


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Text is read byte by byte, but for one merge, which llama.cpp insists on."""
    tokens = [*bytes_to_unicode().values(), "th"]  # type: ignore[no-untyped-call]
    tokens += [f"[{id}]" for id in range(len(tokens), size - 1)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens, "<|endoftext|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["t h"])
    writer.add_bos_token_id(size - 1)
    writer.add_eos_token_id(size - 1)
    writer.add_add_bos_token(False)


def _type_of(name: str, shape: tuple[int, ...]) -> Type:
    """As llama-quantize chooses: the embedding is also the head, and keeps more bits."""
    if len(shape) == 1 or "conv1d" in name:
        return Type.F32
    if name == "per_layer_model_proj.weight":
        return Type.BF16
    return Type.Q6_K if name == "token_embd.weight" else Type.Q4_0


def _draw(
    name: str, shape: tuple[int, ...], kind: Type, random: np.random.Generator
) -> NDArray[Any]:
    if name == "rope_freqs.weight":  # A quarter of the pairs turn.
        return np.where(np.arange(shape[0]) < shape[0] // 4, 1, 1e30).astype(np.float32)
    if len(shape) == 1:
        # Attention is as sharp as usual, and a state fades over some dozens of tokens.
        value = {"ssm_a": -0.02, "attn_q_norm.weight": 0.25}.get(name.split(".", 2)[-1], 1.0)
        return np.full(shape, value, np.float32)
    if kind not in _SCALES:
        spread = 0.5 if "conv1d" in name else _SPREAD
        return gguf.quantize(spread * random.standard_normal(shape, np.float32), kind)
    (weights, size), (at, spread) = gguf.GGML_QUANT_SIZES[kind], _SCALES[kind]
    count = math.prod(shape) // weights
    words = random.bit_generator.random_raw(-(-count * size // 8))
    blocks = words.view(np.uint8)[: count * size].reshape(count, size)
    scales = blocks.view(np.float16)[:, at // 2]
    # Their signs alternate, since codes aren't quite centred.
    scales[0::2], scales[1::2] = _SPREAD / spread, -_SPREAD / spread
    return blocks.reshape(shape[0], -1)
