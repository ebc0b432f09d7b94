"""Checks a prompt's imports against its schema."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from affix.pml.errors import Location, PMLError, brief, suggest
from affix.pml.prompts import Generate, Import, Prompt
from affix.pml.tree import ROLES, Module, Node, Param, Run, Scaffold, Union, in_scope


class Scope:
    """The names that a prompt may use inside one module, or at the top of a schema."""

    def __init__(self, label: str, children: Iterable[Node]) -> None:
        self.label = label
        self.modules: dict[str, Scope] = {}
        self.params: dict[str, Param] = {}
        self.scaffolds: dict[str, list[str]] = {}
        self.unions: dict[str, int] = {}
        """Which union each member belongs to."""
        for index, node in enumerate(in_scope(children)):
            if isinstance(node, Module):
                self.modules[node.name] = Scope(f"module {node.name!r}", node.children)
            elif isinstance(node, Union):
                self.unions |= {member.name: index for member in node.members}
            elif isinstance(node, Scaffold):
                members = in_scope(node.children)
                self.scaffolds[node.name] = [m.name for m in members if isinstance(m, Module)]
            elif isinstance(node, Run):
                self.params |= {p.name: p for p in node.pieces if isinstance(p, Param)}

    def path_to(self, name: str) -> list[str] | None:
        if name in self.modules:
            return [name]
        for child, scope in self.modules.items():
            if path := scope.path_to(name):
                return [child, *path]
        return None


@dataclass(slots=True)
class Selection:
    """What a prompt takes from one module, or from the top of the schema."""

    arguments: Mapping[str, str]
    place: Location | None
    in_suffix: bool = False
    """Whether it was imported after `<generate/>`."""
    modules: dict[str, "Selection"] = field(default_factory=dict)


def select(scope: Scope, prompt: Prompt) -> Selection:
    imports: list[tuple[Import, bool]] = []
    in_suffix = False
    for item in prompt.items:
        in_suffix |= isinstance(item, Generate)
        if isinstance(item, Import):
            imports.append((item, in_suffix))
    return _fill(Selection(prompt.arguments, prompt.place), scope, imports)


def _fill(selection: Selection, scope: Scope, imports: list[tuple[Import, bool]]) -> Selection:
    for name in selection.arguments:
        if name not in scope.params:
            raise PMLError(
                f"{scope.label} has no parameter {brief(name)!r}{suggest(name, scope.params)}",
                selection.place,
            )
    chosen: dict[int, str] = {}
    for item, in_suffix in _expand_scaffolds(scope, imports):
        if item.name not in scope.modules:
            raise PMLError(_unknown_module(scope, item.name), item.place)
        if item.name in selection.modules:
            raise PMLError(f"module {item.name!r} is imported twice", item.place)
        if item.name in scope.unions:
            first = chosen.setdefault(scope.unions[item.name], item.name)
            if first != item.name:
                raise PMLError(
                    f"{first!r} and {item.name!r} are in one union: import at most one", item.place
                )
        selection.modules[item.name] = _fill(
            Selection(item.arguments, item.place, in_suffix),
            scope.modules[item.name],
            [(child, in_suffix) for child in item.children],
        )
    return selection


def _expand_scaffolds(
    scope: Scope, imports: list[tuple[Import, bool]]
) -> list[tuple[Import, bool]]:
    """A scaffold stands for those of its modules that aren't imported by name."""
    named = [(item, in_suffix) for item, in_suffix in imports if not item.scaffold]
    implied: list[tuple[Import, bool]] = []
    seen: set[str] = set()
    for item, in_suffix in imports:
        if not item.scaffold:
            continue
        if item.name not in scope.scaffolds:
            hint = suggest(item.name, scope.scaffolds)
            raise PMLError(f"{scope.label} has no scaffold {brief(item.name)!r}{hint}", item.place)
        if item.name in seen or any(child.scaffold for child in item.children):
            raise PMLError(f"scaffold {item.name!r} is imported twice or holds another", item.place)
        seen.add(item.name)
        named += [(child, in_suffix) for child in item.children]
        members = scope.scaffolds[item.name]
        implied += [(Import(name, place=item.place), in_suffix) for name in members]
    names = {item.name for item, _ in named}
    return named + [(item, in_suffix) for item, in_suffix in implied if item.name not in names]


def _unknown_module(scope: Scope, name: str) -> str:
    reason = f"{scope.label} has no module {brief(name)!r}"
    if name in scope.scaffolds:
        return f'{reason}; import the scaffold as <scaffold name="{name}"/>'
    if path := scope.path_to(name):
        nested = f"<{name}/>"
        for parent in reversed(path[:-1]):
            nested = f"<{parent}>{nested}</{parent}>"
        return f"{reason} of its own; import it nested, as {nested}"
    return reason + suggest(name, [*scope.modules, *ROLES])
