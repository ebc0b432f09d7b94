"""Turns generated tokens into text as they come."""

import codecs
from collections.abc import Iterable, Sequence

from affix.engine.text.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4


class TextStream:
    """Never splits a character, and holds back text that may yet become a stop string.

    `context` is the end of the prompt. The stop string itself is left out of the text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Iterable[str] = (),
        skip_special_tokens: bool = True,
        context: Sequence[int] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._stops = [text for text in stop if text]
        self._skipped = tokenizer.special_tokens if skip_special_tokens else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._utf8.decode(b"".join(map(tokenizer.token_bytes, context[-_LONGEST_CHARACTER:])))
        self._drop_space = tokenizer.strips_first_space and not context
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        """Returns the text that this token makes final."""
        if self.stopped or token in self._skipped:
            return ""
        data = self._tokenizer.token_bytes(token)
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        return self._release(self._utf8.decode(data))

    def finish(self) -> str:
        """Returns what was held back."""
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        if not self._stops:
            return new
        text = self._held + new
        if found := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = min(_unfinished(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]


def _unfinished(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
