"""Lark rules for calls in a model's own format."""

import json
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from llguidance import LLMatcher

from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.tools import gemma, xml
from affix.cluster.api.tools.formats import MARKER, CallFormat
from affix.cluster.api.tools.prompting import CallableTools, Function
from affix.engine.decoding.grammar import check_no_dead_end, subschemas
from affix.engine.errors import RequestError
from affix.engine.text.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"

# As chat templates print JSON. Free whitespace would let a model pad for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_CALL_ID = "/[a-zA-Z0-9]{9}/"
# In a rule's parameter. Any further arguments keep their order.
_BITS = 64
_GEMMA_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("minLength", "maxLength"),
}
_NOTES = {
    *("title", "description", "default", "examples", "deprecated", "nullable"),
    *("$schema", "$comment", "$defs", "definitions"),
}
_Rules = Iterator[str]


class Markup:
    """Spells text for a grammar. A marker is its own token if it has one, as the model learned."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._token = tokenizer.backend.token_to_id

    def __call__(self, text: str) -> str:
        spelled, plain = [], ""
        for index, piece in enumerate(MARKER.split(text)):
            if index % 2 and (token := self._token(piece)) is not None:
                spelled += [_literal(plain)] * bool(plain) + [f"<[{token}]>"]
                plain = ""
            else:
                plain += piece
        return " ".join(spelled + [_literal(plain)] * bool(plain))

    def is_plain(self, text: str) -> bool:
        return self(text) == _literal(text)

    def text_until(self, rule: str, end: str, text: str = ANY_TEXT) -> _Rules:
        """Defines `rule`: `text` up to the first `end`, and that too."""
        if self.is_plain(end):
            yield f"{rule}[lazy]: {text} {self(end)}"
        else:
            yield f"{rule.upper()}: {text} & /(?s:.+)/ & {without(end.strip())}"
            optional = "" if re.search(r"\{[1-9]", text) else "?"
            yield f"{rule}: {rule.upper()}{optional} {self(end.lstrip())}"


def without(text: str) -> str:
    return f"~({ANY_TEXT} {_literal(text)} {ANY_TEXT})"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def call_rules(tools: CallableTools, form: CallFormat, markup: Markup) -> list[str]:
    """Defines `calls`, all that follows the first call's opener, and each tool's `arguments_N`."""
    rules, choices = list[str](), []
    before, middle, after = form.pieces
    for index, function in enumerate(tools.functions):
        rule, schema = f"arguments_{index}", _enforceable(function)
        if form.style == "gemma":
            rules += _GemmaValues(rule, schema, function, markup).rules()
        elif form.argument:
            rules += _parameter_rules(rule, schema, function, form, markup)
        else:
            rules.append(f"{rule}: {_json_rule(schema, function)}")
        header = markup(before + function.name + middle)
        if form.with_ids and form.style == "named":
            header = f"{markup(function.name + '[CALL_ID]')} {_CALL_ID} {markup(middle)}"
        choices.append(f"{header} {rule}")
    several = tools.several and (form.between or form.closer)
    calls = f"call ({markup(form.between)} call)*" if several else "call"
    return [
        *rules,
        f"call: ({' | '.join(choices)}) {markup(after)}",
        f"calls: {markup(form.around[0])} {calls} {markup(form.around[1])}",
    ]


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


def _parameter_rules(
    rule: str, root: xml.Schema, function: Function, form: CallFormat, markup: Markup
) -> _Rules:
    """For arguments in tags, whose strings are written as they are."""
    known, (before, middle, end) = xml.Parameters(root), re.split("KEY|VALUE", form.argument)
    keys = list(known.schemas)
    keys[:_BITS] = sorted(keys[:_BITS], key=lambda key: key not in known.required)
    arguments = []
    for index, key in enumerate(keys):
        value, allowed = f"{rule}_{index}", known.values(key)
        if "string" in allowed:
            yield from markup.text_until(value, end)
        else:
            words = sorted(each for each in allowed if each.startswith('"'))
            choices = [_literal(json.loads(each)) for each in words]
            if len(words) < len(allowed):
                yield f"{value}_json: {_json_within(root, known.schemas[key], function)}"
                choices.append(f"{value}_json")
            yield f"{value}: ({' | '.join(choices)}) {markup(end)}"
        arguments.append(f"{markup(before + key + middle)} {value}")
    ending = [
        f"({argument}){'' if key in known.required else '?'}"
        for key, argument in zip(keys[_BITS:], arguments[_BITS:], strict=True)
    ]
    if not keys and root.get("additionalProperties", "properties" not in root):
        yield from markup.text_until(f"{rule}_any", end)
        ending.append(rf"({markup(before)} /[^<>\n]+/ {markup(middle)} {rule}_any)*")
    if keys:
        required = len(known.required.intersection(keys[:_BITS]))
        yield _any_order(f"{rule}_rest", arguments[:_BITS], required)
        ending.insert(0, f"{rule}_rest::0x0")
    yield f"{rule}: {' '.join(ending) or _literal('')}"


def _any_order(rule: str, items: list[str], required: int) -> str:
    """Each at most once, and the first few surely: the rule's parameter has a bit for each."""
    steps = [f"{item} {rule}::set_bit({n}) %if bit_clear({n})" for n, item in enumerate(items)]
    done = f'"" %if is_ones([0:{required}])' if required else '""'
    return f"{rule}::_ : {' | '.join([*steps, done])}"


class _GemmaValues:
    """Rules for a schema in Gemma's syntax. What that can't enforce is written in JSON."""

    def __init__(self, rule: str, root: xml.Schema, function: Function, markup: Markup) -> None:
        self._rule, self._root, self._function, self._markup = rule, root, function, markup
        self._known = xml.Parameters(root)
        self._schemas: list[Any] = [root]
        self._names = {id(root): rule}
        self._more: list[str] = []

    def rules(self) -> _Rules:
        for schema in self._schemas:  # It grows meanwhile.
            rule = self._names[id(schema)]
            yield f"{rule}: {self._value(rule, schema) or self._json(schema)}"
        yield from self._more

    def _name(self, schema: Any) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = f"{self._rule}_{len(self._schemas)}"
            self._schemas.append(schema)
        return self._names[id(schema)]

    def _json(self, schema: Any) -> str:
        return _json_within(self._root, [schema], self._function)

    def _value(self, rule: str, schema: Any) -> str | None:
        schema = {} if schema is True else schema
        if not isinstance(schema, Mapping):
            return None
        keywords = schema.keys() - _NOTES
        if keywords == {"$ref"} and (target := self._known.referred(schema)) is not None:
            return self._name(target)
        if keywords == {"anyOf"} and False not in schema["anyOf"]:
            return " | ".join(map(self._name, schema["anyOf"]))
        types = schema.get("type", sorted(xml.ANY))
        types = [types] if isinstance(types, str) else types
        if keywords - {"type"} in ({"enum"}, {"const"}) and "string" in types:
            words = schema.get("enum", [schema.get("const")])
            if words and all(isinstance(word, str) for word in words):
                return " | ".join(map(self._quoted, words))
        if not keywords <= _GEMMA_KEYWORDS:
            return None
        own = {"string": self._string, "array": self._array, "object": self._object}
        choices = [
            own[kind](f"{rule}_{kind}", schema) if kind in own else self._json({"type": kind})
            for kind in dict.fromkeys(types)
        ]
        return None if None in choices else " | ".join(map(str, choices))

    def _quoted(self, text: str) -> str:
        return self._markup(gemma.QUOTE + text + gemma.QUOTE)

    def _string(self, rule: str, schema: xml.Schema) -> str:
        length = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
        self._more += self._markup.text_until(rule, gemma.QUOTE, f"/(?s:.{{{length}}})/")
        return f"{self._markup(gemma.QUOTE)} {rule}"

    def _array(self, rule: str, schema: xml.Schema) -> str | None:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        items = schema.get("items", True)
        if most == 0 or not (items is True or isinstance(items, Mapping)):
            return None
        item, more = self._name(items), f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        listed = item if most == 1 else f'{item} ("," {item}){{{more}}}'
        return f'"[" ({listed}){"" if least else "?"} "]"'

    def _object(self, rule: str, schema: xml.Schema) -> str | None:
        schemas = {
            key: own for key, own in schema.get("properties", {}).items() if own is not False
        }
        required = set(schema.get("required", ()))
        if len(schemas) > _BITS or not required <= schemas.keys():
            return None
        if not schemas:
            other = schema.get("additionalProperties", "properties" not in schema)
            if other is False:
                return '"{" "}"'
            pair = f"/{gemma.BARE_KEY}:/ {self._name(other)}"
            return f'"{{" ({pair} ("," {pair})*)? "}}"'
        pairs = [
            (
                _literal(f"{key}:")
                if re.fullmatch(gemma.BARE_KEY, key)
                else f'{self._quoted(key)} ":"'
            )
            + f" {self._name(schemas[key])}"
            for key in sorted(schemas, key=lambda key: key not in required)
        ]
        self._more.append(_any_order(rule, [f'"," {pair}' for pair in pairs], len(required)))
        firsts = " | ".join(f"{pair} {rule}::{1 << n:#x}" for n, pair in enumerate(pairs))
        self._more.append(f"{rule}_first: {firsts}")
        return f'"{{" {rule}_first{"" if required else "?"} "}}"'


def _json_within(root: xml.Schema, schemas: list[Any], function: Function) -> str:
    """Any of these parts of `root`."""
    refers = '"$ref"' in json.dumps(schemas)
    definitions = {key: root[key] for key in ("$defs", "definitions") if refers and key in root}
    return _json_rule({"anyOf": schemas, **definitions}, function)


def _json_rule(schema: Mapping[str, Any], function: Function) -> str:
    """Only a strict function is refused for a keyword that can't be enforced."""
    return (
        f"%json {json.dumps({**schema, 'x-guidance': _SPACING | {'lenient': not function.strict}})}"
    )
