"""What a prompt is made of, and how its text and spans are laid out as segments."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from affix.engine.requests.layout import Encoding, InputRange, Private, Segment, Shared, clipped

if TYPE_CHECKING:
    from affix.engine.text.tokenizer import Tokenizer

SpanEncoding = Literal["primed", "head", "alone"]
Positions = Literal["packed", "schema"]

DOCUMENT_SEPARATOR = "\n\n"


class ImageMarkup(NamedTuple):
    marker: str
    """What a chat template writes for an image."""
    padding: str = ""
    """Text on either side of its tokens."""


class PromptImage(NamedTuple):
    id: str
    """As a span."""
    encoding: Encoding
    """The tokens that stand for it, and their inputs."""
    markup: ImageMarkup


@dataclass(frozen=True, slots=True)
class Part:
    text: str
    span: bool = False
    """Whether its KV is computed once and shared."""
    lead_in: str | None = None
    """A span's own sample text to be encoded behind, in place of the request's."""
    slices: tuple[Shared, ...] = ()
    """For a span of a schema, its KV, which depends on more than its text."""
    image: PromptImage | None = None
    """In place of any text."""


Content = str | Sequence[Part]
Fragment = str | Part
"""A string's control text counts as control tokens. A part is only ever text."""
Matcher = Callable[[str], Iterable[tuple[int, Part]]]
"""The spans that some plain text holds, in order and apart, each with where it starts."""


@dataclass(frozen=True, slots=True)
class Document:
    """Retrieved text that is given beside the messages."""

    text: Content
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Other fields for the chat template, such as `title`."""


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: Content
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Other fields for the chat template, such as `tool_calls` and `name`."""


@dataclass(frozen=True, slots=True)
class MarkedMessage(Message):
    """Goes on after its content with pairs of our markup, such as a control token, and text."""

    marked: Sequence[tuple[str, str]] = ()


def span_id(text: str) -> str:
    """A span's public id, the same for every model."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def merged_parts(content: Content) -> list[Part]:
    """The parts with empty ones dropped and neighbouring private ones joined."""
    if isinstance(content, str):
        return [Part(content)] if content else []
    parts: list[Part] = []
    private: list[str] = []
    for part in content:
        if not (part.span or part.image):
            private.append(part.text)
        elif part.text or part.image:
            parts += [*merged_parts("".join(private)), part]
            private.clear()
    return parts + merged_parts("".join(private))


def document_parts(text: str, matcher: Matcher | None = None) -> list[Part]:
    """A span, without the whitespace at its ends, so that it is the one a collection holds."""
    body = text.strip()
    before, _, after = text.partition(body) if body else (text, "", "")
    known = [part for _, part in matcher(body) if part.text == body] if matcher else []
    return merged_parts([Part(before), *(known or [Part(body, span=True)]), Part(after)])


@dataclass(frozen=True, slots=True)
class Framing:
    """What a span is encoded among: tokens that shape its KV, and that no request reads."""

    head: tuple[int, ...] = ()
    tail: tuple[int, ...] = ()
    lead_in: Encoding | None = None
    """Unlike `head` and `tail`, it is computed once for all spans, and stored with none."""

    def encoding(self, tokens: tuple[int, ...], inputs: Sequence[InputRange] = ()) -> Encoding:
        whole, moved = (
            self.head + tokens + self.tail,
            clipped(inputs, 0, len(tokens), len(self.head)),
        )
        return Encoding(whole, len(self.head), self.lead_in, len(self.tail), moved)

    def image(self, image: PromptImage) -> Shared:
        return self.span(image.encoding.tokens, image.id, image.encoding.inputs)

    def span(self, tokens: tuple[int, ...], id: str, inputs: Sequence[InputRange] = ()) -> Shared:
        """Placed where it is encoded."""
        encoding, start = self.encoding(tokens, inputs), len(self.head)
        return Shared(encoding, start, start + len(tokens), encoding.offset + start, id)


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
        tokenizer: "Tokenizer",
        start: Sequence[int] = (),
        *,
        opens_prompt: bool = False,
        spans: SpanSource = _NO_SPANS,
    ) -> None:
        self.inputs: list[InputRange] = []
        """Those of the images that aren't spans."""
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
            elif fragment.image:
                self._image(fragment, fragment.image)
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

    def _image(self, part: Part, image: PromptImage) -> None:
        self.text(image.markup.padding)
        self._tokenize()
        if part.span:
            self.shared(*self._spans.place(part))
        else:
            tokens, at = image.encoding.tokens, self._position + len(self._tokens)
            self.inputs += clipped(image.encoding.inputs, 0, len(tokens), at)
            self._tokens += tokens
        self._dummy_prefix = self._tokenizer.prefixes_after_controls
        self.text(image.markup.padding)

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


def markup_tokens(tokenizer: "Tokenizer", text: str, opens_prompt: bool = False) -> tuple[int, ...]:
    """Tokenizes text in which control tokens count as such."""
    assembler = Assembler(tokenizer, opens_prompt=opens_prompt)
    assembler.markup(text)
    return tuple(token for segment in assembler.finish() for token in segment.tokens)
