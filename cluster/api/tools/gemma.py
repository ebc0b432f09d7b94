"""Calls as Gemma 4 writes them: like JSON, but keys are bare, and strings raw between marks."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from affix.cluster.api.tools.xml import Parameters, Schema

QUOTE = '<|"|>'
BARE_KEY = r"[\w$@.-]+"

_QUOTE = re.escape(QUOTE)
_START = re.compile(r"<\|tool_call>\s*call:([\w.:-]+)\s*(?=\{)")
_PIECE = re.compile(
    rf"\s*(?:{_QUOTE}(?P<string>.*?){_QUOTE}"
    r'|(?P<json>"(?:[^"\\]|\\.)*"|[{}\[\],:])'
    r'|(?P<key>[^\s{}\[\],:<"][^{}\[\],:<"]{0,255})(?=:)'
    r"|(?P<word>[\w.+-]+))",
    re.DOTALL,
)
_END = re.compile(r"\s*(?:<tool_call\|>|(?=<\|tool_call>)|\Z)")
_AFTER_END = re.compile(rf"<\|tool_call>|({_QUOTE})")
# As Jinja prints them.
_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_calls(
    text: str, functions: Mapping[str, Schema]
) -> Iterator[str | tuple[str, dict[str, Any]]]:
    """Names with their arguments, and the text around them. A call that was cut off is text."""
    at, read, known = 0, 0, {name: Parameters(schema) for name, schema in functions.items()}
    while start := _START.search(text, read):
        arguments, read = _arguments(text, start.end(), known.get(start[1], Parameters({})))
        if start[1] not in known or arguments is None or not (end := _END.match(text, read)):
            continue
        # If a string seems to end after it, this was only text.
        if not ((later := _AFTER_END.search(text, end.end())) and later[1]):
            yield text[at : start.start()].rstrip()
            yield start[1], arguments
            at = read = end.end()
    yield text[at:]


def _arguments(text: str, at: int, known: Parameters) -> tuple[dict[str, Any] | None, int]:
    """None if they are malformed; and how far they go."""
    written: list[str] = []
    depth, key = 0, ""
    while piece := _PIECE.match(text, at):
        at, string, word = piece.end(), piece["string"], piece["word"]
        if piece["json"]:
            depth += (piece["json"] in "{[") - (piece["json"] in "}]")
            written.append(piece["json"])
            key = key if piece["json"] == ":" else ""
        elif piece["key"]:
            key = piece["key"].rstrip()
            written.append(json.dumps(key))
        else:
            allowed = known.values(key) if depth == 1 and key else None
            # Digits that should have been quoted, or a value that shouldn't.
            if word and allowed and word[-1].isdigit() and "number" not in allowed:
                written.append(json.dumps(dict(known.typed({key: word}))[key]))
            elif word:
                written.append(_WORDS.get(word, word))
            elif allowed and "string" not in allowed:
                written.append(json.dumps(dict(known.typed({key: string})).get(key, string)))
            else:
                written.append(json.dumps(string))
        if not depth:
            try:
                arguments = json.loads(" ".join(written), object_pairs_hook=_object, strict=False)
                json.dumps(arguments, allow_nan=False)
            except (ValueError, RecursionError):
                return None, at
            return arguments, at
    # No call begins inside a string that was never closed.
    return None, len(text) if text[at : at + 64].lstrip().startswith(QUOTE) else at


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if any(found[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return found
