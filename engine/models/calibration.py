"""A calibration's file: corrections to the KV of spans that moved, tied to one checkpoint."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from affix.engine.errors import ModelError
from affix.engine.models.checkpoint import fetch_weights
from affix.engine.models.spec import ModelSpec
from affix.utils.file_cache import file_digest

_FORMAT, _VERSION = "affix-calibration", "1"


@dataclass(frozen=True, slots=True)
class Calibration:
    corrections: Sequence[NDArray[np.float32]]
    """Each layer's, as `AttentionPlan.attend` takes it."""
    reach: int
    """It was fitted on positions up to this, and takes later ones for it."""

    @property
    def digest(self) -> bytes:
        digest = hashlib.sha256(f"{_FORMAT} {_VERSION} {self.reach}".encode())
        for layer in self.corrections:
            digest.update(layer.tobytes())
        return digest.digest()

    def serialized(self, spec: ModelSpec) -> bytes:
        tensors = {f"layers.{index}": own for index, own in enumerate(self.corrections)}
        facts = {"format": _FORMAT, "version": _VERSION, "model": spec.name}
        facts |= {"weights": weights_digest(spec), "reach": str(self.reach)}
        return save(tensors, facts | {"digest": self.digest.hex()})


def correction_shape(spec: ModelSpec, layer: int) -> tuple[int, ...]:
    kv_heads, head_dim = spec.head_shape(layer)
    return kv_heads, 2, head_dim


def read_calibration(path: str | Path, spec: ModelSpec) -> Calibration:
    check_calibrates(spec)
    if not Path(path).is_file():
        raise ModelError(f"there is no calibration file {path}")
    try:
        with safe_open(path, "numpy") as file:
            facts = file.metadata() or {}
            if facts.get("format") != _FORMAT:
                raise ModelError(f"{path} is not a calibration; `affix calibrate` makes one")
            if (version := facts.get("version")) != _VERSION:
                raise ModelError(f"{path} has format {version}; this Affix reads only {_VERSION}")
            layers = [file.get_tensor(f"layers.{index}") for index in range(len(file.keys()))]
        calibration = Calibration(layers, int(facts["reach"]))
        if calibration.digest.hex() != facts["digest"]:
            raise ValueError("its contents don't match its checksum")
    except ModelError:
        raise
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{path} is damaged, or is not a calibration: {error}") from error
    if facts.get("weights") != weights_digest(spec):
        raise ModelError(
            f"{path} calibrates other weights than {spec.name}'s: it was made for "
            f"{facts.get('model')}. Run `affix calibrate` for this model"
        )
    # The kernels check no bounds.
    wanted = [(correction_shape(spec, index), np.float32) for index in range(spec.layers)]
    if [(own.shape, own.dtype) for own in layers] != wanted or calibration.reach < 1:
        raise ModelError(f"{path} doesn't fit the layers and heads of {spec.name}")
    return calibration


def weights_digest(spec: ModelSpec) -> str:
    """Whatever they are rounded to as they load, and whatever their files are called."""
    digests = sorted(map(file_digest, fetch_weights(spec)))
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()


def check_calibrates(spec: ModelSpec) -> None:
    obstacles = {
        "recurrent layers": spec.recurrence,
        "latent attention": spec.latent,
        "learned positions": spec.position_encoding == "learned",
        "answers that are denoised behind a causal prompt": spec.canvas or spec.causal_block > 1,
        "spans that can't move": not spec.movable_spans,
    }
    if found := [name for name, present in obstacles.items() if present]:
        raise ModelError(
            f"calibration is not supported for {spec.family} models, which have {found[0]}"
        )
