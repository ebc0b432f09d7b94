"""Constrained output, through llguidance, which is imported only once a request needs it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from affix.engine.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from affix.engine.text.tokenizer import Tokenizer


def json_grammar(schema: dict[str, Any]) -> str:
    """The grammar of the JSON values that match a schema."""
    from llguidance import LLMatcher

    try:
        # Unbounded whitespace lets a weak model fill max_tokens without saying anything.
        grammar = LLMatcher.grammar_from_json_schema(
            schema, defaults={"whitespace_pattern": r"[ \n]{1,12}"}
        )
        problem = LLMatcher.validate_grammar(grammar)
    except ValueError as error:
        problem = str(error)
    if problem:
        raise RequestError(f"The JSON schema can't be enforced: {problem}")
    check_no_dead_end(schema)
    return grammar


class Constraint:
    """One output's place in a grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher
        self._check()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def allowed(self) -> bytes:
        """A bit for each token, lowest first."""
        bits = self._matcher.compute_bitmask()
        self._check()
        return bits

    def advance(self, token: int) -> bool:
        """Returns whether the output is now complete."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise RequestError(f"The output format can't be enforced: {cause}")


class Grammars:
    """Starts constraints for one model. Its token table is built on first use."""

    def __init__(self, tokenizer: "Tokenizer", vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size

    def start(self, grammar: str) -> Constraint:
        """It may take seconds, without the GIL. Copies share what it has computed."""
        from llguidance import LLMatcher

        constraint = Constraint(LLMatcher(self._table, grammar, log_level=0))
        constraint.allowed()
        return constraint

    def build_table(self) -> None:
        """That holds the GIL, so a replica does it before it serves."""
        with suppress(RequestError):
            _ = self._table

    @cached_property
    def _table(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        backend = self._tokenizer.backend
        try:
            return LLTokenizer(
                backend.to_str(),
                n_vocab=max(self._vocab_size, backend.get_vocab_size()),
                eos_token=sorted(self._tokenizer.stop_tokens) or None,
            )
        except ValueError as error:
            raise RequestError(f"This model's tokenizer can't follow a grammar: {error}") from None


# llguidance's parser has room for about 500 optional keys that may come next.
_FEW_PROPERTIES = 256
_NULL = {"type": "null"}
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")

Schema = Mapping[str, Any]


def check_no_dead_end(schema: Schema) -> None:
    """Refuses a schema that llguidance compiles, and then can't follow to its end.

    Both causes lie in an object's keys, so each doubtful one is tried alone, with null values.
    """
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
