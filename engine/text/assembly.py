"""Lays text, tokens and spans out as segments, left to right."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from affix.engine.requests.layout import Private, Segment, Shared
from affix.engine.text.parts import Matcher, Part
from affix.engine.text.template import Fragment
from affix.engine.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class SpanSource:
    """Where one request's spans come from."""

    place: Callable[[Part], Sequence[Shared]] = lambda part: ()
    matcher: Matcher | None = None
    """It is shown text as the model will see it, so after the template and without its markers."""


_NO_SPANS = SpanSource()


class Assembler:
    """Neighbouring text is tokenized together, up to the next control token or span."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        start: Sequence[int] = (),
        *,
        opens_prompt: bool = False,
        spans: SpanSource = _NO_SPANS,
    ) -> None:
        self._tokenizer = tokenizer
        self._spans = spans
        self._segments: list[Segment] = []
        self._position = 0
        """Where `_tokens` begin."""
        self._tokens = list(start)
        self._text: list[str] = []
        self._dummy_prefix = opens_prompt
        self._strip_left = False

    def add(self, fragments: Iterable[Fragment]) -> None:
        for fragment in fragments:
            if isinstance(fragment, str):
                self.markup(fragment)
            elif fragment.span:
                for span in self._spans.place(fragment):
                    self.shared(span)
            else:
                self.text(fragment.text)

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
        self._tokenize()
        self._place(span)

    def skip_to(self, position: int) -> None:
        """Leaves a gap up to `position`, unless that is already taken."""
        self._tokenize()
        if position > self._position + len(self._tokens):
            self._close_private()
            self._position = position

    def finish(self) -> tuple[Segment, ...]:
        self._tokenize()
        self._close_private()
        return tuple(self._segments)

    def _place(self, span: Shared) -> None:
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

    def _tokenize(self, strip_right: bool = False) -> None:
        text = "".join(self._text)
        text = text.lstrip() if self._strip_left else text
        text = text.rstrip() if strip_right else text
        done = 0
        for start, part in self._spans.matcher(text) if self._spans.matcher else ():
            self._encode(text[done:start])
            for span in self._spans.place(part):
                self._place(span)
            done = start + len(part.text)
        self._encode(text[done:])
        self._text.clear()
        self._strip_left = False

    def _encode(self, text: str) -> None:
        if text:
            self._tokens += self._tokenizer.encode(text, dummy_prefix=self._dummy_prefix)
        self._dummy_prefix = False

    def _close_private(self) -> None:
        if self._tokens:
            self._segments.append(Private(tuple(self._tokens), self._position))
            self._position += len(self._tokens)
            self._tokens.clear()


def markup_tokens(tokenizer: Tokenizer, text: str, opens_prompt: bool = False) -> tuple[int, ...]:
    """Tokenizes text in which control tokens count as such."""
    assembler = Assembler(tokenizer, opens_prompt=opens_prompt)
    assembler.markup(text)
    return tuple(token for segment in assembler.finish() for token in segment.tokens)
