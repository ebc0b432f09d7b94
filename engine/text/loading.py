"""Loads a checkpoint's tokenizer through transformers, never running the checkpoint's code."""

import json
from pathlib import Path
from typing import Any

from affix.engine.errors import ModelError

_REMOTE_CODE_MODELS = {"llada", "dream"}


def load_pretrained(folder: Path) -> Any:
    """Returns a transformers tokenizer that has a `backend_tokenizer`."""
    names = ("tokenizer.json", "vocab.json", "tokenizer.model")
    if not any((folder / name).exists() for name in names):
        raise ModelError(f"{folder} has no tokenizer: expected one of {', '.join(names)}")
    try:
        pretrained = _loader(folder).from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
    except Exception as error:  # tokenizers raises bare Exception for a damaged file
        raise ModelError(f"can't read the tokenizer in {folder}: {error}") from error
    if not hasattr(pretrained, "backend_tokenizer"):
        raise ModelError(f"the tokenizer in {folder} has no `tokenizers` implementation")
    return pretrained


def _loader(folder: Path) -> Any:
    import transformers  # Takes seconds, which importers of this package shouldn't pay.

    model_type = str(_read(folder / "config.json").get("model_type")).lower()
    names_remote_class = "auto_map" in _read(folder / "tokenizer_config.json")
    if model_type not in _REMOTE_CODE_MODELS and not names_remote_class:
        return transformers.AutoTokenizer
    if (folder / "tokenizer.json").exists():
        return transformers.PreTrainedTokenizerFast
    if model_type == "dream":
        return transformers.Qwen2Tokenizer  # Dream's remote class is Qwen2's by another name.
    return transformers.AutoTokenizer


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
