"""Turns the passages that are encoded together into one encoding, and remembers their slices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

from affix.engine.requests.layout import Shared
from affix.engine.text.assembly import markup_tokens
from affix.engine.text.framing import Framing
from affix.engine.text.parts import span_id
from affix.engine.text.schemas.outline import Passage, Section, UnionGroup
from affix.engine.text.tokenizer import Tokenizer
from affix.pml.tree import Param

NEWLINE = "\n"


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
