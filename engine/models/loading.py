"""Builds a `Model` from safetensors files, or from random numbers."""

import logging
from contextlib import ExitStack
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from affix.engine.errors import ModelError
from affix.engine.models.checkpoint import fetch_weights
from affix.engine.models.fast_path.model import FastPathModel
from affix.engine.models.fast_path.support import unsupported
from affix.engine.models.formats.interface import TensorSource
from affix.engine.models.formats.selection import select_formats
from affix.engine.models.hardware import DTYPES, check_fits
from affix.engine.models.spec import ModelSpec
from affix.engine.models.transformer import Model
from affix.engine.models.weights import WeightReader

logger = logging.getLogger(__name__)


def load_model(
    spec: ModelSpec, device: torch.device, dtype: str, random_weights: bool = False
) -> Model:
    """Random weights are seeded, and serve to time a shape whose checkpoint isn't at hand."""
    check_fits(spec, dtype, device)
    formats = select_formats(spec, device, DTYPES[dtype])
    with ExitStack() as files:
        if random_weights:
            source = _random_tensors(device, DTYPES[dtype])
        else:
            source = _stored_tensors(spec, device, DTYPES[dtype], files)
        weights = WeightReader(spec, source, formats.layers, formats.head).read()
    model = Model(spec, weights)
    if formats.library is None:
        return model
    if obstacles := unsupported(model):
        logger.info("%s runs the Python pass, because of %s", spec.name, ", ".join(obstacles))
        return model
    return FastPathModel(spec, weights, formats.library, formats.most_native_rows)


def _stored_tensors(
    spec: ModelSpec, device: torch.device, dtype: torch.dtype, files: ExitStack
) -> TensorSource:
    holders: dict[str, Any] = {}
    for path in fetch_weights(spec):
        try:
            file = files.enter_context(safe_open(path, framework="pt"))
        except SafetensorError as error:
            raise ModelError(f"{path} is damaged or incomplete: {error}") from error
        holders.update(dict.fromkeys(file.keys(), file))

    def read(name: str, shape: tuple[int, ...]) -> Tensor:
        # Some checkpoints leave out the outermost prefix, or keep a tied table under the head.
        spellings = [name, name.partition(".")[2]]
        if spec.tied_head and name == f"{spec.names.embedding}.weight":
            spellings.append(f"{spec.names.head}.weight")
        stored = next((spelling for spelling in spellings if spelling in holders), None)
        if stored is None:
            raise ModelError(f"the weights of {spec.name} lack {name}")
        tensor: Tensor = holders[stored].get_tensor(stored)
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise ModelError(f"{spec.name} is quantized ({name} is {tensor.dtype}): not supported")
        if tensor.shape != shape:
            raise ModelError(
                f"{name} of {spec.name} is {list(tensor.shape)}, but its config means {list(shape)}"
            )
        # A copy, so that nothing stays mapped from a file that may be replaced.
        return tensor.to(device, dtype, copy=True)

    return read


def _random_tensors(device: torch.device, dtype: torch.dtype) -> TensorSource:
    generator = torch.Generator(device).manual_seed(0)

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        is_norm = len(shape) == 1 and name.endswith(".weight")
        tensor = torch.empty(shape, device=device, dtype=dtype)
        return tensor.normal_(1.0 if is_norm else 0.0, 0.02, generator=generator)

    return draw
