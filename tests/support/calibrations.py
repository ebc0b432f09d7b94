"""Calibrations of random factors, which change a tiny model's answers a lot."""

from functools import cache
from pathlib import Path
from uuid import uuid4

import numpy as np
import torch

from affix.engine.calibration.trainer import Trainer
from affix.engine.models.calibration import Calibration
from affix.engine.models.checkpoint import inspect_model
from support.tiny_models import _scratch, tiny_model

MOST_SPANS = 3


@cache
def random_calibration(model, seed=0):
    """Its file, and what that holds, for a family's tiny model or a path."""
    spec = inspect_model(model if isinstance(model, Path) else tiny_model(model))
    draw = np.random.default_rng(seed)
    fitted = Trainer(spec, torch.device("cpu"), MOST_SPANS).calibration.factors
    factors = {
        module: tuple(draw.normal(0, 0.15, each.shape).astype(np.float32) for each in pair)
        for module, pair in fitted.items()
    }
    calibration, path = Calibration(factors, MOST_SPANS), Path(_scratch().name, uuid4().hex)
    path.write_bytes(calibration.serialized(spec))
    return path, calibration
