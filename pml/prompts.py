"""Parses prompts. What they name is checked against a schema in `selection`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated

from affix.pml.errors import Location, PMLError, brief
from affix.pml.markup import Element, decode, scan
from affix.pml.tree import ROLES, tidy

MAX_DOCUMENTS = 1024
DOCUMENTS_NOTE = "documents"
Documents = Annotated[Sequence[str], DOCUMENTS_NOTE]
"""Annotates a prompt function's argument: retrieved texts, each a span, kept in their order."""


@dataclass(frozen=True, slots=True)
class Import:
    name: str
    arguments: Mapping[str, str] = field(default_factory=dict)
    children: tuple["Import", ...] = ()
    scaffold: bool = False
    """Whether it names a scaffold rather than a module."""
    place: Location | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class NewText:
    text: str
    role: str | None = None


@dataclass(frozen=True, slots=True)
class Generate:
    role: str | None = None
    place: Location | None = field(default=None, compare=False)


PromptItem = Import | NewText | Generate


@dataclass(frozen=True, slots=True)
class Prompt:
    schema: str
    """The schema's name."""
    items: tuple[PromptItem, ...] = ()
    arguments: Mapping[str, str] = field(default_factory=dict)
    """For parameters outside modules."""
    place: Location | None = field(default=None, compare=False)


def parse_prompt(source: str | bytes) -> Prompt:
    root = scan(decode(source), "prompt", tags=None)
    items = _items(root, role=None)
    marks = [item for item in items if isinstance(item, Generate)]
    if len(marks) > 1:
        raise PMLError("a prompt may have only one <generate/>", marks[1].place)
    arguments = {name: value for name, value in root.attributes.items() if name != "schema"}
    return Prompt(root.require("schema"), tuple(items), arguments, root.place)


def _items(parent: Element, role: str | None) -> list[PromptItem]:
    items: list[PromptItem] = []
    pieces: list[str] = []
    for child in parent.children:
        if isinstance(child, str):
            pieces.append(child)
            continue
        items += _new_text(pieces, role)
        pieces.clear()
        if child.tag in ROLES:
            child.allow()
            items += _items(child, child.tag)
        elif child.tag == "generate":
            child.allow()
            child.require_empty()
            items.append(Generate(role, child.place))
        else:
            items.append(_import(child))
    return items + _new_text(pieces, role)


def _new_text(pieces: list[str], role: str | None) -> list[PromptItem]:
    run = tidy(pieces)
    return [NewText(str(run.pieces[0]), role)] if run else []


def _import(element: Element) -> Import:
    children = []
    for child in element.children:
        if isinstance(child, Element) and child.tag not in (*ROLES, "generate"):
            children.append(_import(child))
        elif isinstance(child, Element) or child.strip():
            raise element.error(
                f"<{brief(element.tag)}> may hold only imports: pass text as an argument or put "
                "it after the tag, and write &lt; for a < that starts no tag"
            )
    if element.tag != "scaffold":
        return Import(element.tag, element.attributes, tuple(children), place=element.place)
    element.allow("name")
    return Import(element.require("name"), {}, tuple(children), True, element.place)


def write_documents(name: str, given: object) -> str:
    """Empty for no documents, like any other argument that is left out."""
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if texts is None or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"the argument {name!r} must be a list of strings")
    return json.dumps(texts, ensure_ascii=False) if texts else ""


def read_documents(name: str, argument: str, place: Location | None) -> list[str]:
    texts = None
    with suppress(ValueError, RecursionError):
        texts = json.loads(argument or "[]", strict=False)
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise PMLError(f"the argument {name!r} must be a JSON array of strings", place)
    if len(texts) > MAX_DOCUMENTS:
        counts = f"{len(texts):,} documents, and the limit is {MAX_DOCUMENTS:,}"
        raise PMLError(f"the argument {name!r} has {counts}", place)
    return texts
