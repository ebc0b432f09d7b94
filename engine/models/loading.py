"""Builds a `Model` from a checkpoint's files, or from random numbers."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from affix.engine.models.calibration import Calibration
from affix.engine.models.fast_path import FastPathModel
from affix.engine.models.formats.interface import TensorSource
from affix.engine.models.formats.selection import Formats, select_formats
from affix.engine.models.gguf.tensors import GgufTensors
from affix.engine.models.hardware import DTYPES, check_fits
from affix.engine.models.native_layers import unsupported
from affix.engine.models.ranks import ALONE, Ranks
from affix.engine.models.spec import ModelSpec
from affix.engine.models.stored import StoredTensors
from affix.engine.models.transformer import Model
from affix.engine.models.weights import WeightReader, Weights

logger = logging.getLogger(__name__)

_NAMES_LOGGED = 8


def load_model(
    spec: ModelSpec,
    device: torch.device,
    dtype: str,
    random_weights: bool = False,
    ranks: Ranks = ALONE,
    calibration: Calibration | None = None,
) -> Model:
    """Random weights are seeded, and serve to time a shape whose checkpoint isn't at hand."""
    check_fits(spec, dtype, device, ranks=ranks.shard.size)
    if random_weights:
        spec = replace(spec, quantization=None)
        formats = select_formats(spec, device, DTYPES[dtype])
        source = random_tensors(device, DTYPES[dtype])
        weights = WeightReader(spec, source, formats.layers, formats.head, ranks).read()
    else:
        spec, formats, weights = _read_checkpoint(spec, device, DTYPES[dtype], ranks)
    if calibration:
        for layer, own in zip(weights.layers, calibration.corrections, strict=True):
            layer.correction = torch.from_numpy(own[ranks.shard.kv_heads(len(own))]).to(device)
    spec = ranks.shard.heads_of(spec)
    model = Model(spec, weights, ranks)
    if formats.library is None:
        return model
    if obstacles := unsupported(model):
        logger.info("%s runs the Python pass, because of %s", spec.name, ", ".join(obstacles))
        return model
    return FastPathModel(spec, weights, formats.library, formats.most_native_rows, ranks)


def _read_checkpoint(
    spec: ModelSpec, device: torch.device, dtype: torch.dtype, ranks: Ranks
) -> tuple[ModelSpec, Formats, Weights]:
    stored: StoredTensors | GgufTensors
    if spec.quantization and spec.quantization.method == "gguf":
        stored = GgufTensors(spec, device, dtype)
        spec = stored.stored_spec()
    else:
        stored = StoredTensors(spec, device, dtype)
        if spec.tied_head and stored.has_own_head():
            logger.warning("%s ties its head but stores another, which is used", spec.name)
            spec = replace(spec, tied_head=False)
    formats = select_formats(spec, device, dtype, stored.blocks)
    weights = WeightReader(spec, stored, formats.layers, formats.head, ranks).read()
    if not ranks.shard.rank and (unread := stored.unread()):
        logger.warning(
            "the config of %s has no use for %d of its tensors, so answers may be wrong: %s",
            spec.name,
            len(unread),
            ", ".join(unread[:_NAMES_LOGGED]),
        )
    return spec, formats, weights


def random_tensors(device: torch.device, dtype: torch.dtype) -> TensorSource:
    generator = torch.Generator(device).manual_seed(0)

    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        is_norm = len(shape) == 1 and name.endswith((".weight", "scale", "scalar"))
        tensor = torch.empty(shape, device=device, dtype=dtype)
        return tensor.normal_(1.0 if is_norm else 0.0, 0.02, generator=generator)

    return draw
