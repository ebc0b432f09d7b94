"""Calibrations of random numbers, which change a tiny model's answers a lot."""

from functools import cache
from pathlib import Path
from uuid import uuid4

import numpy as np

from affix.engine.models.calibration import Calibration, correction_shape
from affix.engine.models.checkpoint import inspect_model
from support.tiny_models import _scratch, tiny_model

REACH = 120


@cache
def random_calibration(model, seed=0):
    """Its file, and what that holds, for a family's tiny model or a path."""
    spec = inspect_model(model if isinstance(model, Path) else tiny_model(model))
    draw, shapes = (
        np.random.default_rng(seed),
        (correction_shape(spec, n) for n in range(spec.layers)),
    )
    calibration = Calibration([np.float32(draw.normal(0, 0.01, each)) for each in shapes], REACH)
    path = Path(_scratch().name, uuid4().hex)
    path.write_bytes(calibration.serialized(spec))
    return path, calibration
