"""What a prompt is made of before it is tokenized."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

SpanEncoding = Literal["primed", "head", "alone"]
Positions = Literal["packed", "schema"]


@dataclass(frozen=True, slots=True)
class Part:
    text: str
    span: bool = False
    """Whether its KV is computed once and shared."""
    lead_in: str | None = None
    """A span's own sample text to be encoded behind, in place of the request's."""


Content = str | Sequence[Part]


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: Content
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Other fields for the chat template, such as `tool_calls` and `name`."""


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
