"""Renders a model's chat template, keeping apart what it wrote and what the caller did.

Spans, and any control text of the caller's, go through the template as stand-ins: words that
nobody can guess. So all control text in the rendered string is the template's own.
"""

import inspect
import json
import logging
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from itertools import groupby, product
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError, meta

from affix.engine.errors import ModelError, RequestError
from affix.engine.text.parts import (
    DOCUMENT_SEPARATOR,
    Content,
    Document,
    Fragment,
    MarkedMessage,
    Message,
    Part,
    merged_parts,
)
from affix.utils.records import read_text

logger = logging.getLogger(__name__)

_Turn = dict[str, Any]
"""A message as templates take it."""

_INSTRUCTING = ("system", "developer")
_ROLES = (*_INSTRUCTING, "user", "assistant", "tool", "function", "ipython")
_MAX_NESTING = 64
_IGNORES_TOOLS = "this model's chat template ignores tools"
_SECRET = f"q{secrets.token_hex(10)}"
# A span's has a quote after its number, which shows whether the template escapes the text.
_STAND_IN = re.compile(rf"{_SECRET}(\d+)(\S{{0,6}}?)z")
_IMAGE = re.compile(rf"{_SECRET}i(\d+)z")
_TRACER = re.compile(rf"{_SECRET}t(\d+)z")
# Some templates print today's date, which would change every span's key each day. The clock is
# replaced in Jinja, since transformers hands a template nothing but plain data.
_DAY = datetime(2024, 7, 26)
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{_DAY:%{code}}')" for code in "aAbBdmyYHMS")
    + " }}{% endmacro %}\n"
)

PROBE_NAME = f"{_SECRET}_tool"
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": PROBE_NAME,
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}


class ControlText:
    """Finds the text of control tokens in a string."""

    def __init__(self, texts: Iterable[str]) -> None:
        ordered = sorted(set(texts) - {""})
        self.pattern = re.compile(f"({_trie_pattern(ordered)})" if ordered else "((?!))")
        self._beginnings = {text[:end] for text in ordered for end in range(1, len(text))}
        self._lengths = sorted({len(text) for text in self._beginnings}, reverse=True)

    def hide(self, text: str, stand_in: Callable[[str], str]) -> str:
        """Replaces control text, and an ending that whatever follows could complete into some."""
        text = self.pattern.sub(lambda match: stand_in(match[0]), text)
        end = len(text.rstrip())
        for length in self._lengths:
            if length <= end and (ending := text[end - length : end]) in self._beginnings:
                return text[: end - length] + stand_in(ending) + text[end:]
        return text


def _trie_pattern(ordered: list[str]) -> str:
    """Matches the longest of the texts. A flat alternation would try hundreds at every `<`."""
    if len(ordered) == 1:
        return re.escape(ordered[0])
    branches = [
        re.escape(first) + _trie_pattern([text[1:] for text in texts])
        for first, texts in groupby(filter(None, ordered), key=lambda text: text[0])
    ]
    return f"(?:{'|'.join(branches)}){'' if ordered[0] else '?'}"


class ChatTemplate:
    """Without a template, turns are plain text, one to a line."""

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self.source: str | None = self._source(tools=None)
        self._between: dict[tuple[str | None, str], str | None] = {}
        options = set(inspect.signature(pretrained.apply_chat_template).parameters)
        self._reserved = (options | {"self", "messages", "conversations"}) - {"documents"}
        self._needs_lists = False
        """Some templates for images skip content that is a string."""
        sample = _traced_turns(("user", "assistant", "user"))
        if _tracer(0) not in (self.probe(sample, required=True) or ""):
            self._needs_lists = _tracer(0) in (self.probe([*map(_listed, sample)]) or "")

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
        """Every message reaches the prompt, in its place, or `RequestError` says why not."""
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
        apply = partial(
            self._apply_with_images,
            hidden,
            add_generation_prompt=add_generation_prompt and not continue_final_message,
            continue_final_message=continue_final_message,
            **hidden.value(variables or {}),
            **({"documents": [*map(hidden.document, documents)]} if documents else {}),
        )
        offered = hidden.value(tools or [])
        turns = [hidden.message(message, "developer" in source) for message in messages]
        for fitted in _foldings(turns, continue_final_message):
            try:
                traced = _render_traced(apply, fitted, offered and [*offered, PROBE_TOOL])
            except RequestError as error:
                fault = error
                continue
            if offered and PROBE_NAME not in traced:
                raise RequestError(_IGNORES_TOOLS)
            return hidden.restore(apply(fitted, offered))
        raise fault

    def probe(
        self, turns: Sequence[_Turn], tools: Any = None, *, required: bool = False, **variables: Any
    ) -> str | None:
        """What the template makes of sample turns. None if there is none, or it refuses them.

        A template that breaks, as opposed to refusing, is logged, or with `required` not served.
        """
        if (source := self._source(tools)) is None:
            return None
        options = {"add_generation_prompt": True, "date_string": f"{_DAY:%d %b %Y}", **variables}
        try:
            return self._apply(turns, tools, chat_template=_FIXED_CLOCK + source, **options)
        except RequestError as error:
            if type(error.__cause__) is not TemplateError:  # That is `raise_exception`'s.
                fault = f"{error} (a sample of {', '.join(turn['role'] for turn in turns)})"
                if required:
                    raise ModelError(f"{fault}; --chat-template can replace it") from error
                logger.warning(fault)
            return None

    def markers(self, *roles: str) -> list[str] | None:
        """The text before, between and after such turns, if the template keeps them in order."""
        if self.source is None:
            return ["", *["\n"] * (len(roles) - 1), ""]
        pieces = _TRACER.split(self.probe(_traced_turns(roles)) or "")
        return pieces[::2] if pieces[1::2] == [*map(str, range(len(roles)))] else None

    def generation_prompts(self) -> list[str]:
        """What follows a user's last words, with reasoning off and on."""
        turns = _traced_turns(["user"])
        texts = (self.probe(turns, enable_thinking=on, thinking=on) for on in (False, True))
        return [(text or "").partition(_tracer(0))[2] for text in texts]

    def between(self, before: str | None, after: str) -> str | None:
        """What usually separates a turn from the one before it, or from the prompt's start."""
        if (before, after) not in self._between:
            self._between[before, after] = self._find_between(before, after)
        return self._between[before, after]

    def _apply_with_images(
        self, hidden: "_StandIns", turns: Sequence[_Turn], tools: Any, /, **variables: Any
    ) -> str:
        """The template places the images of the roles in which it knows them. Others go as text."""
        for roles in (_ROLES, ("user",)) if (marker := hidden.image_marker) else ():
            own = (turn["content"] for turn in turns if turn["role"] in roles)
            images = [found[0] for content in own for found in _IMAGE.finditer(content)]
            listed = [
                _listed(turn) if turn["role"] in roles and _IMAGE.search(turn["content"]) else turn
                for turn in turns
            ]
            with suppress(RequestError):  # If the images weren't the cause, it comes again below.
                first, *rest = self._apply(listed, tools, **variables).split(marker)
                if len(rest) == len(images):
                    return first + "".join(map(str.__add__, images, rest))
        return self._apply(turns, tools, **variables)

    def _apply(self, turns: Sequence[_Turn], tools: Any, /, **variables: Any) -> str:
        if self._needs_lists:
            turns = [turn | {"content": _as_list(turn["content"])} for turn in turns]
        # The first of SmolLM3's templates knows tools by this name alone.
        aliases = {"xml_tools": tools} if tools else {}
        try:
            text: str = self._pretrained.apply_chat_template(
                turns, tools=tools or None, tokenize=False, **aliases | variables
            )
        except Exception as error:  # A template is a program, and may raise anything.
            verb = "refuses" if type(error) is TemplateError else "fails on"
            cause = re.sub(rf"{_SECRET}\S*?z", "…", str(error).partition("\n")[0])[:300]
            raise RequestError(f"the chat template {verb} these messages: {cause}") from error
        return text

    @cached_property
    def _takes_documents(self) -> bool:
        documents = [{"title": "?", "text": _tracer(1)}]
        return _tracer(1) in (self.probe(_traced_turns(["user"]), documents=documents) or "")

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
            raise RequestError(_IGNORES_TOOLS)
        if reserved := self._reserved.intersection(variables):
            raise RequestError(f"chat_template_kwargs can't set {min(reserved)}")


def _tracer(index: int) -> str:
    return f"{_SECRET}t{index}z"


def _traced_turns(roles: Sequence[str]) -> list[_Turn]:
    """A result's id is one that every template takes."""
    return [
        {"role": role, "content": _tracer(index)}
        | ({"tool_call_id": "probe0id0"} if role == "tool" else {})
        for index, role in enumerate(roles)
    ]


def _listed(turn: _Turn) -> _Turn:
    """With its content as processors give it to templates."""
    pieces = enumerate(_IMAGE.split(turn["content"]))
    items = [{"type": "image"} if n % 2 else _as_list(text)[0] for n, text in pieces if text]
    return turn | {"content": items}


def _as_list(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _render_traced(apply: Callable[..., str], turns: list[_Turn], tools: list[Any]) -> str:
    """Renders the turns with a word added to each, and raises unless all those words come out."""
    # Many templates write a turn's calls in place of its text.
    traced = {
        index: turn | {"content": turn["content"] + _tracer(index)}
        for index, turn in enumerate(turns)
        if turn["content"].strip() and not turn.get("tool_calls")
    }
    text = apply([traced.get(*each) for each in enumerate(turns)], tools)
    printed = [*map(int, _TRACER.findall(text))]
    if lost := traced.keys() - set(printed):
        role = turns[min(lost)]["role"]
        raise RequestError(f"this model's chat template would leave out a message of role {role}")
    spoken = [index for index in traced if turns[index]["role"] not in _INSTRUCTING]
    if spoken and any(
        turns[index]["role"] in _INSTRUCTING and index > spoken[0]
        for index in printed[: printed.index(spoken[0])]
    ):
        raise RequestError("this model's chat template would move a system message to the top")
    return text


def _foldings(turns: list[_Turn], continued: bool) -> Iterator[list[_Turn]]:
    """The turns as they are, and then folded ever further, for templates that take only so much."""
    tried: list[list[_Turn]] = []
    for first_kept, alternate in product((None, True, False), (False, True)):
        folded = turns if first_kept is None else _fold_instructions(turns, first_kept)
        folded = _alternate(folded, continued) if alternate else folded
        if folded and folded not in tried:
            tried.append(folded)
            yield folded


def _fold_instructions(turns: list[_Turn], first_kept: bool) -> list[_Turn]:
    """System messages join their neighbours. Moved to the top, they would change the prefix."""
    groups: list[list[_Turn]] = []
    role = ""  # The last group's.
    for turn in turns:
        if turn["role"] in _INSTRUCTING:
            joins = role not in ("", "assistant")
        else:
            kept = first_kept and len(groups) == 1
            joins = role in _INSTRUCTING and turn["role"] != "assistant" and not kept
        if not joins:
            groups.append([])
        groups[-1].append(turn)
        role = role if joins and turn["role"] in _INSTRUCTING else turn["role"]
    return [
        turn | {"role": "system" if first_kept and not index else "user"}
        if turn["role"] in _INSTRUCTING
        else turn
        for index, turn in enumerate(map(_joined, groups))
    ]


def _alternate(turns: list[_Turn], continued: bool) -> list[_Turn]:
    """Empty answers go, neighbours of one role join, and a user's text joins a result before it."""
    groups: list[list[_Turn]] = []
    for turn in turns:
        empty = not (turn["content"].strip() or turn.get("tool_calls"))
        if turn["role"] == "assistant" and empty and not (continued and turn is turns[-1]):
            continue
        pair = (groups[-1][0]["role"] if groups else None, turn["role"])
        if pair not in (("user", "user"), ("assistant", "assistant"), ("tool", "user")):
            groups.append([])
        groups[-1].append(turn)
    return [*map(_joined, groups)]


def _joined(group: list[_Turn]) -> _Turn:
    host = next((turn for turn in group if turn["role"] not in _INSTRUCTING), group[0])
    content = "\n\n".join(turn["content"] for turn in group if turn["content"])
    calls = [call for turn in group for call in turn.get("tool_calls") or ()]
    return host | {"content": content} | ({"tool_calls": calls} if calls else {})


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
        self.image_marker = ""
        self._images: set[str] = set()

    def message(self, message: Message, knows_developer: bool) -> _Turn:
        role = "system" if message.role == "developer" and not knows_developer else message.role
        content = self._content(message.content)
        if isinstance(message, MarkedMessage):
            # Hidden whole, since a template may cut content at a `</think>` in it.
            for markup, text in message.marked:
                content += markup + (text and self._add(Part(text)))
        return {**self.value(message.extra), "role": role, "content": content}

    def document(self, document: Document) -> dict[str, Any]:
        return {**self.value(document.extra), "text": self._content(document.text)}

    def value(self, value: Any, depth: int = 0) -> Any:
        if depth > _MAX_NESTING:
            raise RequestError(f"a value for the chat template nests more than {_MAX_NESTING} deep")
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, Mapping):
            return {self.value(key): self.value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item, depth + 1) for item in value]
        return value

    def restore(self, rendered: str) -> list[Fragment]:
        """Strings, which may be empty, alternate with parts."""
        if self._images.difference(_IMAGE.findall(rendered)):
            raise RequestError("this model's chat template would leave out an image")
        first, *rest = _STAND_IN.split(_IMAGE.sub(rf"{_SECRET}\g<1>z", rendered))
        pieces: list[Fragment] = [first]
        for index, quote, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            part = self._parts[int(index)]
            # Inside JSON, a span reads as it would unmarked.
            text = json.dumps(part.text, ensure_ascii=False)[1:-1] if quote == '\\"' else part.text
            pieces += [part if text == part.text else replace(part, text=text), after]
        return pieces

    def _content(self, content: Content) -> str:
        return "".join(
            self._add(part) if part.span or part.image else self._text(part.text)
            for part in merged_parts(content)
        )

    def _text(self, text: str) -> str:
        return self._controls.hide(text, lambda found: self._add(Part(found)))

    def _add(self, part: Part) -> str:
        self._parts.append(part)
        if part.image:
            self.image_marker = part.image.markup.marker
            self._images.add(number := str(len(self._parts) - 1))
            return f"{_SECRET}i{number}z"
        quote = '"' if part.span else ""
        return f"{_SECRET}{len(self._parts) - 1}{quote}z"


def read_chat_template(path: Path | None) -> str | None:
    """Raises `ValueError` for a file that no conversation could be rendered with."""
    if path is None:
        return None
    from transformers.utils.chat_template_utils import _compile_jinja_template

    text = read_text(path)
    try:
        parsed = _compile_jinja_template(text).environment.parse(text)
    except TemplateSyntaxError as error:
        raise ValueError(f"{path}, line {error.lineno}, isn't valid Jinja: {error}") from None
    if "messages" not in meta.find_undeclared_variables(parsed):
        raise ValueError(f"{path} isn't a chat template: it never reads `messages`")
    return text
