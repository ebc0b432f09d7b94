"""Writes the tokenizer that a GGUF file describes, as a checkpoint's folder would hold it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from affix.engine.errors import ModelError

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_TEMPLATE = "tokenizer.chat_template"

# A file only names its way of splitting text. These are the patterns of the models' own files.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_CONTRACTIONS_AND_WORDS = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_PATTERNS = {
    "llama-bpe": _CONTRACTIONS_AND_WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,
    "qwen2": _CONTRACTIONS_AND_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,
    "qwen35": _CONTRACTIONS
    + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|"
    + _SPACES,
    "gpt-4o": _CASED_WORDS + _CONTRACTIONS + r"?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES,
    "tekken": _CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES,
    "deepseek-v3": r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    + r"| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
}
_PATTERNS["dbrx"] = _PATTERNS["glm4"] = _PATTERNS["llama-bpe"]
# DeepSeek first sets apart numbers, then Chinese and Japanese.
_EARLIER_PATTERNS = {"deepseek-v3": (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+")}
_SPLITS = (*_PATTERNS, "smollm", "gpt-2")
_ALIASES = {
    "llama3": "llama-bpe",
    "llama-v3": "llama-bpe",
    "deepseek-r1-qwen": "qwen2",
    "smaug-bpe": "dbrx",
    "refact": "smollm",
    "starcoder": "smollm",
    "granite-docling": "gpt-2",
}
# These take a word that is a token as it is, and open a prompt with their start token.
_LIKE_LLAMA_3 = ("llama-bpe", "tekken")
_NEVER_STRIP = ("<unk>", "<s>", "<|endoftext|>")
# A file lists only some of the tokens that end an answer, so llama.cpp knows them by their text.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    *("<|return|>", "<|call|>", "<turn|>", "<|tool_response>"),
}
# Gemma 4's control tokens that the converter marks as text, for llama.cpp's parser to see them.
_SHOWN = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'}
# In other vocabularies these are text: to Qwen and Gemma, `</s>` is HTML.
_ENDS_IF_CONTROL = {"</s>", "<eos>", "<EOT>", "<fim_pad>", "<reponame>"}


def end_tokens(metadata: Mapping[str, Any]) -> list[int]:
    typed = enumerate(_typed_tokens(metadata))
    controls = {token: id for id, (token, kind) in typed if kind == _CONTROL}
    ends = _ENDS | _ENDS_IF_CONTROL
    if "<|return|>" in controls:  # In Harmony, an answer goes on after a message's end.
        ends -= {"<|end|>"}
    return [id for token, id in controls.items() if token in ends]


def _typed_tokens(metadata: Mapping[str, Any]) -> list[tuple[str, int]]:
    """Some converters marked an end token as text."""
    tokens = metadata["tokenizer.ggml.tokens"]
    kinds = metadata.get("tokenizer.ggml.token_type") or [1] * len(tokens)
    controls = _ENDS | _SHOWN if metadata["tokenizer.ggml.model"] == "gemma4" else _ENDS
    return [(t, _CONTROL if t in controls else kind) for t, kind in zip(tokens, kinds, strict=True)]


def write_tokenizer(metadata: Mapping[str, Any], folder: Path) -> None:
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens: list[str] = own["tokens"]
    split = _ALIASES.get(own.get("pre", ""), own.get("pre"))
    pairs = [tuple(merge.split(" ")) for merge in own.get("merges", [])]
    if own["model"] == "gpt2":
        tokenizer = _byte_level(tokens, pairs, split)
    elif own["model"] == "llama":
        pairs = _pairs_by_score(tokens, own["scores"])
        tokenizer = _sentencepiece(tokens, pairs, own.get("add_space_prefix", True))
    elif own["model"] == "gemma4":
        tokenizer = _sentencepiece(tokens, pairs, space_prefix=False)
    else:
        raise ModelError(
            f"the GGUF tokenizer {own['model']!r} is not supported, only gpt2, llama, gemma4"
        )
    # Phi-3's markers swallow the space after them, which a file has no way to say.
    strips = metadata.get("general.architecture") == "phi3" and own["model"] == "llama"
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != _USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in _NEVER_STRIP,
            )
            for token, kind in _typed_tokens(metadata)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown"}
    ids = {role: own.get(f"{name}_token_id", -1) for role, name in roles.items()}
    settings: dict[str, Any] = {
        role: tokens[id] for role, id in ids.items() if 0 <= id < len(tokens)
    }
    opens = own.get("add_bos_token", own["model"] == "llama" or split in _LIKE_LLAMA_3)
    # Early Gemma 4 files say otherwise, but the model needs its start token.
    if (opens or own["model"] == "gemma4") and "bos_token" in settings:
        start = {"id": "start", "ids": [ids["bos_token"]], "tokens": [settings["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing("start $A", special_tokens=[start])
    templates = [
        {"name": key.removeprefix(_TEMPLATE)[1:] or "default", "template": template}
        for key, template in metadata.items()
        if template and f"{key}.".startswith(f"{_TEMPLATE}.")
    ]
    if templates:
        is_plain = [each["name"] for each in templates] == ["default"]
        settings["chat_template"] = metadata[_TEMPLATE] if is_plain else templates
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _byte_level(tokens: list[str], pairs: list[Any], split: str | None) -> Tokenizer:
    if split not in _SPLITS:
        raise ModelError(
            f"the GGUF pre-tokenizer {split!r} is not supported, only {', '.join(_SPLITS)}"
        )
    tokenizer = _bpe(tokens, pairs, ignore_merges=split in (*_LIKE_LLAMA_3, "glm4"))
    steps: list[Any] = [
        splitters.ByteLevel(add_prefix_space=False, use_regex=split not in _PATTERNS)
    ]
    if split in _PATTERNS:
        patterns = (*_EARLIER_PATTERNS.get(split, ()), _PATTERNS[split])
        steps[:0] = [splitters.Split(Regex(pattern), "isolated") for pattern in patterns]
    elif split == "smollm":
        steps.insert(0, splitters.Digits(individual_digits=True))
    if split in ("qwen2", "qwen35"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = splitters.Sequence(steps), decoders.ByteLevel()
    return tokenizer


def _pairs_by_score(tokens: list[str], scores: list[float]) -> list[Any]:
    """SentencePiece joins whichever neighbours make the token with the highest score."""
    known = set(tokens)
    return [
        (token[:cut], token[cut:])
        for _, token in sorted(zip(scores, tokens, strict=True), key=lambda pair: -pair[0])
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]


def _sentencepiece(tokens: list[str], pairs: list[Any], space_prefix: bool) -> Tokenizer:
    tokenizer = _bpe(tokens, pairs, byte_fallback=True)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    if space_prefix:
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), tokenizer.normalizer]
        )
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _bpe(tokens: list[str], pairs: list[Any], **options: Any) -> Tokenizer:
    try:
        return Tokenizer(
            models.BPE({token: id for id, token in enumerate(tokens)}, pairs, **options)
        )
    except Exception as error:  # tokenizers raises bare Exception
        raise ModelError(f"its tokenizer is damaged: {error}") from error
