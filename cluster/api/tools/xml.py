"""Calls as Qwen writes them in XML: strings as they are, and other values as JSON."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any
from urllib.parse import unquote

from pydantic_core import from_json

Schema = Mapping[str, Any]
Values = frozenset[str]
"""What a schema allows: whole types by their names, and single values as JSON."""

FUNCTION = "<function="
ANY: Values = frozenset({"string", "number", "boolean", "null", "array", "object"})

_START = r"(?:<tool_call>\s*)?<function=(?P<name>[^<>\s]+)>(?=\s*</?(?:parameter|function|tool_))"
_NEXT = r"\s*(?:<tool_call>|<function=)"
# A value may hold a closing tag, so it takes two of them, or one and then the next call or the end.
_END = (
    r"(?:</parameter>\s*)?</function>\s*</tool_call>"
    r"|</parameter>\s*</(?:function|tool_call)>(?=\s)"
    rf"|(?:</parameter>\s*)?</(?:function|tool_call)>(?={_NEXT}|\s*\Z)"
    rf"|</parameter>(?={_NEXT})"
)
_EDGE = re.compile(f"{_START}|{_END}")
_EMPTY_END = re.compile(r"\s*(?:</function>\s*</tool_call>|</function>|</tool_call>)")
_PARAMETER = re.compile(r"(</parameter>\s*)?<parameter=([^<>\n]+)>")
# As Jinja prints them.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_DEEPEST = 100


@dataclass(slots=True)
class _Element:
    start: re.Match[str]
    end: re.Match[str]
    quoted: list["_Element"] = field(default_factory=list)
    """Calls that are only text in one of its values."""


def read_calls(
    text: str, functions: Mapping[str, Schema]
) -> Iterator[str | tuple[str, dict[str, Any]]]:
    """Names with their arguments, and the text around them. A call that was cut off is text."""
    at, known = 0, {name: Parameters(schema) for name, schema in functions.items()}
    for element in _elements(text):
        name = element.start["name"]
        if name in known and (texts := _arguments(text, element, known[name])) is not None:
            yield text[at : element.start.start()].rstrip()
            yield name, dict(known[name].typed(texts))
            at = element.end.end()
    yield text[at:]


def _elements(text: str) -> list[_Element]:
    opened: list[tuple[re.Match[str], int]] = []
    closed: list[_Element] = []
    at, may_go_on = 0, False
    while edge := _EDGE.search(text, at):
        gap, at = text[at : edge.start()], edge.end()
        may_go_on &= not (edge["name"] or "<tool_call>" in gap or FUNCTION in gap)
        if edge["name"] and (end := _EMPTY_END.match(text, at)):
            closed.append(_Element(edge, end))
            at = end.end()
        elif edge["name"]:
            opened.append((edge, len(closed)))
        elif opened:
            start, count = opened.pop()
            closed[count:], may_go_on = [_Element(start, edge, closed[count:])], True
        elif may_go_on and gap.strip() and edge[0].startswith("</parameter>"):
            # What seemed to end the last call was part of a value.
            closed[-1].end = edge
    return closed


def _arguments(text: str, element: _Element, known: "Parameters") -> dict[str, str] | None:
    """None if they can't be told apart without losing something."""
    start, end = element.start.end(), element.end.start()
    edges = [start, *(at for e in element.quoted for at in (e.start.start(), e.end.end())), end]
    spans = zip(edges[::2], edges[1::2], strict=True)
    tags = [tag for span in spans for tag in _PARAMETER.finditer(text, *span)]
    if text[start : tags[0].start() if tags else end].strip():
        return None
    through = start, element.end.end()
    unclosed = text.count("<parameter=", *through) > text.count("</parameter>", *through)
    given = {tag[2] for tag in tags if tag[1] or tag is tags[0]}
    real, quoting = tags[:1], False
    for tag in tags[1:]:
        declared = tag[2] in known.schemas
        if tag[1]:
            quoting &= not declared
        else:
            placed = text[tag.start() - 1] == "\n" or text[real[-1].end()] != "\n"
            expected = tag[2] not in given and (declared or not known.schemas)
            quoting = not (unclosed and placed and expected)
        real += [] if quoting else [tag]
    texts: dict[str, str] = {}
    for tag, until in zip(real, [*(tag.start() for tag in real[1:]), end], strict=False):
        value = text[tag.end() : until].removeprefix("\n").removesuffix("\n")
        if texts.setdefault(tag[2], value) != value:
            return None
    return texts


class Parameters:
    """A function's, through local references, unions and intersections."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._values: dict[int, Values] = {}
        self.schemas: dict[str, list[Any]] = {}
        """Several, if it is declared in several places."""
        self.required: set[str] = set()
        pending, seen = [(root, True)], set()
        for node, certain in pending:
            if isinstance(node, Mapping) and id(node) not in seen:
                seen.add(id(node))
                for key, schema in _part(node, "properties", dict).items():
                    self.schemas.setdefault(key, []).append(schema)
                self.required.update(map(str, _part(node, "required", list) if certain else ()))
                pending += [(each, certain) for each in self._all_of(node)]
                pending += [(each, False) for union in _unions(node) for each in union]

    def values(self, key: str) -> Values:
        schemas = self.schemas.get(key, [self._root.get("additionalProperties")])
        return frozenset().union(*{self._allowed(each, 0) for each in schemas} - {ANY}) or ANY

    def typed(self, texts: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
        """A blank where no string may be is null, or else no argument."""
        for key, text in texts.items():
            allowed = self.values(key)
            if json.dumps(text) in allowed:
                yield key, text
            elif text.strip() or "string" in allowed:
                yield key, _value(text, allowed)
            elif "null" in allowed:
                yield key, None

    def _allowed(self, schema: object, depth: int) -> Values:
        if not isinstance(schema, Mapping) or depth > _DEEPEST:
            return ANY
        if id(schema) not in self._values:
            self._values[id(schema)] = frozenset()  # A cycle adds nothing.
            limits = [self._allowed(each, depth + 1) for each in self._all_of(schema)]
            for union in _unions(schema):
                limits.append(frozenset().union(*(self._allowed(e, depth + 1) for e in union)))
            if types := _part(schema, "type", list) or _part(schema, "type", str).split():
                limits.append(
                    ANY & {"number" if each == "integer" else str(each) for each in types}
                )
            if listed := [schema["const"]] if "const" in schema else _part(schema, "enum", list):
                limits.append(frozenset(map(json.dumps, listed)))
            self._values[id(schema)] = reduce(_both, limits, ANY)
        return self._values[id(schema)]

    def _all_of(self, schema: Schema) -> list[Any]:
        return [self.referred(schema), *_part(schema, "allOf", list)]

    def referred(self, schema: Schema) -> Any:
        """What its `$ref` points to, or None."""
        target: Any = self._root if (path := _part(schema, "$ref", str)).startswith("#") else None
        for step in unquote(path).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            if isinstance(target, list) and step.isdecimal() and int(step[:9]) < len(target):
                target = target[int(step[:9])]
            else:
                target = target.get(step) if isinstance(target, Mapping) else None
        return target


def _part(schema: Schema, keyword: str, kind: type) -> Any:
    return value if isinstance(value := schema.get(keyword), kind) else kind()


def _unions(schema: Schema) -> list[list[Any]]:
    return [union for keyword in ("anyOf", "oneOf") if (union := _part(schema, keyword, list))]


def _type(value: object) -> str:
    return _TYPES.get(type(value), "number")


def _both(first: Values, second: Values) -> Values:
    pairs = (first, second), (second, first)
    singles = {v for own, other in pairs for v in own - ANY if _type(json.loads(v)) in other}
    return first & second | singles


def _value(text: str, allowed: Values) -> Any:
    with suppress(ValueError):
        value = from_json(_PYTHON_WORDS.get(text.strip(), text), allow_inf_nan=False)
        unlike_text = _type(value) in allowed & {"null", "array", "object"}
        if "string" not in allowed or allowed == ANY or unlike_text:
            return value
    return text
