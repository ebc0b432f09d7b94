"""A schema in tokens: the passages that are encoded together, and each passage's fixed position."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, chain, pairwise

from affix.engine.requests.layout import Shared
from affix.engine.text.parts import Framing, markup_tokens, span_id
from affix.engine.text.schemas.outline import Passage, Section, SystemTag, UnionGroup
from affix.engine.text.tokenizer import Tokenizer
from affix.pml.tree import Param

NEWLINE = "\n"

Roles = frozenset[str | None]
"""Who may have spoken last. None is the prompt's start."""


@dataclass(frozen=True, slots=True)
class Joint:
    """What is encoded between a passage and the one before it."""

    after: Passage
    text: str
    span: Shared


@dataclass(frozen=True, slots=True)
class Encoded:
    slices: dict[Passage, list[Shared | None]]
    """One for each piece: None for a parameter. Their positions are those in the encoding."""
    joints: dict[Passage, Joint]

    @property
    def whole(self) -> Shared | None:
        """From the first token that a prompt may read to the last."""
        spans = [span for spans in self.slices.values() for span in spans if span]
        if not spans:
            return None
        first = spans[0]
        return Shared(
            first.encoding, first.start, spans[-1].end, first.position, first.span_id, first.union
        )

    def in_order(self) -> tuple[Shared, ...]:
        """Every slice, and what joins them."""
        spans = [span for spans in self.slices.values() for span in spans if span]
        spans += [joint.span for joint in self.joints.values()]
        return tuple(sorted(spans, key=lambda span: span.start))


def encode_sections(
    sections: Sequence[Section], tokenizer: Tokenizer, framing: Framing, causal: bool
) -> Encoded:
    """Encodes the sections' own text. Nested modules stay out, so editing one changes no other."""
    readable = {passage for section in sections for passage in section.passages}
    passages = [passage for section in sections for passage in _with_stand_ins(section)]
    while passages and passages[-1] not in readable and (causal or not readable):
        passages.pop()  # A causal model's text can't see what follows it.
    if not passages:
        return Encoded({}, {})

    # Each passage's tokens: those that lead up to it, then each piece's.
    leads = ["", *(separator(tokenizer, *_roles(*pair)) for pair in pairwise(passages))]
    parts = [
        [markup_tokens(tokenizer, lead), *(piece_tokens(tokenizer, p) for p in passage.pieces)]
        for lead, passage in zip(leads, passages, strict=True)
    ]
    encoding = framing.encoding(tuple(chain(*chain(*parts))))
    id, encoded, at = _span_id(passages), Encoded({}, {}), encoding.head
    for index, passage in enumerate(passages):
        edges = list(accumulate(map(len, parts[index]), initial=at))
        at = edges[-1]
        if passage not in readable:
            continue
        lead, *spans = (
            Shared(encoding, start, end, encoding.offset + start, id, sections[0].union)
            if start < end
            else None
            for start, end in pairwise(edges)
        )
        slices = encoded.slices[passage] = [
            span if isinstance(piece, str) else None
            for piece, span in zip(passage.pieces, spans, strict=True)
        ]
        previous = passages[index - 1]
        # Turn markers are private, except inside one module.
        in_one_module = previous.section is passage.section and bool(passage.section.path)
        if lead and any(slices) and (leads[index] == NEWLINE or in_one_module):
            encoded.joints[passage] = Joint(previous, leads[index], lead)
    return encoded


def separator(tokenizer: Tokenizer, before: str, after: str) -> str:
    """The markup that usually stands between passages with these roles."""
    markers = None if before == after else tokenizer.template.between(before, after)
    return NEWLINE if markers is None else markers


def piece_tokens(tokenizer: Tokenizer, piece: str | Param) -> tuple[int, ...]:
    if isinstance(piece, str):
        return tokenizer.encode(piece)
    given = tokenizer.encode(piece.scaffold)[: piece.length]
    return given + (tokenizer.placeholder,) * (piece.length - len(given))


def _with_stand_ins(section: Section) -> Iterator[Passage]:
    for child in section.children:
        if isinstance(child, Passage):
            yield child
        elif isinstance(child, UnionGroup) and child.stand_in:
            yield from _with_stand_ins(child.stand_in)


def _roles(before: Passage, after: Passage) -> tuple[str, str]:
    return before.possible_roles[0], after.possible_roles[0]


def _span_id(passages: list[Passage]) -> str:
    """Hashes all that is encoded, in no model's terms. Plain text gets the id of that text."""
    words = []
    for index, passage in enumerate(passages):
        if index:
            before, after = _roles(passages[index - 1], passage)
            words.append("\0\n" if before == after else f"\0{before} {after}\0")
        words += [
            piece if isinstance(piece, str) else f"\0{piece.length} {piece.scaffold}\0"
            for piece in passage.pieces
        ]
    return span_id("".join(words))


class SchemaPositions:
    """A fixed place for every passage, whatever else a prompt imports."""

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
