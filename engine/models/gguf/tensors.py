"""The tensors in a GGUF file, in the row order of the original checkpoint."""

import re
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from affix.engine.errors import ModelError
from affix.engine.models.checkpoint import fetch_weights
from affix.engine.models.formats.blocks import Blocks, by_slices
from affix.engine.models.gguf.codes import to_blocks
from affix.engine.models.gguf.header import GgufTensorInfo, read_entries
from affix.engine.models.spec import ExpertNames, LayerAttention, ModelSpec, TensorNames

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_NAMES = TensorNames(
    embedding="token_embd",
    layer="blk",
    attention_norm="attn_norm",
    qkv=("attn_q", "attn_k", "attn_v"),
    query_norm="attn_q_norm",
    key_norm="attn_k_norm",
    out="attn_output",
    attention_post_norm="post_attention_norm",
    mlp_norm="ffn_norm",
    up=("ffn_gate", "ffn_up"),
    down="ffn_down",
    experts=ExpertNames(
        router="ffn_gate_inp", up=("ffn_gate_exps[{}]", "ffn_up_exps[{}]"), down="ffn_down_exps[{}]"
    ),
    mlp_post_norm="post_ffw_norm",
    final_norm="output_norm",
    head="output",
)
# One expert's part of a tensor that stacks them.
_EXPERT = re.compile(r"\[(\d+)]")
# llama.cpp turns neighbouring components in these families, and we pair a head's two halves.
_INTERLEAVED = ("llama", "mixtral", "granite", "granitemoe", "smollm3")


class GgufTensors:
    """A `TensorSource`."""

    def __init__(self, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> None:
        self._spec, self._device, self._dtype = spec, device, dtype
        self._paths = fetch_weights(spec)
        self._entries = read_entries(spec.folder)
        self._read: set[str] = set()

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._floats(name, shape).to(self._device, self._dtype)

    def blocks(self, module: str, rows: int, columns: int) -> Blocks | None:
        """A `BlockSource`."""
        name = f"{module}.weight"
        kind = self._entry(name, (rows, columns)).kind
        if kind in _FLOATS:
            return None
        data = self._rows(name, (rows, columns))
        return by_slices(rows, columns, lambda part: to_blocks(kind, data[part]))

    def stored_spec(self) -> ModelSpec:
        """With the file's names and its RoPE scaling. Its norms hold their offset already."""
        spec, own = self._spec, self._spec.names
        absent: dict[str, Any] = {
            field.name: None for field in fields(own) if getattr(own, field.name) is None
        }
        names = replace(_NAMES, **absent)
        if len(own.qkv) == 1:
            names = replace(names, qkv=("attn_qkv",), up=("ffn_up",))
        return replace(spec, names=names, norm_offset=0.0, attention=self._scaled_attention())

    def _scaled_attention(self) -> tuple[LayerAttention, ...]:
        """Llama 3's scaling and LongRoPE are tensors of divisors, which the header doesn't tell."""
        spec, name = self._spec, "rope_freqs.weight"
        if "rope_factors_long.weight" in self._entries:
            self._read |= {"rope_factors_long.weight", "rope_factors_short.weight"}
            name = f"rope_factors_{'long' if spec.uses_long_context else 'short'}.weight"
        if name not in self._entries:
            return spec.attention
        divisors, turned = torch.ones(spec.head_dim // 2), (spec.rotated_dims or spec.head_dim) // 2
        divisors[:turned] = self._floats(name, (turned,))
        return tuple(
            replace(layer, frequencies=tuple((torch.tensor(layer.frequencies) / divisors).tolist()))
            if layer.frequencies
            else layer
            for layer in spec.attention
        )

    def unread(self) -> list[str]:
        return sorted(self._entries.keys() - self._read)

    def _floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if (kind := self._entry(name, shape).kind) not in _FLOATS:
            raise ModelError(f"{name} of {self._spec.name} is {kind}, but must be floating-point")
        return self._rows(name, shape).view(_FLOATS[kind]).view(shape)

    def _entry(self, name: str, shape: tuple[int, ...]) -> GgufTensorInfo:
        model, stored, expert = self._spec.name, _EXPERT.sub("", name), _EXPERT.search(name)
        if (entry := self._entries.get(stored)) is None:
            raise ModelError(f"the weights of {model} lack {stored}")
        count = self._spec.experts.count if expert and self._spec.experts else 1
        if entry.shape != (expected := [count, *shape] if expert else list(shape)):
            raise ModelError(
                f"{stored} of {model} is {entry.shape}, but its header means {expected}"
            )
        self._read.add(stored)
        size = entry.size // count
        offset = entry.offset + size * int(expert[1] if expert else 0)
        return entry._replace(shape=list(shape), offset=offset, size=size)

    def _rows(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """uint8 [rows, bytes]"""
        entry = self._entry(name, shape)
        data = np.fromfile(
            path := self._paths[entry.part], np.uint8, entry.size, offset=entry.offset
        )
        if len(data) < entry.size:
            raise ModelError(f"{path} is incomplete: it ends before {name} does")
        rows = torch.from_numpy(data).view(entry.shape[0], -1)
        if self._spec.family in _INTERLEAVED and re.search(r"\.attn_[qk]\.", name):
            pairs = torch.unflatten(rows, 0, (-1, self._spec.head_dim // 2, 2))
            return pairs.transpose(1, 2).flatten(0, 2)
        return rows
