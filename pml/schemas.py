"""Parses and checks schemas."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from affix.pml.errors import PMLError, brief, suggest
from affix.pml.markup import (
    MAX_CHARACTERS,
    MAX_NAME_LENGTH,
    MAX_RESERVED_TOKENS,
    NAME,
    Element,
    decode,
    scan,
)
from affix.pml.tree import (
    ROLES,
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
    tidy,
)

RESERVED_NAMES = frozenset({*ROLES, "prompt", "scaffold", "generate"})
"""Tags with a meaning of their own in a prompt."""

_PARAM_TAGS = ("param", "parameter")
_TAGS = frozenset({"schema", "module", "union", "scaffold", "generate", *_PARAM_TAGS, *ROLES})
_SCHEMA_NAME = r"\w[\w.-]*"


def parse_schema(source: str | bytes, name: str | None = None) -> Schema:
    """Opens no file, so refuses `src`. `name` overrides the schema's own."""
    return _SchemaReader(folder=None).schema(decode(source), name)


def load_schema(path: str | os.PathLike[str], name: str | None = None) -> Schema:
    """Reads a schema file, and the files that its modules name with `src`."""
    file = Path(path)
    return _SchemaReader(file.parent).schema(_read(file), name)


def _read(file: Path) -> str:
    with file.open("rb") as stream:
        return decode(stream.read(4 * MAX_CHARACTERS + 1))


class _SchemaReader:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._characters = 0
        self._reserved_tokens = 0

    def schema(self, text: str, name: str | None) -> Schema:
        self._characters = len(text)
        root = scan(text, "schema", _TAGS)
        root.allow("name", "lead_in")
        # A name that was given apart from the text has no place in it.
        name, error = (root.require("name"), root.error) if name is None else (name, PMLError)
        _check_name(name, _SCHEMA_NAME, error)
        children = self._children(root, set(), cache=True)
        runs = [node for node in in_scope(children) if isinstance(node, Run)]
        if any(isinstance(p, Param) and p.name == "schema" for run in runs for p in run.pieces):
            raise root.error("a parameter outside modules can't be named 'schema'")
        lead_in = root.attributes.get("lead_in")
        return Schema(name, children, lead_in, root.place, tuple(root.warnings))

    def _children(self, parent: Element, taken: set[str], cache: bool) -> tuple[Node, ...]:
        """`taken` holds the names already used in the enclosing module."""
        nodes: list[Node | None] = []
        pieces: list[str | Param] = []
        for child in parent.children:
            if isinstance(child, str):
                pieces.append(child)
            elif child.tag in _PARAM_TAGS:
                pieces.append(self._param(child))
            else:
                nodes += [tidy(pieces), self._node(child, taken, cache)]
                pieces.clear()
        return tuple(filter(None, [*nodes, tidy(pieces)]))

    def _node(self, element: Element, taken: set[str], cache: bool) -> Node:
        if element.tag in ROLES:
            element.allow()
            return Turn(element.tag, self._children(element, taken, cache))
        if element.tag == "module":
            return self._module(element, taken, cache)
        if element.tag == "union":
            return self._union(element, taken, cache)
        if element.tag == "scaffold":
            return self._scaffold(element, taken, cache)
        raise element.error(
            f"<{element.tag}> can't be inside a schema; as text, write &lt;{element.tag}>"
        )

    def _module(self, element: Element, taken: set[str], cache: bool) -> Module:
        element.allow("name", "cache", "src")
        name = _name(element)
        if name in RESERVED_NAMES:
            raise element.error(f"a module can't be named {name!r}: that is a tag in prompts")
        _claim(element, f"module {name!r}", taken)
        flag = element.attributes.get("cache", str(cache)).strip().lower()
        if flag not in ("true", "false"):
            raise element.error(f'cache must be "true" or "false", not {brief(flag)!r}')
        if "src" in element.attributes:
            element.require_empty()
            element.children = ["\n", self._include(element)]
        cache = flag == "true"
        return Module(name, self._children(element, set(), cache), cache, element.place)

    def _include(self, element: Element) -> str:
        src = element.attributes["src"]
        if self._folder is None:
            raise element.error(
                f"src={brief(src)!r} is read by `affix schema add`; the server opens no files"
            )
        try:
            text = _read(self._folder / src)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise element.error(f"can't read src={brief(src)!r}: {cause}") from error
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise element.error(f"with its files, the schema is over {MAX_CHARACTERS:,} characters")
        return text

    def _union(self, element: Element, taken: set[str], cache: bool) -> Union:
        element.allow("scaffold")
        children = self._children(element, taken, cache)
        members = tuple(child for child in children if isinstance(child, Module))
        if len(members) < len(children):
            raise element.error("a <union> holds only modules: move other text and tags into one")
        scaffold = element.attributes.get("scaffold")
        names = [member.name for member in members]
        if scaffold is not None and scaffold not in names:
            raise element.error(
                f"this union has no member {brief(scaffold)!r}{suggest(scaffold, names)}"
            )
        return Union(members, scaffold)

    def _scaffold(self, element: Element, taken: set[str], cache: bool) -> Scaffold:
        element.allow("name")
        name = _name(element)
        _claim(element, f"scaffold {name!r}", taken)
        children = self._children(element, taken, cache)
        if not all(isinstance(node, Module | Turn) for node in in_scope(children)):
            raise element.error("a <scaffold> holds only modules, and roles around them")
        return Scaffold(name, children)

    def _param(self, element: Element) -> Param:
        if (kind := element.attributes.get("type")) is not None:
            if kind != "documents":
                raise element.error(f'type must be "documents", not {brief(kind)!r}')
            element.allow("name", "type")
            element.require_empty()
            return DocumentsParam(_name(element))
        spelling = "length" if "length" in element.attributes else "len"
        element.allow("name", spelling, "scaffold")
        element.require_empty()
        name, length = _name(element), element.require(spelling).strip()
        if not re.fullmatch("[0-9]{1,9}", length) or not int(length):
            raise element.error(f"{spelling} must be a whole number from 1, not {brief(length)!r}")
        self._reserved_tokens += int(length)
        if self._reserved_tokens > MAX_RESERVED_TOKENS:
            raise element.error(
                f"parameters reserve more than the limit of {MAX_RESERVED_TOKENS:,} tokens"
            )
        return Param(name, int(length), element.attributes.get("scaffold", ""))


def _name(element: Element) -> str:
    name = element.require("name")
    _check_name(name, NAME, element.error)
    return name


def _check_name(name: str, pattern: str, error: Callable[[str], PMLError]) -> None:
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(pattern, name):
        first = "a letter, a digit or _" if pattern == _SCHEMA_NAME else "a letter or _"
        raise error(
            f"{brief(name)!r} isn't a valid name: start with {first}, then use letters, "
            f"digits, _, . and -, {MAX_NAME_LENGTH} at most"
        )


def _claim(element: Element, label: str, taken: set[str]) -> None:
    if label in taken:
        raise element.error(f"duplicate {label}: names must differ within their parent")
    taken.add(label)
