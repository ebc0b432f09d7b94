"""Finds the JSON schemas that llguidance accepts, and then can't follow to their end.

It finds that out only when an answer gets there, which is too late to refuse. Both causes lie in an
object's keys, so each doubtful object is tried out alone, with null for every value.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from affix.engine.errors import RequestError

# llguidance's parser has room for about 500 optional keys that may come next.
_FEW_PROPERTIES = 256
_NULL = {"type": "null"}
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")

Schema = Mapping[str, Any]


def check_no_dead_end(schema: Schema) -> None:
    """Call it for a schema that compiles. Raises `RequestError`."""
    for node in subschemas(schema):
        keys = _keys_alone(node)
        if keys["patternProperties"] or len(keys["properties"]) > _FEW_PROPERTIES:
            _try_out(keys)


def subschemas(root: Schema) -> Iterator[dict[str, Any]]:
    pending: list[object] = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            yield node
            pending += map(node.get, _SCHEMAS)
            pending += (each for name in _SCHEMA_MAPS for each in _part(node, name, dict).values())


def _keys_alone(node: Schema) -> dict[str, Any]:
    parts = [node, *(each for each in _part(node, "allOf", list) if isinstance(each, Mapping))]

    def named(keyword: str) -> dict[str, object]:
        schemas = (pair for part in parts for pair in _part(part, keyword, dict).items())
        return {name: False if schema is False else _NULL for name, schema in schemas}

    required = [str(name) for part in parts for name in _part(part, "required", list)]
    closed = any(part.get("additionalProperties") is False for part in parts)
    return {
        "type": "object",
        "properties": named("properties") | dict.fromkeys(required, _NULL),
        "required": list(dict.fromkeys(required)),
        "patternProperties": named("patternProperties"),
        "additionalProperties": False if closed else _NULL,
    }


def _part(node: Schema, keyword: str, kind: type) -> Any:
    return value if isinstance(value := node.get(keyword), kind) else kind()


def _try_out(keys: Schema) -> None:
    from llguidance import LLMatcher, LLTokenizer

    grammar = LLMatcher.grammar_from_json_schema(json.dumps(keys))
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    if matcher.is_error():
        return
    named = {name: None for name, schema in keys["properties"].items() if schema}
    opening = json.dumps(named, ensure_ascii=False, separators=(",", ":"))[:-1].encode()
    taken = matcher.try_consume_tokens(list(opening))
    if matcher.is_error():
        raise RequestError(
            f"The JSON schema can't be enforced: an object of {len(named):,} properties has too "
            "many that are optional. Require more of them, or nest them."
        )
    if named and taken == len(opening) and matcher.validate_tokens(list(b',"')) == 1:
        raise RequestError(
            "The JSON schema can't be enforced: patternProperties "
            f"{next(iter(keys['patternProperties']), '')[:80]!r} matches no key but those that "
            "are listed. Give their schemas under `properties` alone."
        )
