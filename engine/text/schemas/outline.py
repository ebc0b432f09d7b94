"""A schema with its roles resolved: sections of passages, each of which knows who speaks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from affix.pml.tree import Module, Node, Param, Run, Scaffold, Schema, Turn, Union, run_of


@dataclass(slots=True, eq=False)
class Passage:
    """Text of one role that is in a prompt whole or not at all."""

    section: "Section" = field(repr=False)
    pieces: tuple[str | Param, ...]
    role: str | None
    """None without a role tag around it."""
    possible_roles: tuple[str, ...] = ("user",)
    """The roles that it may have in a prompt, the likeliest first."""


@dataclass(slots=True, eq=False)
class Section:
    """A module, or the schema itself."""

    path: tuple[str, ...]
    cache: bool = True
    union: str | None = None
    scaffold: "ScaffoldGroup | None" = None
    children: list["Child"] = field(default_factory=list)

    @property
    def label(self) -> str:
        return "/".join(self.path)

    @property
    def passages(self) -> list[Passage]:
        return [child for child in self.children if isinstance(child, Passage)]

    def walk(self) -> Iterator["Section"]:
        yield self
        for child in self.children:
            for section in _sections(child):
                yield from section.walk()


@dataclass(slots=True, eq=False)
class UnionGroup:
    members: list[Section]
    stand_in: Section | None


@dataclass(slots=True, eq=False)
class ScaffoldGroup:
    """A scaffold's modules."""

    name: str
    members: list[Section] = field(default_factory=list, repr=False)


class SystemTag:
    """Where a `<system>` opens. Text without a role before the first one joins it."""


Child = Passage | Section | UnionGroup | SystemTag


def outline(schema: Schema) -> Section:
    root = Section(())
    _fill(root, schema.children, None, None, schema.name)
    _resolve_roles(root)
    return root


def _fill(
    section: Section,
    nodes: Iterable[Node],
    role: str | None,
    group: ScaffoldGroup | None,
    schema: str,
) -> None:
    for node in nodes:
        if isinstance(node, Run):
            section.children.append(Passage(section, node.pieces, role))
        elif isinstance(node, Turn):
            if node.role == "system":
                section.children.append(SystemTag())
            _fill(section, node.children, node.role, group, schema)
        elif isinstance(node, Scaffold):
            _fill(section, node.children, role, ScaffoldGroup(node.name), schema)
        elif isinstance(node, Union):
            section.children.append(_choice(section, node, role, schema))
        else:
            module = _module(section, node, role, schema)
            section.children.append(module)
            if group:
                module.scaffold = group
                group.members.append(module)


def _module(parent: Section, module: Module, role: str | None, schema: str) -> Section:
    section = Section((*parent.path, module.name), module.cache)
    _fill(section, module.children, role, None, schema)
    return section


def _choice(parent: Section, union: Union, role: str | None, schema: str) -> UnionGroup:
    members = [_module(parent, member, role, schema) for member in union.members]
    for member in members:
        member.union = f"{schema}/{members[0].label}"
    stand_ins = (member for member in members if member.path[-1] == union.scaffold)
    return UnionGroup(members, next(stand_ins, None))


def _resolve_roles(root: Section) -> None:
    leaves = list(_leaves(root))
    tags = [index for index, (_, leaf) in enumerate(leaves) if isinstance(leaf, SystemTag)]
    certain = [index for index in tags if leaves[index][0] is root]
    for index, (_, leaf) in enumerate(leaves):
        if not isinstance(leaf, Passage):
            continue
        if leaf.role:
            leaf.possible_roles = (leaf.role,)
        elif tags and index < tags[0]:
            leaf.possible_roles = ("system",) if certain else ("system", "user")
        elif tags and index < (certain[0] if certain else tags[-1]):
            leaf.possible_roles = ("user", "system")
    for section in root.walk():
        section.children = _merge_neighbours(section)


def _merge_neighbours(section: Section) -> list[Child]:
    """Joins passages of one role with nothing between, so that they are tokenized together."""
    groups: list[tuple[Child, list[str | Param]]] = []
    for child in section.children:
        last = groups[-1][0] if groups else None
        if not isinstance(child, Passage):
            groups.append((child, []))
        elif isinstance(last, Passage) and last.role == child.role:
            groups[-1][1].extend(("\n", *child.pieces))
        else:
            groups.append((child, list(child.pieces)))
    for child, pieces in groups:
        if isinstance(child, Passage) and (run := run_of(pieces)):
            child.pieces = run.pieces
    return [child for child, _ in groups]


def _leaves(section: Section) -> Iterator[tuple[Section, Passage | SystemTag]]:
    for child in section.children:
        if isinstance(child, Passage | SystemTag):
            yield section, child
        for inner in _sections(child):
            yield from _leaves(inner)


def _sections(child: Child) -> list[Section]:
    if isinstance(child, UnionGroup):
        return child.members
    return [child] if isinstance(child, Section) else []
