"""Finds a model's files, and says what model they hold. None of its own code is ever run."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from affix.engine.errors import ModelError
from affix.engine.models import hub
from affix.engine.models.families.configs import describe
from affix.engine.models.families.gemma4 import denoising
from affix.engine.models.families.vision import read_vision
from affix.engine.models.quantized.config import read_quantization
from affix.engine.models.spec import ModelSpec, Quantization
from affix.utils.file_cache import file_digest

# Raise this when a change to the forward pass changes what KV means.
_KV_VERSION = 1

_TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_ROUNDINGS = {"int8": 8, "int4": 4}
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def inspect_model(
    source: str | Path, revision: str | None = None, quantization: str | None = None
) -> ModelSpec:
    """Describes a folder, a GGUF file or a hub model, and downloads no weights.

    `quantization` is what floating-point weights will be rounded to as they load.
    """
    if quantization is not None and quantization not in _ROUNDINGS:
        raise ModelError(f"unknown quantization {quantization!r}; use {' or '.join(_ROUNDINGS)}")
    spec = _inspect(str(source), revision)
    if quantization and spec.integer_bits:
        raise ModelError(f"{source} is already quantized ({spec.weight_type}): drop --quantization")
    return replace(spec, rounding=_ROUNDINGS[quantization]) if quantization else spec


def _inspect(name: str, revision: str | None) -> ModelSpec:
    folder, commit, in_gguf = Path(name).expanduser(), None, None
    if folder.is_dir():
        folder = folder.resolve()
    elif folder.exists() or ":" in name:
        folder, in_gguf, commit = _find_gguf(name, folder, revision)
    elif name.endswith(".gguf"):
        raise ModelError(
            f"there is no file {name}; one on the hub is named as in OWNER/NAME:Q4_K_M"
        )
    else:
        small_files = (*_TOKENIZER_FILES, *_PROCESSOR_FILES, "generation_config.json", _INDEX)
        folder = hub.fetch_description(name, revision, small_files)
        commit = folder.name
    if not (folder / "config.json").is_file():
        hint = "; name one of its GGUF files" if any(folder.glob("*.gguf")) else ""
        raise ModelError(f"{name} has no config.json{hint}")
    settings = _read_json(folder / "config.json")
    try:
        stored = in_gguf or read_quantization(settings)
        return replace(_describe(settings, name, folder, commit), quantization=stored)
    except ModelError as error:
        raise ModelError(f"{name} can't be served: {error}") from error
    except Exception as error:
        # transformers' validation raises errors of many unrelated classes.
        reason = f"{error} is missing" if type(error) is KeyError else " ".join(str(error).split())
        raise ModelError(f"{name} has an invalid config.json: {reason}") from error


def _find_gguf(
    name: str, path: Path, revision: str | None
) -> tuple[Path, Quantization, str | None]:
    from affix.engine.models.gguf import source

    repository, _, wanted = name.partition(":")
    try:
        if path.exists():
            return source.describe_file(path)
        return source.describe_on_hub(repository, wanted, revision)
    except ModelError as error:
        raise ModelError(f"{name} can't be served: {error}") from error


def fetch_weights(spec: ModelSpec) -> list[Path]:
    """The model's safetensors files or its GGUF files, downloaded if need be."""
    if spec.quantization and (parts := spec.quantization.files):
        repository, commit = spec.name.partition(":")[0], spec.commit
        return [
            hub.fetch_file(repository, commit, part) if commit else Path(part) for part in parts
        ]
    files = [_WEIGHTS]
    if (spec.folder / _INDEX).exists() and not (spec.folder / _WEIGHTS).exists():
        shards = _read_json(spec.folder / _INDEX).get("weight_map")
        if not shards or not isinstance(shards, dict):
            raise ModelError(f"{spec.folder / _INDEX} has no weight_map")
        files = sorted(set(map(str, shards.values())))
    if spec.commit:
        hub.fetch_files(spec.name, spec.folder, files)
    for file in files:
        if not (spec.folder / file).is_file():
            raise ModelError(f"{spec.name} has no {file}; only safetensors weights are read")
    return [spec.folder / file for file in files]


def model_identity(
    spec: ModelSpec, dtype: str, random_weights: bool = False, kv_dtype: str | None = None
) -> str:
    """A hash of all that KV depends on. It is the same wherever the files lie."""
    files = [spec.folder / name for name in ("config.json", *_TOKENIZER_FILES)]
    files += [] if random_weights else fetch_weights(spec)
    digests = {file.name: file_digest(file) for file in files if file.is_file()}
    facts: list[object] = [_KV_VERSION, dtype, digests]
    if spec.quantization and spec.quantization.files:
        facts[2] = list(digests.values())  # People rename GGUF files.
    if spec.rounding or kv_dtype not in (None, dtype):
        facts += [spec.rounding, kv_dtype or dtype]
    if spec.finer_rounding != spec.rounding:
        facts.append(spec.finer_rounding)
    if spec.uses_long_context:
        facts.append("long context")
    if not spec.uniform_cache:
        facts.append([repr(cache) for cache in spec.caches])
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _describe(settings: dict[str, Any], name: str, folder: Path, commit: str | None) -> ModelSpec:
    generation = _read_json(folder / "generation_config.json")
    text = settings.get("text_config") or {}
    make = partial(
        ModelSpec,
        name=name,
        folder=folder,
        commit=commit,
        stored_dtype=settings.get("dtype") or settings.get("torch_dtype") or text.get("dtype"),
        eos_tokens=_eos_tokens(settings, text, generation),
    )
    spec = describe(settings, make)
    defaults = {**spec.request_defaults, **request_defaults(generation, spec.diffusion)}
    canvas = spec.canvas and denoising(spec.canvas, generation)
    spec = replace(spec, request_defaults=defaults, canvas=canvas)
    has_processor = any((folder / name).exists() for name in _PROCESSOR_FILES)
    if has_processor and (vision := read_vision(spec, settings)):
        older = not (folder / "chat_template.jinja").exists()
        template = _read_json(folder / "chat_template.json").get("chat_template") if older else None
        spec = replace(spec, vision=replace(vision, chat_template=template))
    return replace(spec, mask_token=_mask_token(folder)) if spec.masked_lm else spec


def _eos_tokens(*configs: dict[str, Any]) -> tuple[int, ...]:
    tokens: list[int] = []
    for config in configs:
        listed = config.get("eos_token_id")
        tokens += [listed] if isinstance(listed, int) else listed or []
    return tuple(dict.fromkeys(tokens))


def _mask_token(folder: Path) -> int:
    """A masked LM's config doesn't name its mask; its tokenizer does."""
    mask = _read_json(folder / "tokenizer_config.json").get("mask_token") or "[MASK]"
    text = mask["content"] if isinstance(mask, dict) else mask
    for token in _read_json(folder / "tokenizer.json").get("added_tokens", ()):
        if token["content"] == text:
            return int(token["id"])
    raise ModelError(f"its tokenizer.json has no mask token {text}")


def _read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object")
    return content


logger = logging.getLogger(__name__)

# Those that vLLM applies, each with the request's name for it and the values that a request takes.
_FIELDS: dict[str, tuple[str, type, float, float]] = {
    "temperature": ("temperature", float, 0, 100),
    "top_p": ("top_p", float, 0, 1),
    "top_k": ("top_k", int, -1, 2**31 - 1),
    "min_p": ("min_p", float, 0, 1),
    "repetition_penalty": ("repetition_penalty", float, 0.01, 100),
    "max_new_tokens": ("max_tokens", int, 1, 2**31 - 1),
}


def request_defaults(generation: Mapping[str, Any], diffusion: bool) -> dict[str, float]:
    """A value that no request could have is left out, since the model is still worth serving."""
    defaults = {}
    for key, (name, kind, least, most) in _FIELDS.items():
        value = generation.get(key)
        if value is None or (diffusion and name == "repetition_penalty"):
            continue
        if type(value) in (int, kind) and least <= value <= most:
            defaults[name] = value
        else:
            logger.warning("generation_config.json's %s of %r is ignored", key, value)
    return defaults
