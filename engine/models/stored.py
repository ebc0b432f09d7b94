"""The tensors in a checkpoint's safetensors files, and which of them have been read."""

import re
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from affix.engine.errors import ModelError
from affix.engine.models.checkpoint import fetch_weights
from affix.engine.models.spec import ModelSpec

# Older checkpoints saved these, which follow from the config.
_BUFFERS = re.compile(r"\.(inv_freq|position_ids|attn\.bias|masked_bias)$")


class StoredTensors:
    """A `TensorSource`. `files` keeps the files open."""

    def __init__(
        self, spec: ModelSpec, device: torch.device, dtype: torch.dtype, files: ExitStack
    ) -> None:
        self._spec = spec
        self._device = device
        self._dtype = dtype
        self._holders: dict[str, Any] = {}
        self._read: set[str] = set()
        self._embedding, self._head = f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"
        for path in fetch_weights(spec):
            try:
                file = files.enter_context(safe_open(path, framework="pt"))
            except SafetensorError as error:
                raise ModelError(f"{path} is damaged or incomplete: {error}") from error
            self._holders.update(dict.fromkeys(file.keys(), file))

    def __call__(self, name: str, shape: tuple[int, ...]) -> Tensor:
        model, stored = self._spec.name, self._stored_as(name)
        if stored is None and self._spec.tied_head and name == self._embedding:
            stored = self._stored_as(self._head)
        if stored is None:
            raise ModelError(f"the weights of {model} lack {name}")
        self._read.add(stored)
        tensor = self._mapped(stored)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ModelError(f"{model} is quantized ({name} is {tensor.dtype}): not supported")
        if tensor.shape != shape:
            raise ModelError(
                f"{name} of {model} is {list(tensor.shape)}, but its config means {list(shape)}"
            )
        # A copy, so that nothing stays mapped from a file that may be replaced.
        return tensor.to(self._device, self._dtype, copy=True)

    def has_own_head(self) -> bool:
        """Whether a head is stored that isn't a copy of the embedding."""
        embedding, head = self._stored_as(self._embedding), self._stored_as(self._head)
        if embedding is None or head is None:
            return False
        self._read.add(head)
        first, second = self._mapped(embedding), self._mapped(head)
        return not torch.equal(first, second)

    def unread(self) -> list[str]:
        left = self._holders.keys() - self._read
        return sorted(name for name in left if not _BUFFERS.search(name))

    def _stored_as(self, name: str) -> str | None:
        """Some checkpoints leave out the outermost prefix."""
        return next(filter(self._holders.__contains__, (name, name.partition(".")[2])), None)

    def _mapped(self, stored: str) -> Tensor:
        tensor: Tensor = self._holders[stored].get_tensor(stored)
        return tensor
