"""The tensors in a checkpoint's safetensors files, and which of them have been read."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from affix.engine.errors import ModelError
from affix.engine.models.checkpoint import fetch_weights
from affix.engine.models.formats.blocks import Blocks
from affix.engine.models.quantized.tensors import Lookup, read_blocks, scaled_fp8
from affix.engine.models.spec import ModelSpec

# These follow from the config, round in ways that we don't, or are for drafts, images and sound.
_NEEDLESS = re.compile(
    r"\.(inv_freq|position_ids|attn\.bias|masked_bias|weight_shape"
    r"|(input|[qkv]|kv)_(scale|zero_point))$|^mtp\."
    r"|\b(visual|(vision|audio)_tower|embed_(vision|audio)|multi_modal_projector)\."
)
# A router's bias decides between near ties, and a decay's error adds up over the tokens.
KEPT_IN_FLOAT32 = (".expert_bias", ".e_score_correction_bias", ".A_log", ".dt_bias")
_OF_AN_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(\w+)")


class StoredTensors:
    """A `TensorSource`. A file is mapped anew for each tensor, so what was read doesn't pile up."""

    def __init__(self, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> None:
        self._spec = spec
        self._device = device
        self._dtype = dtype
        self._files: dict[str, Path] = {}
        self._read: set[str] = set()
        self._embedding, self._head = f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"
        for path in fetch_weights(spec):
            with _opened(path) as file:
                self._files.update(dict.fromkeys(file.keys(), path))

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        spec, tensor = self._spec, self._find(name)
        if tensor is None and spec.tied_head and name == self._embedding:
            tensor = self._find(self._head)
        packed = tensor is None or (tensor.dtype == torch.int8 and spec.quantization)
        if packed and len(shape) == 2 and (blocks := self.blocks(name.rpartition(".")[0], *shape)):
            tensor = blocks.widened()
        if tensor is None:
            raise ModelError(f"the weights of {spec.name} lack {name}")
        if tensor.shape != shape:
            raise ModelError(
                f"{name} of {spec.name} is {list(tensor.shape)}, but its config means {list(shape)}"
            )
        if spec.quantization and tensor.is_floating_point() and tensor.element_size() == 1:
            with self._module(name.removesuffix(".weight")) as find:
                tensor = scaled_fp8(tensor, find, spec.quantization.block_shape)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ModelError(
                f"{name} of {spec.name} is quantized ({tensor.dtype}) in a way that its config "
                "doesn't describe"
            )
        dtype = torch.float32 if name.endswith(KEPT_IN_FLOAT32) else self._dtype
        # A copy, so that nothing stays mapped from a file that may be replaced.
        return tensor.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)

    def blocks(self, module: str, rows: int, columns: int) -> Blocks | None:
        """A `BlockSource`."""
        if self._spec.quantization is None:
            return None
        with self._module(module) as find:
            blocks = read_blocks(self._spec.quantization.method, find, rows, columns)
            # GPTQ's writers add a bias of zeros to modules that have none.
            if (
                blocks
                and (bias := self._stored_as(f"{module}.bias"))
                and not self._mapped(bias).any()
            ):
                self._read.add(bias)
        return blocks

    def has_own_head(self) -> bool:
        """Whether a head is stored that isn't a copy of the embedding."""
        packed = (f"{self._spec.names.head}.{name}" for name in ("qweight", "weight_packed"))
        if any(map(self._stored_as, packed)):
            return True
        head = self._find(self._head)
        embedding = None if head is None else self._find(self._embedding)
        if embedding is None or head is None:
            return False
        return head.element_size() == 1 or not torch.equal(embedding, head)

    def unread(self) -> list[str]:
        left = (name for name in self._files.keys() - self._read if not _NEEDLESS.search(name))
        unused = self._spec.names.unused
        return sorted(name for name in left if not (unused and re.search(unused, name)))

    @contextmanager
    def _module(self, module: str) -> Iterator[Lookup]:
        try:
            yield lambda name: self._find(f"{module}.{name}")
        except ModelError:
            raise
        except (ValueError, IndexError) as error:
            raise ModelError(f"{module} of {self._spec.name} can't be read: {error}") from error

    def _find(self, name: str) -> Tensor | None:
        if (stored := self._stored_as(name)) is None:
            return (
                self._from_stack(*found.groups()) if (found := _OF_AN_EXPERT.match(name)) else None
            )
        self._read.add(stored)
        return self._mapped(stored)

    def _from_stack(self, module: str, index: str, matrix: str, part: str) -> Tensor | None:
        """One expert's gate, up or down, where a tensor holds all experts', and two of those."""
        name = f"{module}.{'down' if matrix == 'down' else 'gate_up'}_proj"
        stack = self._find(name if part == "weight" else f"{name}_{part}")
        if stack is None or stack.dim() < 2 or int(index) >= len(stack):
            return None
        own, names = stack[int(index)], self._spec.names.experts
        interleaved, second = bool(names and names.interleaved), int(matrix == "up")
        own = own.transpose(0, -1) if interleaved and part == "weight" else own
        if matrix == "down":
            return own
        return own[second::2] if interleaved else own.tensor_split(2)[second]

    def _stored_as(self, name: str) -> str | None:
        """Some checkpoints leave out the outermost prefix."""
        prefixes = (pair for pair in self._spec.names.prefixes if name.startswith(pair[0]))
        moved = (stored + name.removeprefix(usual) for usual, stored in prefixes)
        return next(filter(self._files.__contains__, (name, name.partition(".")[2], *moved)), None)

    def _mapped(self, stored: str) -> Tensor:
        with _opened(self._files[stored]) as file:
            tensor: Tensor = file.get_tensor(stored)
        return tensor


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise ModelError(f"{path} is damaged or incomplete: {error}") from error
