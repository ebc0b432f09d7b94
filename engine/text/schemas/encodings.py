"""Turns the passages that are encoded together into one encoding, and remembers their slices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from affix.engine.layout import Encoding, Shared
from affix.engine.text.assembly import markup_tokens
from affix.engine.text.parts import span_id
from affix.engine.text.schemas.outline import Block, Choice, Passage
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
            first.encoding, first.start, spans[-1].end, first.start, first.span_id, first.union
        )


def encode_blocks(
    blocks: Sequence[Block], tokenizer: Tokenizer, head: tuple[int, ...], causal: bool
) -> Encoded:
    """Encodes the blocks' own text. Nested modules stay out, so editing one changes no other."""
    readable = {passage for block in blocks for passage in block.passages}
    passages = [passage for block in blocks for passage in _with_stand_ins(block)]
    while passages and passages[-1] not in readable and (causal or not readable):
        passages.pop()  # A causal model's text can't see what follows it.

    tokens, identity = list(head), []
    piece_ranges: dict[Passage, list[range]] = {}
    joint_ranges: dict[Passage, tuple[Passage, str, range]] = {}

    def add(new: Sequence[int]) -> range:
        tokens.extend(new)
        return range(len(tokens) - len(new), len(tokens))

    for previous, passage in zip([None, *passages], passages, strict=False):
        if previous:
            roles = previous.possible_roles[0], passage.possible_roles[0]
            text = separator(tokenizer, *roles)
            joint_ranges[passage] = previous, text, add(markup_tokens(tokenizer, text))
            identity.append("\0\n" if roles[0] == roles[1] else f"\0{roles}\0")
        piece_ranges[passage] = [add(piece_tokens(tokenizer, piece)) for piece in passage.pieces]
        identity += [
            piece if isinstance(piece, str) else f"\0{piece.length} {piece.scaffold}\0"
            for piece in passage.pieces
        ]

    encoding, id = Encoding(tuple(tokens), len(head)), span_id("".join(identity))
    union = blocks[0].union if blocks else None

    def cut(part: range) -> Shared:
        return Shared(encoding, part.start, part.stop, part.start, id, union)

    slices = {
        passage: [
            cut(part) if part and isinstance(piece, str) else None
            for piece, part in zip(passage.pieces, parts, strict=True)
        ]
        for passage, parts in piece_ranges.items()
        if passage in readable
    }
    joints = {
        passage: Joint(previous, text, cut(part))
        for passage, (previous, text, part) in joint_ranges.items()
        if part and (text == NEWLINE or (previous.block is passage.block and passage.block.path))
    }
    return Encoded(slices, joints)


def separator(tokenizer: Tokenizer, before: str, after: str) -> str:
    """The markup that usually stands between passages with these roles."""
    markers = None if before == after else tokenizer.template.between(before, after)
    return NEWLINE if markers is None else markers


def piece_tokens(tokenizer: Tokenizer, piece: str | Param) -> tuple[int, ...]:
    if isinstance(piece, str):
        return tokenizer.encode(piece)
    given = tokenizer.encode(piece.scaffold)[: piece.length]
    return given + (tokenizer.placeholder,) * (piece.length - len(given))


def _with_stand_ins(block: Block) -> Iterator[Passage]:
    for child in block.children:
        if isinstance(child, Passage):
            yield child
        elif isinstance(child, Choice) and child.stand_in:
            yield from _with_stand_ins(child.stand_in)
