"""Tools on the way in: what the chat template does with them, and the grammar that forces calls."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher
from pydantic_core import from_json

from affix.cluster.api import limits
from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.openai.protocol import (
    ChatBody,
    Function,
    NamedTool,
    ResponseFormat,
    ToolCall,
)
from affix.cluster.api.openai.tool_calls import HERMES, LLAMA3, CallFormat
from affix.engine.decoding.dead_ends import check_no_dead_end
from affix.engine.errors import RequestError
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.parts import Message
from affix.policies.sizes import format_size

# As chat templates print JSON. Free whitespace would let a model pad for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def call_format(prompts: PromptBuilder) -> CallFormat | None:
    """Learns the format by having the template write a call. None: it ignores tools, or differs."""
    function = {"name": "offered_probe", "description": "A probe.", "parameters": _NO_ARGUMENTS}
    call = {"name": "called_probe", "arguments": {"x": 1}}
    messages = [
        Message("user", "Go."),
        Message("assistant", "", {"tool_calls": [{"type": "function", "function": call}]}),
    ]
    try:
        layout = prompts.chat(messages, tools=[{"type": "function", "function": function}])
    except RequestError:
        return None
    text = b"".join(map(prompts.tokenizer.token_bytes, layout.tokens)).decode(errors="replace")
    if "offered_probe" in text:
        for form in (HERMES, LLAMA3):
            header = rf'\s*\{{\s*"name":\s*"called_probe",\s*"{form.arguments_key}":'
            if re.search(re.escape(form.opener) + header, text):
                return form
    return None


def check_tools(body: ChatBody, form: CallFormat | None) -> None:
    in_history = any(message.tool_calls or message.role == "tool" for message in body.messages)
    if form is None and (body.tools or in_history):
        raise ApiError(
            "tools are not supported: this model's chat template ignores them, "
            "or writes calls in neither the Hermes/Qwen format nor Llama 3's",
            param="tools" if body.tools else "messages",
            code="unsupported_parameter",
        )
    names = [tool.function.name for tool in body.tools]
    if len(set(names)) < len(names):
        raise ApiError("two tools have the same name", param="tools")
    if body.tool_choice == "required" and not names:
        raise ApiError("`tool_choice` 'required' needs `tools`", param="tool_choice")
    if isinstance(body.tool_choice, NamedTool) and body.tool_choice.function.name not in names:
        name = quote(body.tool_choice.function.name)
        raise ApiError(f"`tool_choice` names {name}, which is not in `tools`", param="tool_choice")


def offered_tools(body: ChatBody) -> list[dict[str, Any]] | None:
    """The tools as chat templates take them."""
    shown = {"name", "description", "parameters"}
    return [
        {"type": "function", "function": tool.function.model_dump(include=shown, exclude_none=True)}
        for tool in body.tools
    ] or None


def past_call(call: ToolCall) -> dict[str, Any]:
    """OpenAI sends arguments as JSON text; chat templates take them parsed."""
    arguments: Any = call.function.arguments
    if isinstance(arguments, str):
        try:
            arguments = from_json(arguments.strip() or "{}")
        except ValueError as error:
            message = f"the arguments of the call to {quote(call.function.name)} aren't JSON"
            raise ApiError(f"{message}: {error}", param="messages") from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})


def callable_functions(body: ChatBody) -> list[Function]:
    functions = [tool.function for tool in body.tools]
    if isinstance(body.tool_choice, NamedTool):
        return [f for f in functions if f.name == body.tool_choice.function.name]
    return [] if body.tool_choice == "none" else functions


def answer_schema(response_format: ResponseFormat | None) -> dict[str, Any] | None:
    """The JSON schema that the answer must follow, if any."""
    if response_format is None or response_format.type == "text":
        return None
    if response_format.type == "json_object":
        return {"type": "object"}
    schema = (response_format.json_schema or {}).get("schema")
    if not isinstance(schema, dict):
        message = "`response_format` of type json_schema needs an object in `json_schema.schema`"
        raise ApiError(message, param="response_format")
    _check_size(json.dumps(schema), "response_format")
    return schema


def call_grammar(body: ChatBody, form: CallFormat, prompts: PromptBuilder) -> str | None:
    """A grammar for calls in the model's own format, or None if the model is left free."""
    functions = callable_functions(body)
    answer = answer_schema(body.response_format)
    forced = body.tool_choice != "auto"
    if not (forced or answer is not None or any(function.strict for function in functions)):
        return None
    several = body.parallel_tool_calls and not isinstance(body.tool_choice, NamedTool)
    rules = _call_rules(functions, form, prompts, several)
    if forced:
        rules.append("start: calls")
    elif answer is not None:
        rules += ["start: calls | answer", f"answer: {_json_rule(answer)}"]
    elif form.opener:
        anything_else = f"/(?s:.+)/ & ~/(?s:.*){form.opener}(?s:.*)/"
        rules += ["start: calls | TEXT", f"TEXT: {anything_else}"]
    else:
        rules += ["start: calls | TEXT", r"TEXT: /\s*[^{\s](?s:.*)/"]
    lark = "\n".join(rules)
    _check_size(lark, "tools")
    grammar = LLMatcher.grammar_from_lark(lark)
    if problem := LLMatcher.validate_grammar(grammar):
        reason = problem.splitlines()[0][:300]
        raise ApiError(f"a tool's parameters can't be enforced: {reason}", param="tools")
    for schema in filter(None, [answer, *(function.parameters for function in functions)]):
        check_no_dead_end(schema)
    return grammar


def _call_rules(
    functions: Sequence[Function], form: CallFormat, prompts: PromptBuilder, several: bool
) -> list[str]:
    rules, choices = [], []
    for index, function in enumerate(functions):
        header = f'{{"name": "{function.name}", "{form.arguments_key}": '
        choices.append(f'{json.dumps(header)} arguments_{index} "}}"')
        schema = {**(function.parameters or _NO_ARGUMENTS), "type": "object"}
        rules.append(f"arguments_{index}: {_json_rule(schema)}")
    call = f"({' | '.join(choices)})"
    if form.opener:
        call = rf'{_marker(form.opener, prompts)} "\n" {call} "\n" {_marker(form.closer, prompts)}'
    separator = r'"\n"' if form.opener else '"; "'
    more = f" ({separator} call)*" if several else ""
    return [*rules, f"call: {call}", f"calls: call{more}"]


def _json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"


def _marker(text: str, prompts: PromptBuilder) -> str:
    """The marker's own token where it has one, since that is how the model learned to write it."""
    token = prompts.tokenizer.backend.token_to_id(text)
    return json.dumps(text) if token is None else f"<[{token}]>"


def _check_size(text: str, param: str) -> None:
    if len(text) > limits.MAX_JSON_SCHEMA_BYTES:
        limit = format_size(limits.MAX_JSON_SCHEMA_BYTES)
        raise ApiError(f"the JSON schemas in `{param}` pass the limit of {limit}", param=param)
