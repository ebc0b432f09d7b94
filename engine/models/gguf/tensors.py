"""The tensors in a GGUF file, under the names and in the row order of the original checkpoint."""

import re
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from affix.engine.errors import ModelError
from affix.engine.models.checkpoint import fetch_weights
from affix.engine.models.formats.blocks import Blocks, by_slices
from affix.engine.models.gguf.codes import to_blocks
from affix.engine.models.gguf.header import Entry, read_entries
from affix.engine.models.spec import ModelSpec

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.+)\.(weight|bias)")
_ROPE_DIVISORS = "rope_freqs.weight"


class GgufTensors:
    """A `TensorSource`."""

    def __init__(self, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> None:
        self._spec, self._device, self._dtype = spec, device, dtype
        [self._path] = fetch_weights(spec)
        self._entries = read_entries(spec.folder)
        self._read: set[str] = set()

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self._floats(_stored_name(name), shape).to(self._device, self._dtype)

    def blocks(self, module: str, rows: int, columns: int) -> Blocks | None:
        """A `BlockSource`."""
        name = _stored_name(f"{module}.weight")
        kind = self._entry(name, (rows, columns)).kind
        if kind in _FLOATS:
            return None
        data = self._rows(name)
        return by_slices(rows, columns, lambda part: to_blocks(kind, data[part]))

    def scaled_spec(self) -> ModelSpec:
        """Llama 3's RoPE scaling is a tensor of divisors, so the header doesn't tell it."""
        spec = self._spec
        if _ROPE_DIVISORS not in self._entries:
            return spec
        divisors = self._floats(_ROPE_DIVISORS, (spec.head_dim // 2,))
        frequencies = tuple((torch.tensor(spec.attention[0].frequencies) / divisors).tolist())
        attention = tuple(replace(layer, frequencies=frequencies) for layer in spec.attention)
        return replace(spec, attention=attention)

    def unread(self) -> list[str]:
        return sorted(self._entries.keys() - self._read)

    def _floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if (kind := self._entry(name, shape).kind) not in _FLOATS:
            raise ModelError(f"{name} of {self._spec.name} is {kind}, but must be floating-point")
        return self._rows(name).view(_FLOATS[kind]).view(shape)

    def _entry(self, name: str, shape: tuple[int, ...]) -> Entry:
        model = self._spec.name
        if (entry := self._entries.get(name)) is None:
            raise ModelError(f"the weights of {model} lack {name}")
        if tuple(entry.shape) != shape:
            raise ModelError(
                f"{name} of {model} is {entry.shape}, but its header means {list(shape)}"
            )
        return entry

    def _rows(self, name: str) -> Tensor:
        """uint8 [rows, bytes]"""
        entry = self._entries[name]
        self._read.add(name)
        data = np.fromfile(self._path, np.uint8, entry.size, offset=entry.offset)
        if len(data) < entry.size:
            raise ModelError(f"{self._path} is incomplete: it ends before {name} does")
        rows = torch.from_numpy(data).view(entry.shape[0], -1)
        if self._spec.family == "llama" and re.search(r"\.attn_[qk]\.", name):
            # llama.cpp turns neighbouring components, and we pair a head's two halves.
            pairs = torch.unflatten(rows, 0, (-1, self._spec.head_dim // 2, 2))
            return pairs.transpose(1, 2).flatten(0, 2)
        return rows


def _stored_name(name: str) -> str:
    parts = _NAME.fullmatch(name)
    assert parts
    layer, module, kind = parts.groups()
    return f"{f'blk.{layer}.' if layer else ''}{_MODULES[module]}.{kind}"
