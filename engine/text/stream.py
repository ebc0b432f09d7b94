"""Turns generated tokens into text as they come."""

import codecs
import re
from collections.abc import Iterable, Sequence

from affix.engine.text.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4
# Decoded text never holds one.
_SURROGATES = range(0xD800, 0xE000)


class TextStream:
    """Never splits a character, and holds back text that may yet become a stop string.

    `context` is the end of the prompt. The stop string itself is left out of the text, and so is a
    first space, with `drop_space`. Stop strings count only past `stop_after`, which closes the
    reasoning, unless the text fails to begin with `stop_after_opener`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Iterable[str] = (),
        skip_special_tokens: bool = True,
        context: Sequence[int] = (),
        drop_space: bool = False,
        stop_after: str = "",
        stop_after_opener: str = "",
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = {text: text for text in stop if text}
        """Each as it would appear, and as it was given."""
        self._skipped = tokenizer.special_tokens if skip_special_tokens else frozenset()
        self._stand_ins: dict[int, str] = {}
        """For the skipped tokens that a stop string or a tag names, so that it can still match."""
        self._closer = stop_after if self._stops else ""
        self._opener = self._closer and stop_after_opener
        """Each tag is emptied once it is no longer awaited."""
        if self._skipped:
            self._stops |= {self._with_stand_ins(text): text for text in self._stops}
            self._opener, self._closer = map(self._with_stand_ins, (self._opener, self._closer))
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
            self._opener = self._closer = ""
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
            self._closer = self._closer if opening.startswith(self._opener) else ""
            self._opener = ""
        if not self._closer:
            return self._up_to_stop(text)
        start = text.find(self._closer)
        # The space after the tag is no part of the answer.
        if start >= 0 and (answer := text[start + len(self._closer) :].lstrip()):
            self._closer = ""
            return text[: -len(answer)].translate(self._hidden) + self._up_to_stop(answer)
        safe = start if start >= 0 else partial_start(text, self._closer)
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
