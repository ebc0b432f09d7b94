"""Which tools a model is shown and may call, and past calls as its chat template takes them."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from pydantic_core import from_json

from affix.cluster.api import limits
from affix.cluster.api.bodies import Json
from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.tools import harmony
from affix.cluster.api.tools.formats import HARMONY, CallFormat
from affix.engine.text.parts import MarkedMessage, Message, merged_parts

_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,192}")
_ID_LENGTH = 9


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


@dataclass(frozen=True, slots=True)
class ToolChoice:
    names: Sequence[str] | None = None
    """Those that may be called. None: all."""
    forced: bool = False
    several: bool = True


class CallableTools(NamedTuple):
    functions: list[Function]
    forced: bool
    several: bool
    restricted: bool
    """The prompt offers more than these."""


def callable_tools(
    tools: Sequence[Function],
    choice: ToolChoice,
    messages: Sequence[Message],
    form: CallFormat | None,
) -> CallableTools:
    """Raises `ApiError` if the tools and the choice don't go together, or with the model."""
    in_history = any(each.role == "tool" or "tool_calls" in each.extra for each in messages)
    if form is None and (tools or in_history):
        raise ApiError(
            "tools are not supported: this model's chat template ignores them, or writes calls in "
            "none of the formats of Hermes, Qwen, Llama 3, Granite, Mistral, Gemma 4, gpt-oss, "
            "DeepSeek and GLM",
            param="tools" if tools else "messages",
            code="unsupported_parameter",
        )
    if len(tools) > limits.MAX_TOOLS:
        message = f"there are {len(tools)} tools, and the limit is {limits.MAX_TOOLS}"
        raise ApiError(message, param="tools")
    offered: dict[str, Function] = {}
    for tool in tools:
        if not _NAME.fullmatch(tool.name):
            message = "a tool's name is 1 to 192 letters, digits and _ . : -, not"
            raise ApiError(f"{message} {quote(tool.name)}", param="tools")
        if offered.setdefault(tool.name, tool) is not tool:
            raise ApiError(f"two tools have the same name, {quote(tool.name)}", param="tools")
    names = offered if choice.names is None else dict.fromkeys(choice.names)
    if choice.forced and not names:
        raise ApiError("`tool_choice` 'required' needs `tools`", param="tool_choice")
    if unknown := [name for name in names if name not in offered]:
        message = f"`tool_choice` names {quote(unknown[0])}, which is not in `tools`"
        raise ApiError(message, param="tool_choice")
    functions = [offered[name] for name in names]
    return CallableTools(functions, choice.forced, choice.several, len(names) < len(offered))


def offered_tools(tools: Sequence[Function], form: CallFormat | None) -> list[Json] | None:
    """The APIs let a tool leave out fields that many templates can't do without."""
    if form == HARMONY:
        tools = [*map(_with_defaults_as_text, tools)]
    return [
        {
            "type": "function",
            "function": {
                "name": tool.name,
                "description": tool.description or "",
                "parameters": tool.parameters or {"type": "object", "properties": {}},
            },
        }
        for tool in tools
    ] or None


def _with_defaults_as_text(tool: Function) -> Function:
    """gpt-oss's template fails on any other default for a choice of values."""
    if not (tool.parameters and isinstance(given := tool.parameters.get("properties"), dict)):
        return tool
    printable = {
        key: own | {"default": json.dumps(own["default"])}
        for key, own in given.items()
        if isinstance(own, dict) and own.keys() & {"enum", "oneOf"}
        if not isinstance(own.get("default", ""), str)
    }
    return replace(tool, parameters=tool.parameters | {"properties": given | printable})


def with_tools(
    messages: list[Message], tools: list[Json] | None, form: CallFormat | None
) -> tuple[list[Message], list[Json] | None]:
    """The tools stay apart, or for a template that ignores them, follow the system message."""
    if not (tools and form and form.tools_in_system):
        return messages, tools
    listed = "".join(
        f"### {each['name']}\nDescription: {each['description']}\n\n"
        f"Parameters: {json.dumps(each['parameters'], ensure_ascii=False)}\n\n"
        for each in (tool["function"] for tool in tools)
    )
    text = (
        f"## Tools\nThese tools are available:\n\n{listed}To use them, write exactly this format, "
        "with a tool's own name and JSON arguments that follow its parameters:\n"
    )
    example = [("tool_name", "tool_arguments"), ("another_name", "its_arguments")]
    told = MarkedMessage("system", text, {}, _marked_calls(example, form))
    others = (n for n, each in enumerate(messages) if each.role not in ("system", "developer"))
    at = next(others, len(messages))
    return [*messages[:at], told, *messages[at:]], None


def past_call(id: str | None, name: str, arguments: str | Json) -> Json:
    function = {"name": name, "arguments": parsed_arguments(arguments)}
    return {"type": "function", "function": function} | ({"id": id} if id else {})


def parsed_arguments(arguments: str | Json) -> Json:
    """A model may have written them wrongly or been cut off, and its conversation must go on."""
    if isinstance(arguments, dict):
        return arguments
    with suppress(ValueError):
        if isinstance(parsed := from_json(arguments.strip() or "{}", allow_inf_nan=False), dict):
            return parsed
    return {"unparsed": arguments}


def for_template(messages: Sequence[Message], form: CallFormat | None) -> list[Message]:
    if form is None:
        return list(messages)
    messages = list(_results_in_order(messages))
    if form.one_a_turn:
        messages = list(_one_call_a_turn(messages))
    if form.with_ids:
        messages = [_with_short_ids(message) for message in messages]
    if form.text_as != "content":
        messages = [each for message in messages for each in _text_then_calls(message, form)]
    if form == HARMONY:
        messages = [*map(_with_analysis, messages)]
    return [_calls_in_content(each, form) if form.in_content else each for each in messages]


def _results_in_order(messages: Sequence[Message]) -> Iterator[Message]:
    """Most templates print no ids, so only its place tells the model which call a result is of."""
    turns = [index for index, message in enumerate(messages) if message.role == "assistant"]
    yield from messages[: turns[0]] if turns else messages
    for start, end in pairwise([*turns, len(messages)]):
        yield messages[start]
        calls, after = messages[start].extra.get("tool_calls", ()), messages[start + 1 : end]
        results: dict[str | None, list[Message]] = {call.get("id"): [] for call in calls}
        if None in results or len(results) < len(calls):
            yield from after
            continue
        others: list[Message] = []
        for each in after:
            results.get(each.extra.get("tool_call_id") or "", others).append(each)
        answered = max((n for n, found in enumerate(results.values(), 1) if found), default=0)
        for id, found in [*results.items()][:answered]:
            yield from found or [Message("tool", "[no result]", {"tool_call_id": id})]
        yield from others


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


def _text(message: Message) -> str:
    return "".join(part.text for part in merged_parts(message.content))


def _text_then_calls(message: Message, form: CallFormat) -> list[Message]:
    extra = dict(message.extra)
    if not (extra.get("tool_calls") and (text := _text(message))):
        return [message]
    if text.isspace():
        return [replace(message, content="")]
    if form.text_as == "reasoning":
        thought = "\n\n".join(filter(None, (extra.get("reasoning"), text)))
        return [Message(message.role, "", extra | {"reasoning": thought})]
    calls = {"tool_calls": extra.pop("tool_calls")}
    return [replace(message, extra=extra), Message(message.role, "", calls)]


def _with_analysis(message: Message) -> Message:
    """gpt-oss's template takes reasoning as `thinking`, or before a call, as the only content."""
    if not (reasoning := message.extra.get("reasoning")):
        return message
    if message.extra.get("tool_calls") and (preamble := _text(message)):
        marked = [(harmony.NEXT + harmony.COMMENTARY, preamble)]
        calls = {"tool_calls": message.extra["tool_calls"]}
        return MarkedMessage(message.role, reasoning, calls, marked)
    return replace(message, extra={**message.extra, "thinking": reasoning})


def _calls_in_content(message: Message, form: CallFormat) -> Message:
    extra = dict(message.extra)
    dumps = partial(json.dumps, ensure_ascii=False)
    functions = (call["function"] for call in extra.pop("tool_calls", ()))
    if not (calls := [(dumps(each["name"])[1:-1], dumps(each["arguments"])) for each in functions]):
        return message
    gap = "\n" if message.content and form.call.startswith("\n") else ""
    return MarkedMessage(
        message.role, message.content, extra, [(gap, ""), *_marked_calls(calls, form)]
    )


def _marked_calls(calls: Sequence[tuple[str, str]], form: CallFormat) -> list[tuple[str, str]]:
    """Pairs of markup and text, for these names and arguments."""
    (before, middle, after), lead, marked = form.pieces, form.opener + form.around[0], []
    for name, arguments in calls:
        marked += [(lead + before, name), (middle, arguments)]
        lead = after + form.between
    return [*marked, (after + form.around[1], "")]
