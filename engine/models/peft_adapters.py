"""LoRA adapters as the peft library saves them, in a folder or on the hub."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from affix.engine.errors import ModelError
from affix.engine.models import hub
from affix.engine.models.spec import ModelSpec
from affix.engine.requests.request import Lora

if TYPE_CHECKING:
    from affix.engine.models.low_rank import Factors

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# We apply these, or they only say how the factors were made. Any other option must be unset.
_ANY_VALUE = re.compile(
    r"lora_(alpha|dropout)|r|(rank|alpha|layers)_pattern|use_rslora|alora_invocation_tokens"
    r"|(target|exclude)_modules|layers_to_transform|fan_in_fan_out|ensure_weight_tying"
    r"|(eva|corda|loftq|astra|lora_ga|runtime)_config|megatron_core|qalora_group_size"
    r"|auto_mapping|base_model_name_or_path|revision|task_type|inference_mode|peft_version"
)
_SOME_VALUES: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    # The other ways, such as PiSSA, change the base model's weights too.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}


def inspect_adapter(source: str | Path) -> Lora:
    """Describes a folder, or downloads a hub NAME or NAME@REVISION. Raises `ModelError`."""
    folder, commit = Path(os.path.expanduser(source)), None
    if os.path.isdir(folder):
        name = str(folder.absolute())
    elif folder.is_absolute() or os.path.exists(folder) or str(source).startswith((".", "~")):
        raise ModelError(f"{source} is not a folder; give the one that holds {_CONFIG}")
    else:
        name, _, revision = str(source).partition("@")
        commit, files = hub.list_files(name, revision or None)
        if missing := {_CONFIG, _WEIGHTS}.difference(files):
            raise ModelError(f"{name} has no {min(missing)}")
    config, _, digest = _read(name, commit)
    return Lora(name, commit, digest, tuple(config.get("alora_invocation_tokens") or ()))


def read_factors(adapter: Lora, spec: ModelSpec) -> "Factors":
    from safetensors import SafetensorError
    from safetensors.torch import load

    config, weights, digest = _read(adapter.source, adapter.commit)
    if digest != adapter.digest:
        raise ModelError("its files have changed since it was loaded, so load it again")
    if spec.canvas or (spec.diffusion and adapter.invocation):
        kind = "activated adapters" if adapter.invocation else "adapters"
        raise ModelError(f"{kind} are not supported on {spec.family} models")
    try:
        tensors = load(weights)
    except SafetensorError as error:
        raise ModelError(f"its {_WEIGHTS} is damaged or incomplete: {error}") from error
    factors = {}
    for name in sorted(tensors):
        if not (found := _FACTOR.fullmatch(name)):
            raise ModelError(f"its tensor {name} is not supported, only lora_A and lora_B weights")
        if (usual := _usual_name(module := found[1], spec)) in factors:
            continue
        a, b = (tensors.get(f"base_model.model.{module}.lora_{part}.weight") for part in "AB")
        if a is None or b is None or (a.dim(), b.dim()) != (2, 2) or not len(a):
            raise ModelError(f"{module} needs a matrix lora_A and a matrix lora_B")
        a, b = a.float(), b.float() * _scale(config, module, len(a))
        if not (a.isfinite().all() and b.isfinite().all()):
            raise ModelError(f"its factors for {module} hold NaN or infinity")
        factors[usual] = a.numpy(), b.numpy()
    if not factors:
        raise ModelError(f"its {_WEIGHTS} holds no tensors")
    return factors


def _read(source: str, commit: str | None) -> tuple[dict[str, Any], bytes, bytes]:
    """The checked config, the weights' file, and a digest of the very bytes that were read."""

    def content(file: str) -> bytes:
        path = hub.fetch_file(source, commit, file) if commit else Path(source, file)
        try:
            return path.read_bytes()
        except OSError as error:
            pickled = file == _WEIGHTS and path.with_suffix(".bin").exists()
            reason = "pickles aren't read, so save it again" if pickled else error.strerror
            raise ModelError(f"can't read {path}: {reason}") from error

    text = content(_CONFIG)
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{_CONFIG} of {source} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ModelError(f"{_CONFIG} of {source} should hold a JSON object")
    if fault := next(_faults(config), None):
        raise ModelError(f"{_CONFIG} of {source}: {fault}")
    digest = hashlib.sha256(b"lora " + hashlib.sha256(text).digest())
    digest.update(weights := content(_WEIGHTS))
    return config, weights, digest.digest()


def _faults(config: dict[str, Any]) -> Iterator[str]:
    for name, value in {"peft_type": None, **config}.items():
        if name in _SOME_VALUES:
            refused = value not in _SOME_VALUES[name]
        else:
            refused = bool(value) and not _ANY_VALUE.fullmatch(name)
        if refused:
            yield f"{name} = {json.dumps(value)[:80]} is not supported"
    tokens, alphas = config.get("alora_invocation_tokens") or [], config.get("alpha_pattern") or {}
    if not isinstance(tokens, list) or not all(type(t) is int and 0 <= t < 2**31 for t in tokens):
        yield "alora_invocation_tokens must be a list of token ids"
    if not isinstance(config.get("use_rslora") or False, bool):
        yield "use_rslora must be true or false"
    numbers: list[Any] = [*alphas.values()] if isinstance(alphas, dict) else [None]
    numbers.append(config.get("lora_alpha"))
    if not all(type(number) in (int, float) and abs(number) < 1e30 for number in numbers):
        yield "lora_alpha, and each value of alpha_pattern, must be a number"


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    alphas = config.get("alpha_pattern") or {}
    try:
        own = [alphas[key] for key in alphas if re.fullmatch(rf"(.*\.)?({key})", module)]
    except re.error as error:
        raise ModelError(f"its alpha_pattern has an invalid expression: {error}") from error
    alpha: float = own[0] if own else config["lora_alpha"]
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _usual_name(module: str, spec: ModelSpec) -> str:
    """Multimodal models nest the text model, and one without its head lacks the first prefix."""
    for usual, stored in spec.names.prefixes:
        if module.startswith(stored):
            return usual + module.removeprefix(stored)
    outermost, _, rest = spec.names.layer.partition(".")
    return f"{outermost}.{module}" if module.startswith(f"{rest}.") else module
