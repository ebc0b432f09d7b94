"""Lark rules for calls in a model's own format."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any

from llguidance import LLMatcher

from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.tools import xml
from affix.cluster.api.tools.formats import CallFormat
from affix.cluster.api.tools.prompting import CallableTools, Function
from affix.engine.decoding.grammar import check_no_dead_end, subschemas
from affix.engine.errors import RequestError

Marker = Callable[[str], str]
"""Spells a marker for a grammar."""

# As chat templates print JSON. Free whitespace would let a model pad for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_VALUE_END = json.dumps("\n</parameter>\n")
_CALL_ID = "/[a-zA-Z0-9]{9}/"
# In a rule's parameter. Any further arguments keep their order.
_BITS = 64


def call_rules(tools: CallableTools, form: CallFormat, marker: Marker) -> list[str]:
    """Defines `calls`: all that follows the first call's opener."""
    rules, choices = list[str](), []
    for index, function in enumerate(tools.functions):
        name, schema = f"arguments_{index}", _enforceable(function)
        if form.style == "xml":
            rules += _parameter_rules(name, schema, function)
        else:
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


def _enforceable(function: Function) -> dict[str, Any]:
    """Its schema. One that isn't strict loses the patterns, or else all, that can't be enforced."""
    schema = deepcopy({**(function.parameters or _NO_ARGUMENTS), "type": "object"})
    problem = _problem(schema, function)
    if problem and not function.strict:
        for node in subschemas(schema):
            if "pattern" in node and _problem({"pattern": node["pattern"]}, function):
                del node["pattern"]
            if node.pop("patternProperties", None):
                node.pop("additionalProperties", None)
        problem = _problem(schema, function)
        # A reference to nothing is a mistake, and no limit of the grammar's.
        if problem and "does not exist" not in problem:
            return {"type": "object"}
    if problem:
        message = f"the parameters of the tool {quote(function.name)} can't be enforced: {problem}"
        raise ApiError(message, param="tools")
    return schema


def _problem(schema: Mapping[str, Any], function: Function) -> str:
    grammar = {"grammars": [{"lark_grammar": f"start: {_json_rule(schema, function)}"}]}
    if problem := LLMatcher.validate_grammar(json.dumps(grammar)):
        # The rest quotes the grammar.
        return " ".join(re.split(r"\n\s*\d+ \|", problem)[0].split())[:500]
    try:
        check_no_dead_end(schema)
    except RequestError as error:
        return str(error).partition("enforced: ")[2]
    return ""


def _parameter_rules(rule: str, root: xml.Schema, function: Function) -> Iterator[str]:
    """They come in any order, and each once: the rule's parameter has a bit for each."""
    known = xml.Parameters(root)
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    steps, ending = [], []
    keys = list(known.schemas)
    keys[:_BITS] = sorted(keys[:_BITS], key=lambda key: key not in known.required)
    for index, key in enumerate(keys):
        value, allowed = f"{rule}_{index}", known.values(key)
        if "string" in allowed:
            yield f"{value}[lazy]: /(?s:.*)/ {_VALUE_END}"
        else:
            words = sorted(each for each in allowed if each.startswith('"'))
            choices = [json.dumps(json.loads(each), ensure_ascii=False) for each in words]
            if len(words) < len(allowed):
                own = {"anyOf": known.schemas[key], **definitions}
                yield f"{value}_json: {_json_rule(own, function)}"
                choices.append(f"{value}_json")
            yield f"{value}: ({' | '.join(choices)}) {_VALUE_END}"
        opening = json.dumps(f"<parameter={key}>\n", ensure_ascii=False)
        if index < _BITS:
            steps.append(f"{opening} {value} {rule}_rest::set_bit({index}) %if bit_clear({index})")
        else:
            ending.append(f"({opening} {value}){'' if key in known.required else '?'}")
    if not known.schemas and root.get("additionalProperties", "properties" not in root):
        yield f"{rule}_any[lazy]: /(?s:.*)/ {_VALUE_END}"
        ending.append(rf'("<parameter=" /[^<>\n]+>\n/ {rule}_any)*')
    if steps:
        required = len(known.required.intersection(keys[:_BITS]))
        done = f'"" %if is_ones([0:{required}])' if required else '""'
        yield f"{rule}_rest::_ : {' | '.join([*steps, done])}"
        ending.insert(0, f"{rule}_rest::0x0")
    yield f"{rule}: {' '.join(ending) or json.dumps('')}"


def _json_rule(schema: Mapping[str, Any], function: Function) -> str:
    """Only a strict function is refused for a keyword that can't be enforced."""
    return (
        f"%json {json.dumps({**schema, 'x-guidance': _SPACING | {'lenient': not function.strict}})}"
    )
