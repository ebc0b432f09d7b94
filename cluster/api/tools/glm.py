"""Calls as GLM writes them: a name, and then tagged keys and values, typed as in Qwen's XML."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from affix.cluster.api.tools.xml import Parameters, Schema

_START = re.compile(r"<tool_call>\s*([\w.:-]+)")
_KEY = r"<arg_key>([^<>]*)</arg_key>\s*<arg_value>"
_NEXT_KEY = re.compile(rf"\s*{_KEY}")
_TAG = re.compile(rf"{_KEY}|</arg_value>(?=(\s*<arg_key>)?)")
_END = re.compile(r"\s*(?:</tool_call>|(?=<tool_call>))")
_AFTER_END = re.compile("<tool_call>|(</arg_value>)")


def read_calls(
    text: str, functions: Mapping[str, Schema]
) -> Iterator[str | tuple[str, dict[str, Any]]]:
    """Names with their arguments, and the text around them. A call that was cut off is text."""
    at, read, known = 0, 0, {name: Parameters(schema) for name, schema in functions.items()}
    while start := _START.search(text, read):
        pairs, read = _arguments(text, start.end())
        if start[1] in known and pairs is not None and len(dict(pairs)) == len(set(pairs)):
            yield text[at : start.start()].rstrip()
            yield start[1], dict(known[start[1]].typed(dict(pairs)))
            at = read
    yield text[at:]


def _arguments(text: str, at: int) -> tuple[list[tuple[str, str]] | None, int]:
    """None if they are malformed; and where the call ends. A value may quote tags, or calls."""
    if end := _END.match(text, at):
        return [], end.end()
    if not (key := _NEXT_KEY.match(text, at)):
        return None, at
    pairs, quoted, at = [], 0, key.end()
    while tag := _TAG.search(text, at):
        at = tag.end()
        if tag[1] is not None or quoted:
            quoted += 1 if tag[1] is not None else -1
        elif tag[2]:
            pairs.append((key[1].strip(), text[key.end() : tag.start()]))
            if not (key := _NEXT_KEY.match(text, at)):
                return None, at
            at = key.end()
        elif end := _END.match(text, at):
            # If another value seems to end after it, this was only text.
            if not ((later := _AFTER_END.search(text, end.end())) and later[1]):
                return [*pairs, (key[1].strip(), text[key.end() : tag.start()])], end.end()
            at = later.start()
    return None, len(text)
