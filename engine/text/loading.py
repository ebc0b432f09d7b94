"""Loads a checkpoint's tokenizer, never running the checkpoint's code."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from affix.engine.errors import ModelError
from affix.policies.formats.records import read_text

_REMOTE_CODE_MODELS = {"llada", "llada2_moe", "dream", "sdar", "sdar_moe"}


def load_tokenizer(folder: Path) -> tuple[tokenizers.Tokenizer, Any]:
    """The pipeline, and transformers' tokenizer, which has the template and the tokens' roles."""
    names = ("tokenizer.json", "vocab.json", "tokenizer.model")
    if not any((folder / name).exists() for name in names):
        raise ModelError(f"{folder} has no tokenizer: expected one of {', '.join(names)}")
    try:
        pretrained = _loader(folder).from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )
        pipeline = _published(folder, pretrained)
    except Exception as error:  # tokenizers raises bare Exception for a damaged file
        raise ModelError(f"can't read the tokenizer in {folder}: {error}") from error
    # The other files may add tokens, or call some special.
    listed = pipeline.get_added_tokens_decoder()
    for id, token in sorted(pretrained.added_tokens_decoder.items()):
        if id not in listed or token.special > listed[id].special:
            pipeline.add_tokens([token])
    return pipeline, pretrained


def _published(folder: Path, pretrained: Any) -> Any:
    """transformers' classes for each model build pipelines of their own, which may differ."""
    from transformers import PreTrainedTokenizerFast

    if (folder / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if not hasattr(pretrained, "backend_tokenizer"):
        raise ValueError("it has no `tokenizers` implementation")
    if not (folder / "tokenizer.model").exists():
        return pretrained.backend_tokenizer
    converted = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
    # SentencePiece's file doesn't say whether a start token is added.
    converted.backend_tokenizer.post_processor = pretrained.backend_tokenizer.post_processor
    return converted.backend_tokenizer


def _loader(folder: Path) -> Any:
    import transformers  # Takes seconds, which importers of this package shouldn't pay.

    model_type = str(_read(folder / "config.json").get("model_type")).lower()
    names_remote_class = "auto_map" in _read(folder / "tokenizer_config.json")
    if model_type not in _REMOTE_CODE_MODELS and not names_remote_class:
        return transformers.AutoTokenizer
    if (folder / "tokenizer.json").exists():
        return transformers.PreTrainedTokenizerFast
    if model_type in ("dream", "sdar", "sdar_moe"):
        return transformers.Qwen2Tokenizer  # Their remote class is Qwen2's.
    return transformers.AutoTokenizer


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def read_chat_template(path: Path | None) -> str | None:
    """Raises `ValueError` for a file that no conversation could be rendered with."""
    if path is None:
        return None
    from jinja2 import TemplateSyntaxError, meta
    from transformers.utils.chat_template_utils import _compile_jinja_template

    text = read_text(path)
    try:
        parsed = _compile_jinja_template(text).environment.parse(text)
    except TemplateSyntaxError as error:
        raise ValueError(f"{path}, line {error.lineno}, isn't valid Jinja: {error}") from None
    if "messages" not in meta.find_undeclared_variables(parsed):
        raise ValueError(f"{path} isn't a chat template: it never reads `messages`")
    return text
