"""A prompt to start from, for any schema."""

import json
from collections.abc import Callable, Iterable, Iterator

from affix.pml.prompts import Import, NewText, Prompt
from affix.pml.tree import DocumentsParam, Module, Node, Param, Run, Schema, Union, in_scope

_QUESTION = "What matters most here?"
_DOCUMENTS = ["The first document.", "The second document."]

CountTokens = Callable[[str], int]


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
