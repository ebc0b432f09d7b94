"""Past calls and their results, as a model's chat template takes them."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from affix.cluster.api.openai.protocol import ToolCall
from affix.cluster.api.tools.formats import CallFormat
from affix.engine.text.parts import MarkedMessage, Message

_ID_LENGTH = 9


def past_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": _parsed(call.function.arguments)}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})


def for_template(messages: Sequence[Message], form: CallFormat | None) -> list[Message]:
    if form is None:
        return list(messages)
    if form.one_a_turn:
        messages = list(_one_call_a_turn(messages))
    if form.with_ids:
        messages = [_with_short_ids(message) for message in messages]
    return [_calls_in_content(each, form) if form.in_content else each for each in messages]


def _parsed(arguments: str | dict[str, Any]) -> Any:
    """A model may have written them wrongly or been cut off, and its conversation must go on."""
    if isinstance(arguments, dict):
        return arguments
    with suppress(ValueError):
        if isinstance(parsed := from_json(arguments.strip() or "{}"), dict):
            return parsed
    return {"unparsed": arguments}


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Each later call gets a turn of its own, just before its result."""
    waiting: dict[object, Message] = {}
    for message in messages:
        if message.role != "tool":
            yield from waiting.values()
            waiting = {}
        elif caller := waiting.pop(message.extra.get("tool_call_id"), None):
            yield caller
        first, *later = message.extra.get("tool_calls") or [None]
        for index, call in enumerate(later):
            key = call.get("id", index)
            waiting[index if key in waiting else key] = Message(
                "assistant", "", {"tool_calls": [call]}
            )
        yield replace(message, extra={**message.extra, "tool_calls": [first]}) if later else message
    yield from waiting.values()


def _with_short_ids(message: Message) -> Message:
    def short(id: str) -> str:
        fits = len(id) == _ID_LENGTH and id.isalnum()
        return id if fits else hashlib.sha256(id.encode()).hexdigest()[:_ID_LENGTH]

    extra = dict(message.extra)
    if message.role == "tool":
        extra["tool_call_id"] = short(extra.get("tool_call_id", ""))
    if calls := extra.get("tool_calls"):
        extra["tool_calls"] = [call | {"id": short(call.get("id", ""))} for call in calls]
    return replace(message, extra=extra)


def _calls_in_content(message: Message, form: CallFormat) -> Message:
    extra = dict(message.extra)
    calls = [
        json.dumps(call["function"], ensure_ascii=False) for call in extra.pop("tool_calls", ())
    ]
    if not calls:
        return message
    marked = [(form.opener, f"[{', '.join(calls)}]")]
    if form.style == "object":
        marked = []
        for call in calls:
            gap = "\n" if marked or message.content else ""
            marked += [(gap + form.opener, f"\n{call}\n"), (form.closer, "")]
    return MarkedMessage(message.role, message.content, extra, marked)
