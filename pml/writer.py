"""Writes schemas and prompts as PML that parses back the same, and drafts a sample prompt."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

from affix.pml.markup import ENTITIES
from affix.pml.prompts import Generate, Import, NewText, Prompt, PromptItem
from affix.pml.tree import (
    DocumentsParam,
    Module,
    Node,
    Param,
    Run,
    Scaffold,
    Schema,
    Turn,
    Union,
    in_scope,
)

_NAMED = {letter: f"&{name};" for name, letter in ENTITIES.items()}
_IN_TEXT = re.compile(r"[<&\r\0]")
_IN_VALUE = re.compile(r'[<&"\r\0\n]')
_AT_EDGES = re.compile(r"\A\s|\s\Z")
_INDENT = "  "
_QUESTION = "What matters most here?"
_DOCUMENTS = ["The first document.", "The second document."]
CountTokens = Callable[[str], int]


def to_pml(document: Schema | Prompt) -> str:
    if isinstance(document, Schema):
        lead_in = {} if document.lead_in is None else {"lead_in": document.lead_in}
        children = _nodes(document.children, cache=True)
        lines = _element("schema", {"name": document.name, **lead_in}, children)
    else:
        attributes = {"schema": document.schema, **document.arguments}
        items = (line for item in document.items for line in _item(item))
        lines = _element("prompt", attributes, items)
    return "\n".join(lines) + "\n"


def _nodes(nodes: Iterable[Node], cache: bool) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, Run):
            yield from _run(node.pieces)
        elif isinstance(node, Turn):
            yield from _element(node.role, {}, _nodes(node.children, cache))
        elif isinstance(node, Module):
            flag = {} if node.cache == cache else {"cache": str(node.cache).lower()}
            children = _nodes(node.children, node.cache)
            yield from _element("module", {"name": node.name, **flag}, children)
        elif isinstance(node, Scaffold):
            yield from _element("scaffold", {"name": node.name}, _nodes(node.children, cache))
        else:
            scaffold = {} if node.scaffold is None else {"scaffold": node.scaffold}
            yield from _element("union", scaffold, _nodes(node.members, cache))


def _item(item: PromptItem) -> list[str]:
    if isinstance(item, Import):
        children = (line for child in item.children for line in _item(child))
        if item.scaffold:
            return _element("scaffold", {"name": item.name}, children)
        return _element(item.name, item.arguments, children)
    lines = ["<generate/>"] if isinstance(item, Generate) else _run([item.text])
    if item.role:
        return _element(item.role, {}, lines)
    return lines


def _run(pieces: Iterable[str | Param]) -> list[str]:
    text = "".join(
        _IN_TEXT.sub(_escape, piece) if isinstance(piece, str) else _param(piece)
        for piece in pieces
    )
    # One reference at each edge shields all the whitespace behind it.
    return _AT_EDGES.sub(_escape, text).split("\n")


def _param(param: Param) -> str:
    if isinstance(param, DocumentsParam):
        return _element("param", {"name": param.name, "type": "documents"}, ())[0]
    scaffold = {"scaffold": param.scaffold} if param.scaffold else {}
    return _element("param", {"name": param.name, "len": str(param.length), **scaffold}, ())[0]


def _element(tag: str, attributes: Mapping[str, str], body: Iterable[str]) -> list[str]:
    opening = tag + "".join(
        f' {name}="{_IN_VALUE.sub(_escape, value)}"' for name, value in attributes.items()
    )
    lines = [_INDENT + line if line else line for line in body]
    return [f"<{opening}>", *lines, f"</{tag}>"] if lines else [f"<{opening}/>"]


def _escape(match: re.Match[str]) -> str:
    return _NAMED.get(match[0]) or f"&#{ord(match[0])};"


def sample_prompt(schema: Schema, count_tokens: CountTokens) -> Prompt:
    """Imports each module, and the first member of each union, with arguments that fit."""
    imports = _imports(schema.children, count_tokens)
    arguments = _arguments(schema.children, count_tokens)
    return Prompt(schema.name, (*imports, NewText(_QUESTION, "user")), arguments)


def _imports(nodes: Iterable[Node], count_tokens: CountTokens) -> Iterator[Import]:
    for node in nodes:
        if isinstance(node, Module):
            nested = tuple(_imports(node.children, count_tokens))
            yield Import(node.name, _arguments(node.children, count_tokens), nested)
        elif isinstance(node, Union):
            yield from _imports(node.members[:1], count_tokens)
        elif not isinstance(node, Run):
            yield from _imports(node.children, count_tokens)


def _arguments(nodes: Iterable[Node], count_tokens: CountTokens) -> dict[str, str]:
    pieces = (piece for node in in_scope(nodes) if isinstance(node, Run) for piece in node.pieces)
    # A name may be used twice. The one with the least room comes last, and decides.
    params = sorted((p for p in pieces if isinstance(p, Param)), key=lambda param: -param.length)
    return {param.name: _argument(param, count_tokens) for param in params}


def _argument(param: Param, count_tokens: CountTokens) -> str:
    if isinstance(param, DocumentsParam):
        return json.dumps(_DOCUMENTS)
    text = param.scaffold or param.name
    while text and count_tokens(text) > param.length:
        text = text[: len(text) // 2]
    return text
