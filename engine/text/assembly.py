"""Lays text, tokens and spans out as segments, left to right."""

from collections.abc import Sequence
from dataclasses import replace

from affix.engine.requests.layout import Private, Segment, Shared
from affix.engine.text.tokenizer import Tokenizer


class Assembler:
    """Neighbouring text is tokenized together, up to the next control token or span."""

    def __init__(
        self, tokenizer: Tokenizer, start: Sequence[int] = (), *, opens_prompt: bool = False
    ) -> None:
        self._tokenizer = tokenizer
        self._segments: list[Segment] = []
        self._position = 0
        """Where `_tokens` begin."""
        self._tokens = list(start)
        self._text: list[str] = []
        self._dummy_prefix = opens_prompt
        self._strip_left = False

    def text(self, text: str) -> None:
        self._text.append(text)

    def markup(self, text: str) -> None:
        """Adds text in which control tokens count as such."""
        for index, piece in enumerate(self._tokenizer.control_text.pattern.split(text)):
            if index % 2 == 0:
                self._text.append(piece)
                continue
            id, token = self._tokenizer.control(piece)
            self._tokenize(strip_right=token.lstrip)
            self._tokens.append(id)
            self._dummy_prefix = self._tokenizer.prefixes_after_controls
            self._strip_left = token.rstrip

    def tokens(self, tokens: Sequence[int]) -> None:
        self._tokenize()
        self._tokens += tokens

    def shared(self, span: Shared) -> None:
        """Places the span next, as part of the last segment if it continues that slice."""
        self._close_private()
        start, position = span.start, self._position
        last = self._segments[-1] if self._segments else None
        if (
            isinstance(last, Shared)
            and (last.end, last.position + len(last)) == (start, position)
            and (last.encoding, last.span_id) == (span.encoding, span.span_id)
        ):
            self._segments.pop()
            start, position = last.start, last.position
        self._segments.append(replace(span, start=start, position=position))
        self._position += len(span)

    def skip_to(self, position: int) -> None:
        """Leaves a gap up to `position`, unless that is already taken."""
        self._tokenize()
        if position > self._position + len(self._tokens):
            self._close_private()
            self._position = position

    def finish(self) -> tuple[Segment, ...]:
        self._close_private()
        return tuple(self._segments)

    def _tokenize(self, strip_right: bool = False) -> None:
        text = "".join(self._text)
        text = text.lstrip() if self._strip_left else text
        text = text.rstrip() if strip_right else text
        if text:
            self._tokens += self._tokenizer.encode(text, dummy_prefix=self._dummy_prefix)
        self._text.clear()
        self._dummy_prefix = self._strip_left = False

    def _close_private(self) -> None:
        self._tokenize()
        if self._tokens:
            self._segments.append(Private(tuple(self._tokens), self._position))
            self._position += len(self._tokens)
            self._tokens.clear()


def markup_tokens(tokenizer: Tokenizer, text: str, opens_prompt: bool = False) -> tuple[int, ...]:
    """Tokenizes text in which control tokens count as such."""
    assembler = Assembler(tokenizer, opens_prompt=opens_prompt)
    assembler.markup(text)
    return tuple(token for segment in assembler.finish() for token in segment.tokens)
