"""Finds a model's files, and says what model they hold. None of its own code is ever run."""

import hashlib
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from affix.engine.errors import ModelError
from affix.engine.file_cache import file_digest
from affix.engine.models import hub
from affix.engine.models.spec import ModelSpec

# Raise this when a change to the forward pass changes what KV means.
_KV_VERSION = 1

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "falcon": "FalconForCausalLM",
    "mpt": "MptForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "llada": "LLaDAModelLM",
    "dream": "DreamModel",
    "modernbert": "ModernBertForMaskedLM",
}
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
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def inspect_model(source: str | Path, revision: str | None = None) -> ModelSpec:
    """Describes a folder or a hub model, and downloads no weights."""
    name, folder, commit = str(source), Path(source).expanduser(), None
    if folder.is_dir():
        folder = folder.resolve()
    elif folder.exists():
        raise ModelError(f"{name} is a file; give the folder with config.json and safetensors")
    else:
        small_files = (*_TOKENIZER_FILES, "generation_config.json", _INDEX)
        folder = hub.fetch_description(name, revision, small_files)
        commit = folder.name
    if not (folder / "config.json").is_file():
        raise ModelError(f"{name} has no config.json")
    settings = _read_json(folder / "config.json")
    try:
        return _describe(settings, name, folder, commit)
    except ModelError as error:
        raise ModelError(f"{name} can't be served: {error}") from error
    except Exception as error:
        # transformers' validation raises errors of many unrelated classes.
        reason = f"{error} is missing" if type(error) is KeyError else " ".join(str(error).split())
        raise ModelError(f"{name} has an invalid config.json: {reason}") from error


def fetch_weights(spec: ModelSpec) -> list[Path]:
    """The model's safetensors files, downloaded if need be."""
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


def model_identity(spec: ModelSpec, dtype: str, random_weights: bool = False) -> str:
    """A hash of all that KV depends on. It is the same wherever the files lie."""
    files = [spec.folder / name for name in ("config.json", *_TOKENIZER_FILES)]
    files += [] if random_weights else fetch_weights(spec)
    digests = {file.name: file_digest(file) for file in files if file.is_file()}
    return hashlib.sha256(json.dumps([_KV_VERSION, dtype, digests]).encode()).hexdigest()


def _describe(settings: dict[str, Any], name: str, folder: Path, commit: str | None) -> ModelSpec:
    family = _supported_family(settings)
    # Late, so that a model is refused before the seconds that transformers takes to import.
    from affix.engine.models.families.configs import describe

    make = partial(
        ModelSpec,
        name=name,
        folder=folder,
        commit=commit,
        family=family,
        stored_dtype=settings.get("dtype") or settings.get("torch_dtype"),
        eos_tokens=_eos_tokens(settings, _read_json(folder / "generation_config.json")),
    )
    spec = describe(family, settings, make)
    if min(spec.layers, spec.kv_heads, spec.head_dim) < 1 or spec.heads % spec.kv_heads:
        raise ValueError(f"{spec.layers} layers, {spec.heads} heads and {spec.kv_heads} KV heads")
    return replace(spec, mask_token=_mask_token(folder)) if spec.masked_lm else spec


def _supported_family(settings: dict[str, Any]) -> str:
    family = str(settings.get("model_type")).lower()
    if family not in _ARCHITECTURES:
        raise ModelError(
            f"model type {settings.get('model_type')!r} is not supported "
            f"(supported: {', '.join(_ARCHITECTURES)})"
        )
    if quantization := settings.get("quantization_config") or settings.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        how = f" ({method})" if method else ""
        raise ModelError(f"quantized weights{how} are not supported; use the original model")
    expected = _ARCHITECTURES[family]
    architectures = settings.get("architectures") or [expected]
    if expected.lower() not in map(str.lower, architectures):
        raise ModelError(f"the architecture {architectures[0]} is not supported, only {expected}")
    return family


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
