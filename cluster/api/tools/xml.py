"""Arguments as Qwen's XML calls write them: strings as they are, and the rest as JSON."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

Schema = Mapping[str, Any]

_FUNCTION = re.compile(r"\s*<function=([^>\s]+)>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?")
# A value may hold the closing tag itself, so the real one is told by what follows it.
_VALUE_END = re.compile(r"\n?</parameter>(?=\s*(?:<parameter=|\Z))")
# As Jinja prints them.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_call(text: str, schemas: Mapping[str, Schema]) -> tuple[str, dict[str, Any]] | None:
    """The name and arguments, if `text` is a whole call to one of the functions."""
    body = text.rstrip().removesuffix("</function>")
    if (
        not (function := _FUNCTION.match(body))
        or function[1] not in schemas
        or body == text.rstrip()
    ):
        return None
    root, arguments, at = schemas[function[1]], {}, function.end()
    while parameter := _PARAMETER.match(body, at):
        if not (end := _VALUE_END.search(body, parameter.end())):
            return None
        kinds = alternatives(properties_of(root).get(parameter[1]), root)
        arguments[parameter[1]] = _value(body[parameter.end() : end.start()], kinds)
        at = end.end()
    return None if body[at:].strip() else (function[1], arguments)


def properties_of(schema: Schema) -> Mapping[str, Any]:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """What a value may be, one type in each, as far as a union and a local reference tell."""
    union = schema.get("anyOf") or schema.get("oneOf") if isinstance(schema, dict) else None
    found: list[Schema] = []
    for each in union if isinstance(union, list) else [schema]:
        if isinstance(each, dict) and isinstance(reference := each.get("$ref"), str):
            each = root
            for step in reference.split("/")[1:]:
                each = each.get(step) if isinstance(each, Mapping) else None
        if isinstance(each, Mapping):
            listed = each.get("enum")
            words = isinstance(listed, list) and all(isinstance(word, str) for word in listed)
            kinds = each.get("type", "string" if words else None)
            found += [
                {**each, "type": kind} for kind in (kinds if isinstance(kinds, list) else [kinds])
            ]
    return found


def _value(text: str, kinds: list[Schema]) -> Any:
    types = [kind["type"] for kind in kinds]
    with suppress(ValueError):
        value = from_json(_PYTHON_WORDS.get(text.strip(), text), allow_inf_nan=False)
        if "string" not in types or (value is None and "null" in types):
            return value
    return text
