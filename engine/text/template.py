"""Renders a model's chat template, keeping apart what it wrote and what the caller did.

Spans, and any control text of the caller's, go through the template as stand-ins: words that
nobody can guess. So all control text in the rendered string is the template's own.
"""

import inspect
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

from affix.engine.errors import RequestError
from affix.engine.text.controls import ControlText
from affix.engine.text.parts import (
    DOCUMENT_SEPARATOR,
    Content,
    Document,
    MarkedMessage,
    Message,
    Part,
    merged_parts,
)

Fragment = str | Part
"""A string's control text counts as control tokens. A part is only ever text."""

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_NO_CONTROLS = ControlText(())
_MAX_NESTING = 64
_SECRET = f"q{secrets.token_hex(10)}"
_STAND_IN = re.compile(rf"{_SECRET}(\d+)q")
# Some templates print today's date, which would change every span's key each day.
_FIXED_DATE = {"date_string": "26 Jul 2024", "strftime_now": datetime(2024, 7, 26).strftime}


class ChatTemplate:
    """Without a template, turns are plain text, one to a line."""

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self.source: str | None = self._source(tools=None)
        self._between: dict[tuple[str | None, str], str | None] = {}
        options = set(inspect.signature(pretrained.apply_chat_template).parameters)
        self._reserved = (options | {"self", "messages", "conversations"}) - {"documents"}

    def render(
        self,
        messages: Sequence[Message],
        controls: ControlText,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Document] = (),
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[Fragment]:
        if documents and "documents" in (variables or {}):
            raise RequestError("give documents or chat_template_kwargs.documents, not both")
        if documents and not self._takes_documents:
            messages, documents = _before_last_question(messages, documents), ()
        source = self._source(tools)
        self._check(source or "", messages, tools, variables or {})
        if source is None:
            lines: list[list[Fragment]] = [["\n", *merged_parts(m.content)] for m in messages]
            return [piece for line in lines for piece in line][1:]
        hidden = _StandIns(controls)
        knows_developer = "developer" in source
        try:
            text = self._pretrained.apply_chat_template(
                [hidden.message(message, knows_developer) for message in messages],
                tools=hidden.value(tools or None),
                chat_template=source,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                tokenize=False,
                **hidden.value(variables or {}),
                **({"documents": [*map(hidden.document, documents)]} if documents else {}),
            )
        except Exception as error:  # A template is a program, and may raise anything.
            cause = _STAND_IN.sub("…", str(error).partition("\n")[0])[:300]
            raise RequestError(f"the chat template refuses these messages: {cause}") from error
        return hidden.restore(text)

    def markers(self, *roles: str) -> list[str] | None:
        """The text before, between and after such turns, if the template keeps them in order."""
        turns = [Part(str(index), span=True) for index in range(len(roles))]
        messages = [Message(role, [turn]) for role, turn in zip(roles, turns, strict=True)]
        if self.source is None:
            return ["", *["\n"] * (len(roles) - 1), ""]
        with suppress(RequestError):
            pieces = self.render(messages, _NO_CONTROLS, variables=_FIXED_DATE)
            if pieces[1::2] == turns:
                return [piece for piece in pieces if isinstance(piece, str)]
        return None

    def between(self, before: str | None, after: str) -> str | None:
        """What usually separates a turn from the one before it, or from the prompt's start."""
        if (before, after) not in self._between:
            self._between[before, after] = self._find_between(before, after)
        return self._between[before, after]

    @cached_property
    def _takes_documents(self) -> bool:
        word = f"{_SECRET}0q"
        with suppress(Exception):  # No template, or one that wants more of a document.
            return word in self._pretrained.apply_chat_template(
                [{"role": "user", "content": "?"}], documents=[{"text": word}], tokenize=False
            )
        return False

    def _find_between(self, before: str | None, after: str) -> str | None:
        lead = [] if before is None else ["user", before] if before == "assistant" else [before]
        for tail in ([], ["user"]) if after == "user" else (["user"], []):
            if markers := self.markers(*lead, after, *tail):
                return markers[len(lead)]
        return None

    def _source(self, tools: Sequence[Mapping[str, Any]] | None) -> str | None:
        if not self._pretrained.chat_template:
            return None
        return str(self._pretrained.get_chat_template(tools=tools or None))

    def _check(
        self,
        source: str,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any],
    ) -> None:
        if not messages:
            raise RequestError("messages is empty")
        for message in messages:
            if message.role not in _ROLES:
                raise RequestError(f"unknown role {message.role[:40]!r}: use {', '.join(_ROLES)}")
            if message.extra.get("tool_calls") and "tool_calls" not in source:
                raise RequestError("this model's chat template ignores tool_calls in messages")
        if tools and "tools" not in source:
            raise RequestError("this model's chat template ignores tools")
        if reserved := self._reserved.intersection(variables):
            raise RequestError(f"chat_template_kwargs can't set {min(reserved)}")


def _before_last_question(
    messages: Sequence[Message], documents: Sequence[Document]
) -> list[Message]:
    asking = [index for index, message in enumerate(messages) if message.role == "user"]
    if not asking:
        raise RequestError("documents go before the last user message, and there is none")
    parts = []
    for document in documents:
        title = document.extra.get("title")
        parts += [Part(f"{title}\n" if title else ""), *merged_parts(document.text)]
        parts.append(Part(DOCUMENT_SEPARATOR))
    changed, last = list(messages), messages[asking[-1]]
    changed[asking[-1]] = replace(last, content=[*parts, *merged_parts(last.content)])
    return changed


class _StandIns:
    """The parts taken out of one conversation."""

    def __init__(self, controls: ControlText) -> None:
        self._controls = controls
        self._parts: list[Part] = []

    def message(self, message: Message, knows_developer: bool) -> dict[str, Any]:
        role = "system" if message.role == "developer" and not knows_developer else message.role
        content = self._content(message.content)
        if isinstance(message, MarkedMessage):
            content += "".join(markup + self._text(text) for markup, text in message.marked)
        return {**self.value(message.extra), "role": role, "content": content}

    def document(self, document: Document) -> dict[str, Any]:
        return {**self.value(document.extra), "text": self._content(document.text)}

    def value(self, value: Any, depth: int = 0) -> Any:
        if depth > _MAX_NESTING:
            raise ValueError(f"a value nests more than {_MAX_NESTING} deep")
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, Mapping):
            return {self.value(key): self.value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item, depth + 1) for item in value]
        return value

    def restore(self, rendered: str) -> list[Fragment]:
        """Strings, which may be empty, alternate with parts."""
        return [
            self._parts[int(piece)] if index % 2 else piece
            for index, piece in enumerate(_STAND_IN.split(rendered))
        ]

    def _content(self, content: Content) -> str:
        return "".join(
            self._add(part) if part.span else self._text(part.text)
            for part in merged_parts(content)
        )

    def _text(self, text: str) -> str:
        return self._controls.hide(text, lambda found: self._add(Part(found)))

    def _add(self, part: Part) -> str:
        self._parts.append(part)
        return f"{_SECRET}{len(self._parts) - 1}q"
