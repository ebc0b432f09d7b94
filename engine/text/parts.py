"""What a prompt is made of before it is tokenized."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from affix.engine.requests.layout import Shared

SpanEncoding = Literal["primed", "head", "alone"]
Positions = Literal["packed", "schema"]

DOCUMENT_SEPARATOR = "\n\n"


@dataclass(frozen=True, slots=True)
class Part:
    text: str
    span: bool = False
    """Whether its KV is computed once and shared."""
    lead_in: str | None = None
    """A span's own sample text to be encoded behind, in place of the request's."""
    slices: tuple[Shared, ...] = ()
    """For a span of a schema, its KV, which depends on more than its text."""


Content = str | Sequence[Part]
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
        if not part.span:
            private.append(part.text)
        elif part.text:
            parts += [*merged_parts("".join(private)), part]
            private.clear()
    return parts + merged_parts("".join(private))


def document_parts(text: str, matcher: Matcher | None = None) -> list[Part]:
    """A span, without the whitespace at its ends, so that it is the one a collection holds."""
    body = text.strip()
    before, _, after = text.partition(body) if body else (text, "", "")
    known = [part for _, part in matcher(body) if part.text == body] if matcher else []
    return merged_parts([Part(before), *(known or [Part(body, span=True)]), Part(after)])
