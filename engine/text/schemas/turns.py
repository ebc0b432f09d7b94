"""Puts what a prompt imports and adds in order, and groups it into turns."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from affix.engine.requests.layout import Shared
from affix.engine.text.schemas.compiled import CompiledSchema
from affix.engine.text.schemas.encodings import Encoded
from affix.engine.text.schemas.outline import Passage, ScaffoldGroup, Section, SystemTag, UnionGroup
from affix.pml.prompts import Generate, NewText, Prompt
from affix.pml.selection import Selection, select
from affix.pml.tree import Param

# Alternatives travel with every request, and only idle room takes them.
_MAX_ALTERNATIVES = 8
_MAX_ALTERNATIVE_TOKENS = 16_384


@dataclass(frozen=True, slots=True)
class Imported:
    passage: Passage
    selection: Selection
    encoded: Encoded

    @property
    def role(self) -> str | None:
        return self.passage.role


TurnEntry = Imported | NewText | Generate


@dataclass(slots=True)
class MergedTurn:
    role: str
    entries: list[TurnEntry] = field(default_factory=list)


class Conversation:
    def __init__(self, schema: CompiledSchema, prompt: Prompt) -> None:
        self._schema = schema
        self._passed_over: list[Section] = []
        self.generate = next((item for item in prompt.items if isinstance(item, Generate)), None)
        self.turns = self._group(self._order(prompt))

    def alternatives(self) -> tuple[Shared, ...]:
        spans, tokens = [], 0
        for member in self._passed_over[:_MAX_ALTERNATIVES]:
            for span in self._schema.unit_spans(member):
                tokens += len(span)
                if tokens <= _MAX_ALTERNATIVE_TOKENS:
                    spans.append(span)
        return tuple(spans)

    def _order(self, prompt: Prompt) -> list[TurnEntry | SystemTag]:
        before: list[TurnEntry | SystemTag] = []
        after: list[TurnEntry | SystemTag] = []
        root, selection = self._schema.root, select(self._schema.scope, prompt)
        for entry, in_suffix in self._imported(root, selection, root):
            (after if in_suffix else before).append(entry)
        side = before
        for item in prompt.items:
            if isinstance(item, NewText):
                side += [SystemTag(), item] if item.role == "system" else [item]
            elif isinstance(item, Generate):
                side = after
        # With nothing behind it, it says no more than the generation prompt does.
        if self.generate and (after or self.generate.role not in (None, "assistant")):
            return [*before, self.generate, *after]
        return before

    def _imported(
        self, section: Section, selection: Selection, unit: Section | ScaffoldGroup
    ) -> Iterator[tuple[Imported | SystemTag, bool]]:
        complete: dict[ScaffoldGroup, bool] = {}
        for child in section.children:
            if isinstance(child, SystemTag):
                yield child, selection.in_suffix
            elif isinstance(child, Passage):
                if any(_has_text(piece, selection) for piece in child.pieces):
                    encoded = self._schema.encoded(unit)
                    yield Imported(child, selection, encoded), selection.in_suffix
            elif module := self._chosen(child, selection):
                group = module.scaffold
                if group and group not in complete:
                    complete[group] = all(m.path[-1] in selection.modules for m in group.members)
                inner = group if group and complete[group] else module
                yield from self._imported(module, selection.modules[module.path[-1]], inner)

    def _chosen(self, child: Section | UnionGroup, selection: Selection) -> Section | None:
        members = child.members if isinstance(child, UnionGroup) else [child]
        for member in members:
            if member.path[-1] in selection.modules:
                self._passed_over += [other for other in members if other is not member]
                return member
        return None

    def _group(self, entries: list[TurnEntry | SystemTag]) -> list[MergedTurn]:
        plain = self._schema.tokenizer.template.source is None
        default = "system" if any(isinstance(entry, SystemTag) for entry in entries) else "user"
        turns: list[MergedTurn] = []
        for entry in entries:
            if isinstance(entry, SystemTag):
                default = "user"
                continue
            role = entry.role or ("assistant" if isinstance(entry, Generate) else default)
            if not turns or (turns[-1].role != role and not plain):
                turns.append(MergedTurn(role))
            turns[-1].entries.append(entry)
        return turns


def _has_text(piece: str | Param, selection: Selection) -> bool:
    return isinstance(piece, str) or bool(selection.arguments.get(piece.name))
