"""The `prompt` decorator: a Python function as a schema, and each call of it as a prompt."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import update_wrapper
from typing import Generic, ParamSpec

from affix.pml.compiler import CompiledFunction, Speaker, compile_function
from affix.pml.prompts import NewText, Prompt
from affix.pml.schemas import parse_schema
from affix.pml.tree import Schema
from affix.pml.writer import to_pml

P = ParamSpec("P")


@dataclass(frozen=True, slots=True)
class PromptCall:
    """A prompt with its schema. `str()` gives the prompt's PML."""

    schema: Schema
    prompt: Prompt

    def add(self, text: str, role: Speaker | None = None) -> "PromptCall":
        """The same prompt, followed by new text of any length."""
        items = (*self.prompt.items, NewText(text, role))
        return replace(self, prompt=replace(self.prompt, items=items))

    def __str__(self) -> str:
        return to_pml(self.prompt)


class PromptFunction(Generic[P]):
    def __init__(self, function: Callable[P, object]) -> None:
        update_wrapper(self, function)
        self.compiled: CompiledFunction = compile_function(function)
        # Named by its content, so that two versions of a program can share a server.
        unnamed = Schema("", self.compiled.nodes)
        name = f"{function.__name__[:100]}-{unnamed.digest.hex()[:12]}"
        # Parsing it applies the server's limits now.
        self.schema = parse_schema(to_pml(replace(unnamed, name=name)))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> PromptCall:
        arguments, imports = self.compiled.call(*args, **kwargs)
        return PromptCall(self.schema, Prompt(self.schema.name, imports, arguments))


def prompt(function: Callable[P, object]) -> PromptFunction[P]:
    """Compiles a function whose string statements are a prompt. Its body is never run as such.

    `if` becomes a module; `if/elif/else` and `match` a union; a call of another such function a
    nested module; an argument in an f-string a parameter, whose annotation gives its `MaxTokens`,
    or is `Documents`. Anything else raises `PMLError` with its line.
    """
    if not inspect.isfunction(function):
        raise TypeError(f"@prompt decorates a function, not {type(function).__name__}")
    return PromptFunction(function)
