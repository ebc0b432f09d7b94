"""From text to tokens, with control text kept as text, and from generated tokens back to text.

The tokenizer is loaded without running any of the checkpoint's code.
"""

import codecs
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import tokenizers

from affix.engine.errors import ModelError, RequestError
from affix.engine.text.template import ChatTemplate, ControlText
from affix.utils.memo import Memo

_CACHED_CHARACTERS = 16_000_000
# Tokenizing takes some 150 bytes for each character, so doubtful text is counted in pieces.
_PIECE_CHARACTERS = 1 << 16
_USUAL_TOKEN_CHARACTERS = 6
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_MARKER_SHAPE = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>")
# Those of gpt-oss, GLM and Gemma 4. A checkpoint's list of end tokens may lack them.
_OTHER_ENDS = ("<|return|>", "<|call|>", "<|observation|>", "<|tool_response>")
_REASONING_TAGS = ("<think>", "</think>")
_REMOTE_CODE_MODELS = {"llada", "llada2_moe", "dream", "sdar", "sdar_moe"}
_LONGEST_CHARACTER = 4
# Decoded text never holds one.
_SURROGATES = range(0xD800, 0xE000)


class Tokenizer:
    def __init__(
        self,
        folder: Path,
        eos_tokens: Iterable[int] = (),
        mask_token: int | None = None,
        chat_template: str | None = None,
    ) -> None:
        self.backend, self._pretrained = _load(folder)
        self.backend.no_truncation()
        self.backend.no_padding()
        if chat_template is not None:
            self._pretrained.chat_template = chat_template
        self.template = ChatTemplate(self._pretrained)
        self._added = dict(sorted(self.backend.get_added_tokens_decoder().items()))
        self.special_tokens = frozenset(id for id, token in self._added.items() if token.special)

        ends = {*eos_tokens, self._pretrained.eos_token_id} - {None}
        self.control_tokens = self.special_tokens | {
            id for id in self._added if id in ends or id == mask_token or self._marks_turns(id)
        }
        self._controls = {self._added[id].content: id for id in self.control_tokens}
        self.control_text = ControlText(self._controls)
        self.stop_tokens: frozenset[int] = self._with_ends_of_turns(ends)
        self.start_tokens, self.end_tokens = self._wrapping()
        self.bos_token: int | None = self._pretrained.bos_token_id

        self._plain = {prefixed: self._text_only(prefixed) for prefixed in (False, True)}
        self._encoded: Memo[tuple[str, bool], tuple[int, ...]] = Memo(_CACHED_CHARACTERS)
        # Cached tokens point at these, rather than each holding an integer object of its own.
        self._ids = list(range(max(self.backend.get_vocab_size(), *self._added, 0) + 1))
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, *, dummy_prefix: bool = False) -> tuple[int, ...]:
        """Tokenizes text, control text included, as text, and adds nothing around it.

        `dummy_prefix` allows the space that SentencePiece-style tokenizers put before a prompt.
        """
        return self._encoded.get(
            (text, dummy_prefix), len(text), lambda: self._encode(text, dummy_prefix)
        )

    def encode_in_pieces(self, text: str) -> tuple[int, ...]:
        """For a text of any length: the library takes a hundred times its size in memory."""
        tokens: list[int] = []
        start = 0
        while start < len(text):
            end = start + _PIECE_CHARACTERS
            if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
                end = space
            tokens += self.encode(text[start:end])
            start = end
        return tuple(tokens)

    def far_exceeds(self, texts: Sequence[str], tokens: int) -> bool:
        """Whether the texts surely take more than that many tokens. It costs by `tokens` alone.

        False says little. Cuts add tokens and templates drop text, so the count must be double.
        """
        characters = sum(map(len, texts))
        if characters <= max(_PIECE_CHARACTERS, _USUAL_TOKEN_CHARACTERS * tokens):
            return characters > tokens and characters > tokens * self.longest_token
        if characters > tokens * self.longest_token:
            return True
        size = _PIECE_CHARACTERS
        pieces = (text[at : at + size] for text in texts for at in range(0, len(text), size))
        counts = accumulate(len(self._encode(piece, False)) - 1 for piece in pieces)
        return any(count > 2 * tokens for count in counts)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def token_bytes(self, id: int) -> bytes:
        """What the token adds in the middle of a text; nothing for an id without a token."""
        if (found := self._bytes.get(id)) is None:
            found = self._bytes[id] = self._spell(id)
        return found

    def control(self, text: str) -> tuple[int, tokenizers.AddedToken]:
        id = self._controls[text]
        return id, self._added[id]

    @cached_property
    def longest_token(self) -> int:
        """In characters, so a bound on the text that some number of tokens can hold."""
        return max(map(len, self.backend.get_vocab()))

    @cached_property
    def prefixes_after_controls(self) -> bool:
        """Whether the dummy prefix also follows each control token, as in older tokenizers."""
        if not self._controls:
            return False
        ids = self.backend.encode(min(self._controls) + "a", add_special_tokens=False).ids
        return tuple(ids[1:]) == self.encode("a", dummy_prefix=True) != self.encode("a")

    @cached_property
    def strips_first_space(self) -> bool:
        ids = self.encode("a", dummy_prefix=True)
        return b"".join(map(self.token_bytes, ids)) == b" a" and self.decode(ids) == "a"

    @cached_property
    def placeholder(self) -> int:
        """Holds a parameter's room: the unknown token, unless it has some other job too."""
        if "unk" in str(self._pretrained.unk_token).lower():
            return int(self._pretrained.unk_token_id)
        return (self.encode(" ") or self.encode("_"))[0]

    def _encode(self, text: str, dummy_prefix: bool) -> tuple[int, ...]:
        try:
            # Unlike `encode`, this skips offsets and releases the GIL.
            [encoded] = self._plain[dummy_prefix].encode_batch_fast([text], False)
        except (TypeError, UnicodeError):
            raise RequestError("the text has a lone surrogate, so isn't valid Unicode") from None
        ids = encoded.ids
        if not self.control_tokens.isdisjoint(ids):
            ids = [piece for id in ids for piece in self._as_text(id)]
        return tuple(map(self._ids.__getitem__, ids))

    def _as_text(self, id: int) -> list[int]:
        """Spells out a control token that the vocabulary's own merges produced."""
        if id not in self.control_tokens or id == self.placeholder:
            return [id]
        letters = self._plain[False].encode_batch_fast(list(self._added[id].content), False)
        return [piece for letter in letters for piece in letter.ids]

    def _text_only(self, dummy_prefix: bool) -> tokenizers.Tokenizer:
        """A tokenizer over the same model, in which no text matches a control token."""
        stages = {
            name: json.loads(stage.__getstate__())
            for name in ("normalizer", "pre_tokenizer")
            if (stage := getattr(self.backend, name)) is not None
        }
        empty = json.loads(tokenizers.Tokenizer(tokenizers.models.BPE()).to_str())
        plain = tokenizers.Tokenizer.from_str(
            json.dumps(empty | (stages if dummy_prefix else _without_prefix(stages)))
        )
        plain.model = self.backend.model
        plain.add_tokens(
            [
                tokenizers.AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                    special=id in self.control_tokens,
                )
                for id, token in self._added.items()
            ]
        )
        plain.encode_special_tokens = True
        return plain

    @cached_property
    def _turn_markers(self) -> str:
        conversations = (("system", "user"), ("user", "assistant", "user"), ("user", "tool"))
        return "\0".join(
            marker for roles in conversations for marker in self.template.markers(*roles) or ()
        )

    def _marks_turns(self, id: int) -> bool:
        """Some vocabularies don't flag their turn markers as special."""
        text = self._added[id].content
        if text.isspace() or text.isalnum() or text in _REASONING_TAGS:
            return False
        return text in self._turn_markers or bool(_MARKER_SHAPE.fullmatch(text))

    def _with_ends_of_turns(self, ends: set[int]) -> frozenset[int]:
        source, after_answer = (
            self.template.source or "",
            self.template.between("assistant", "user"),
        )
        match = self.control_text.pattern.match((after_answer or "").lstrip())
        texts = [*(text for text in _OTHER_ENDS if text in source), *([match[0]] if match else [])]
        ends = ends | {self._controls[text] for text in texts if text in self._controls}
        # In Harmony, it ends one of a turn's messages.
        return frozenset(ends - {self._controls.get("<|end|>")} if "<|call|>" in texts else ends)

    def _wrapping(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The tokens that the tokenizer puts before and after a text."""
        encoded = self.backend.encode("a", add_special_tokens=True)
        own = [index for index, added in enumerate(encoded.special_tokens_mask) if not added]
        if not own:
            return (), ()
        return tuple(encoded.ids[: own[0]]), tuple(encoded.ids[own[-1] + 1 :])

    def _spell(self, id: int) -> bytes:
        if id in self._added:
            return str(self._added[id].content).encode()
        token = self.backend.id_to_token(id)
        if token is None:
            return b""
        if self._byte_level and all(letter in _BYTE_OF_LETTER for letter in token):
            return bytes(_BYTE_OF_LETTER[letter] for letter in token)
        if match := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        lead = self.encode("a")
        return self.decode([*lead, id])[len(self.decode(lead)) :].encode()

    @cached_property
    def _byte_level(self) -> bool:
        decoder = self.backend.decoder
        return decoder is not None and b"ByteLevel" in decoder.__getstate__()


def _load(folder: Path) -> tuple[tokenizers.Tokenizer, Any]:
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


def _without_prefix(stage: Any) -> Any:
    """A serialized normalizer or pre-tokenizer, changed to add no space before a text."""
    if isinstance(stage, list):
        return [_without_prefix(item) for item in stage]
    if not isinstance(stage, dict):
        return stage
    if stage.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    off = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: off.get(key, _without_prefix(value)) for key, value in stage.items()}


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies write printable bytes as themselves, and the rest from U+0100."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {
        chr(256 + index): byte for index, byte in enumerate(others)
    }


_BYTE_OF_LETTER = _byte_alphabet()


class TextStream:
    """Never splits a character, and holds back text that may yet become a stop string.

    `context` is the end of the prompt. The stop string itself is left out of the text, and so is a
    first space, with `drop_space`. Stop strings count only past each tag of `stop_after` in turn,
    unless the text fails to begin with `stop_after_opener`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Iterable[str] = (),
        skip_special_tokens: bool = True,
        context: Sequence[int] = (),
        drop_space: bool = False,
        stop_after: Sequence[str] = (),
        stop_after_opener: str = "",
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = {text: text for text in stop if text}
        """Each as it would appear, and as it was given."""
        self._skipped = tokenizer.special_tokens if skip_special_tokens else frozenset()
        self._stand_ins: dict[int, str] = {}
        """For the skipped tokens that a stop string or a tag names, so that it can still match."""
        self._closers = list(stop_after) if self._stops else []
        self._opener = stop_after_opener if self._closers else ""
        """Each tag is emptied once it is no longer awaited."""
        if self._skipped:
            self._stops |= {self._with_stand_ins(text): text for text in self._stops}
            self._opener, *self._closers = map(self._with_stand_ins, (self._opener, *self._closers))
        self._hidden = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, context[-_LONGEST_CHARACTER:])))
        self._drop_space = drop_space or (tokenizer.strips_first_space and not context)
        self._held = ""
        self.may_stop = True
        self.stop_string: str | None = None

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int) -> str:
        """Returns the text that this token makes final."""
        if self.stopped:
            return ""
        if token in self._skipped:
            return self._release(self._stand_ins.get(token, ""))
        data = self._tokenizer.token_bytes(token)
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._release(self._utf8.decode(data))

    def finish(self) -> str:
        """Returns what was held back."""
        if self.stopped:
            return ""
        if self._opener:
            self._opener, self._closers = "", []
        text = self._release(self._utf8.decode(b"", final=True))
        held, self._held = self._held, ""
        return text + held.translate(self._hidden)

    def _with_stand_ins(self, stop: str) -> str:
        def stand_in(match: re.Match[str]) -> str:
            token, _ = self._tokenizer.control(match[0])
            if token not in self._skipped:
                return match[0]
            unused = _SURROGATES[len(self._stand_ins) % len(_SURROGATES)]
            return self._stand_ins.setdefault(token, chr(unused))

        return self._tokenizer.control_text.pattern.sub(stand_in, stop)

    def _release(self, new: str) -> str:
        if not self._stops:
            return new
        text = self._held + new
        if self._opener:
            opening = text.lstrip()
            if self._opener.startswith(opening) and opening != self._opener:
                self._held = text
                return ""
            self._closers = self._closers if opening.startswith(self._opener) else []
            self._opener = ""
        if not self._closers:
            return self._up_to_stop(text)
        closer, *later = self._closers
        start = text.find(closer)
        # The space after the tag is no part of the answer.
        if start >= 0 and (rest := text[start + len(closer) :].lstrip()):
            self._closers, self._held = later, ""
            return text[: -len(rest)].translate(self._hidden) + self._release(rest)
        safe = start if start >= 0 else partial_start(text, closer)
        self._held = text[safe:]
        return text[:safe].translate(self._hidden)

    def _up_to_stop(self, text: str) -> str:
        found = [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found and self.may_stop:
            start, stop = min(found)
            self.stop_string, self._held = self._stops[stop], ""
            return text[:start].translate(self._hidden)
        safe = min(partial_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe].translate(self._hidden)


def partial_start(text: str, marker: str) -> int:
    """Where the longest ending of `text` that begins `marker` starts; its length if none does."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
