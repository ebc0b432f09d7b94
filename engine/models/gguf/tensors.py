"""The tensors in a GGUF file, by the names and in the layout of the original checkpoint."""

import logging
import math
import re
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from affix.engine.errors import ModelError
from affix.engine.models.checkpoint import fetch_weights
from affix.engine.models.formats.blocks import BLOCK, Blocks, by_slices
from affix.engine.models.gguf.codes import to_blocks
from affix.engine.models.gguf.header import WIDENED_TYPES, GgufTensorInfo, read_entries
from affix.engine.models.gguf.places import StoredAs, find, unfused_names
from affix.engine.models.spec import LayerAttention, ModelSpec
from affix.engine.models.stored import KEPT_IN_FLOAT32

logger = logging.getLogger(__name__)

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# A file divides a frequency by about this to say that a pair isn't turned.
_UNTURNED = 1e29


class GgufTensors:
    """A `TensorSource`."""

    def __init__(self, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> None:
        self._spec, self._device, self._dtype = spec, device, dtype
        self._paths = fetch_weights(spec)
        self._entries = read_entries(spec.folder)
        self._read: set[str] = set()
        if wide := sorted({entry.kind for entry in self._entries.values()} & {*WIDENED_TYPES}):
            logger.warning(
                "The %s tensors of %s are widened to 8 bits, and take more memory than its file.",
                " and ".join(wide),
                spec.name,
            )

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        place = self._find(name, shape)
        if ".kv_b_proj." in name and place.name not in self._entries:
            tensor = self._joined_kv_b(name)
        else:
            tensor = self._floats(place).reshape(shape)
        if name.endswith(".A_log"):
            tensor = tensor.float().neg().log()
        dtype = torch.float32 if name.endswith(KEPT_IN_FLOAT32) else self._dtype
        return tensor.to(self._device, dtype)

    def blocks(self, module: str, rows: int, columns: int) -> Blocks | None:
        """A `BlockSource`."""
        place = self._find(f"{module}.weight", (rows, columns))
        if self._entry(place).kind in _FLOATS:
            return None
        blocks = self._blocks(place)
        if place.columns is None:
            return blocks
        order = place.columns[::BLOCK] // BLOCK
        if torch.equal(place.columns // BLOCK, order.repeat_interleave(BLOCK)):
            return replace(blocks, words=blocks.words[:, order], factors=blocks.factors[:, order])
        return replace(blocks, order=place.columns.argsort())

    def stored_spec(self) -> ModelSpec:
        """With the file's modules and its RoPE scaling. Its norms hold their offset already."""
        names, attention = unfused_names(self._spec, self._entries), self._scaled_attention()
        return replace(self._spec, names=names, norm_offset=0.0, attention=attention)

    def unread(self) -> list[str]:
        """Layers for drafting don't count, nor the keys and values of one that reads another's."""
        spec = self._spec

        def needless(name: str) -> bool:
            if not (found := re.match(r"blk\.(\d+)\.(attn_[kv][._])?", name)):
                return False
            return int(found[1]) >= spec.layers or bool(found[2] and spec.borrows(int(found[1])))

        return sorted(name for name in self._entries.keys() - self._read if not needless(name))

    def _scaled_attention(self) -> tuple[LayerAttention, ...]:
        """Llama 3's, Phi's and Gemma 4's RoPE have tensors of divisors, which no header tells."""
        spec, name = self._spec, "rope_freqs.weight"
        if "rope_factors_long.weight" in self._entries:
            self._read |= {"rope_factors_long.weight", "rope_factors_short.weight"}
            name = f"rope_factors_{'long' if spec.uses_long_context else 'short'}.weight"
        only_global = spec.family == "gemma4_text"
        if name not in self._entries and not only_global:
            return spec.attention

        def scaled(layer: LayerAttention) -> LayerAttention:
            if not layer.frequencies or (only_global and layer.window):
                return layer
            frequencies = torch.tensor(layer.frequencies)
            turned = frequencies[: int(frequencies.count_nonzero())]
            divisors = self._floats(StoredAs(name, turned.shape)).flatten()
            turned /= divisors.where(divisors < _UNTURNED, math.inf)
            return replace(layer, frequencies=tuple(frequencies.tolist()))

        return tuple(map(scaled, spec.attention))

    def _joined_kv_b(self, name: str) -> Tensor:
        """A file has each head's keys' half transposed, and the values' half apart."""
        heads, sizes = self._spec.heads, self._spec.latent
        assert sizes
        keys, values = (
            self._floats(self._find(name.replace("kv_b", half), shape)).reshape(shape).float()
            for half, shape in [
                ("k_b", (heads, sizes.rank, sizes.unrotated)),
                ("v_b", (heads, sizes.value_dim, sizes.rank)),
            ]
        )
        return torch.cat([keys.mT, values], 1).flatten(0, 1)

    def _find(self, name: str, shape: tuple[int, ...]) -> StoredAs:
        return find(self._spec, self._entries, name, shape)

    def _floats(self, place: StoredAs) -> Tensor:
        """[rows, columns], widened if they are integers."""
        if kind := _FLOATS.get(self._entry(place).kind):
            tensor = self._bytes(place).view(kind)
        else:
            tensor = self._blocks(place).widened()
        return tensor if place.columns is None else tensor[:, place.columns]

    def _blocks(self, place: StoredAs) -> Blocks:
        kind = self._entry(place).kind
        if len(place.shape) < 2:
            raise ModelError(f"{place.name} of {self._spec.name} is {kind}, not floating-point")
        columns = math.prod(place.shape[1:])
        if place.rows is None:  # Read piecemeal, since an embedding can be most of a model.
            rows, read = place.shape[0], partial(self._bytes, place)
            return by_slices(rows, columns, lambda part: to_blocks(kind, read(part)))
        data = self._bytes(place)
        return by_slices(len(data), columns, lambda part: to_blocks(kind, data[part]))

    def _entry(self, place: StoredAs) -> GgufTensorInfo:
        model, experts = self._spec.name, self._spec.experts
        if (entry := self._entries.get(place.name)) is None:
            raise ModelError(f"the weights of {model} lack {place.name}")
        count = experts.count if experts and place.expert is not None else 1
        shapes = entry.shape, (count, *place.shape)
        found, expected = ([size for size in shape if size != 1] for shape in shapes)
        # Mamba's norm has a row for each group.
        if found != expected and [math.prod(found)] != expected:
            raise ModelError(f"{place.name} of {model} is {found}, but its header means {expected}")
        self._read.add(place.name)
        size = entry.size // count
        return entry._replace(offset=entry.offset + size * (place.expert or 0), size=size)

    def _bytes(self, place: StoredAs, part: slice = slice(None)) -> Tensor:
        """uint8 [rows, bytes], of those among the stored rows."""
        entry, rows = self._entry(place), range(place.shape[0])[part]
        path, width = self._paths[entry.part], entry.size // place.shape[0]
        size, offset = len(rows) * width, entry.offset + rows.start * width
        data = torch.from_numpy(np.fromfile(path, np.uint8, size, offset=offset))
        if len(data) < size:
            raise ModelError(f"{path} is incomplete: it ends before {place.name} does")
        return data.view(-1, width) if place.rows is None else data.view(-1, width)[place.rows]
