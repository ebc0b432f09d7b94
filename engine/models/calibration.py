"""A calibration's file: low-rank factors for the tokens that read spans, tied to one checkpoint."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from affix.engine.errors import ModelError
from affix.engine.models.checkpoint import fetch_weights
from affix.engine.models.low_rank import Factors
from affix.engine.models.spec import ModelSpec
from affix.utils.file_cache import file_digest

_FORMAT, _VERSION = "affix-calibration", "1"


@dataclass(frozen=True, slots=True)
class Calibration:
    factors: Factors
    most_spans: int
    """It was fitted on up to this many in a prompt, and acts on more as on these."""

    @property
    def digest(self) -> bytes:
        digest = hashlib.sha256(f"{_FORMAT} {_VERSION} {self.most_spans}".encode())
        for module, (a, b) in sorted(self.factors.items()):
            digest.update(module.encode() + a.tobytes() + b.tobytes())
        return digest.digest()

    def serialized(self, spec: ModelSpec) -> bytes:
        tensors = {
            f"{module}.{name}": np.ascontiguousarray(factor)
            for module, pair in self.factors.items()
            for name, factor in zip("ab", pair, strict=True)
        }
        facts = {"format": _FORMAT, "version": _VERSION, "model": spec.name}
        facts |= {"weights": weights_digest(spec), "most_spans": str(self.most_spans)}
        return save(tensors, facts | {"digest": self.digest.hex()})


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
            modules = {name.rpartition(".")[0] for name in file.keys()}  # noqa: SIM118
            factors = {m: (file.get_tensor(f"{m}.a"), file.get_tensor(f"{m}.b")) for m in modules}
        calibration = Calibration(factors, int(facts["most_spans"]))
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
    return calibration


def weights_digest(spec: ModelSpec) -> str:
    """Whatever they are rounded to as they load, and whatever their files are called."""
    digests = sorted(map(file_digest, fetch_weights(spec)))
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()


def check_calibrates(spec: ModelSpec) -> None:
    obstacles = {
        "recurrent layers": spec.recurrence,
        "latent attention": spec.latent,
        "attention sinks": spec.names.sinks,
        "ALiBi or learned positions": spec.position_encoding != "rope",
        "answers that are denoised behind a causal prompt": spec.canvas or spec.causal_block > 1,
        "spans that can't move": not spec.movable_spans,
    }
    if found := [name for name, present in obstacles.items() if present]:
        raise ModelError(
            f"calibration is not supported for {spec.family} models, which have {found[0]}"
        )
