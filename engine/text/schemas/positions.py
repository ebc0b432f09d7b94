"""Schema positions: a fixed place for every passage, whatever else a prompt imports."""

from functools import cache
from itertools import accumulate

from affix.engine.text.assembly import markup_tokens
from affix.engine.text.schemas.encodings import piece_tokens, separator
from affix.engine.text.schemas.outline import Passage, Section, SystemTag, UnionGroup
from affix.engine.text.tokenizer import Tokenizer

Roles = frozenset[str | None]
"""Who may have spoken last. None is the prompt's start."""


class SchemaPositions:
    def __init__(self, root: Section, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._marker_length = cache(self._measure_markers)
        self.pieces: dict[Passage, list[int]] = {}
        """Where each piece of a passage starts, and then where the passage ends."""
        self.sections: dict[Section, range] = {}
        self.end, _ = self._place_sections([root], 0, frozenset({None}), has_room=False)

    def _place_sections(
        self, members: list[Section], position: int, before: Roles, has_room: bool
    ) -> tuple[int, Roles]:
        """Places alternatives at one start. `has_room`: their markers' room is already left."""
        openers = [role for member in members for role in _opening_roles(member)]
        if not has_room:
            position += self._room(before, openers)
        end, after = position, frozenset[str | None]()
        for member in members:
            member_end, last = self._place_children(member, position, before)
            self.sections[member] = range(position, member_end)
            end, after = max(end, member_end), after | last
        return end, after

    def _place_children(self, section: Section, position: int, before: Roles) -> tuple[int, Roles]:
        start = position
        for child in section.children:
            first = position == start
            if isinstance(child, Passage):
                position += 0 if first else self._room(before, list(child.possible_roles))
                lengths = (len(piece_tokens(self._tokenizer, piece)) for piece in child.pieces)
                self.pieces[child] = list(accumulate(lengths, initial=position))
                position = self.pieces[child][-1]
                # A passage of parameters alone vanishes when they are all missing.
                may_vanish = not any(isinstance(piece, str) for piece in child.pieces)
                before = frozenset(child.possible_roles) | (before if may_vanish else frozenset())
            elif not isinstance(child, SystemTag):
                members = child.members if isinstance(child, UnionGroup) else [child]
                position, last = self._place_sections(members, position, before, has_room=first)
                before |= last
        return position, before

    def _room(self, before: Roles, after: list[str]) -> int:
        return max((self._marker_length(a, b) for a in before for b in set(after)), default=0)

    def _measure_markers(self, before: str | None, after: str) -> int:
        tokenizer = self._tokenizer
        if before is not None:
            return len(markup_tokens(tokenizer, separator(tokenizer, before, after)))
        if tokenizer.template.source is None:
            return len(tokenizer.start_tokens)
        opening = tokenizer.template.between(None, after) or ""
        return len(markup_tokens(tokenizer, opening, opens_prompt=True))


def _opening_roles(section: Section) -> list[str]:
    """The roles of whatever may sit at the section's first position."""
    for child in section.children:
        if isinstance(child, Passage):
            return list(child.possible_roles)
        if not isinstance(child, SystemTag):
            members = child.members if isinstance(child, UnionGroup) else [child]
            if roles := [role for member in members for role in _opening_roles(member)]:
                return roles
    return []
