"""Lark rules for calls in a model's own format."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from affix.cluster.api.openai.protocol import Function
from affix.cluster.api.tools import xml
from affix.cluster.api.tools.choice import CallableTools
from affix.cluster.api.tools.formats import CallFormat

Marker = Callable[[str], str]
"""Spells a marker for a grammar."""

# As chat templates print JSON. Free whitespace would let a model pad for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_VALUE_END = json.dumps("\n</parameter>\n")
_CALL_ID = "/[a-zA-Z0-9]{9}/"


def call_rules(tools: CallableTools, form: CallFormat, marker: Marker) -> list[str]:
    """Defines `calls`: all that follows the first call's opener."""
    rules, choices = list[str](), []
    for index, function in enumerate(tools.functions):
        name = f"arguments_{index}"
        if form.style == "xml":
            rules += _parameter_rules(name, function)
        else:
            schema = {**(function.parameters or _NO_ARGUMENTS), "type": "object"}
            rules.append(f"{name}: {_json_rule(schema, function)}")
        choices.append(_call(function.name, name, form, marker))
    call, again = f"({' | '.join(choices)})", '"; "'
    if form.closer:
        call, again = rf'"\n" {call} "\n" {marker(form.closer)}', rf'"\n" {marker(form.opener)}'
    elif form.opener:
        again = '", "' if form.style == "list" else marker(form.opener)
    calls = f"call ({again} call)*" if tools.several else "call"
    calls = f'"[" {calls} "]"' if form.style == "list" else calls
    return [*rules, f"call: {call}", f"calls: {calls}"]


def _call(name: str, arguments: str, form: CallFormat, marker: Marker) -> str:
    if form.style == "xml":
        return rf'"<function={name}>\n" {arguments} "</function>"'
    if form.style == "named":
        id = f"{marker('[CALL_ID]')} {_CALL_ID}" if form.with_ids else ""
        return f'"{name}" {id} {marker("[ARGS]")} {arguments}'
    header = json.dumps(f'{{"name": "{name}", "{form.arguments_key}": ')
    return f'{header} {arguments} "}}"'


def _parameter_rules(rule: str, function: Function) -> Iterator[str]:
    root = function.parameters or {}
    required = listed if isinstance(listed := root.get("required"), list) else []
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    parameters = []
    for index, (key, schema) in enumerate(xml.properties_of(root).items()):
        value = f"{rule}_{index}"
        strings = [each for each in xml.alternatives(schema, root) if each["type"] == "string"]
        if not strings:
            own = schema if isinstance(schema, dict) else {}
            yield f"{value}_json: {_json_rule(own | definitions, function)}"
            yield f"{value}: {value}_json {_VALUE_END}"
        elif all(isinstance(each.get("enum"), list) or "const" in each for each in strings):
            words = (word for each in strings for word in each.get("enum") or [each.get("const")])
            choices = " | ".join(json.dumps(str(word), ensure_ascii=False) for word in words)
            yield f"{value}: ({choices}) {_VALUE_END}"
        else:
            yield f"{value}[lazy]: /(?s:.*)/ {_VALUE_END}"
        opening = json.dumps(f"<parameter={key}>\n", ensure_ascii=False)
        parameters.append(f"({opening} {value}){'' if key in required else '?'}")
    yield f"{rule}: {' '.join(parameters) or json.dumps('')}"


def _json_rule(schema: Mapping[str, Any], function: Function) -> str:
    """Only a strict function is refused for a keyword that can't be enforced."""
    return (
        f"%json {json.dumps({**schema, 'x-guidance': _SPACING | {'lenient': not function.strict}})}"
    )
