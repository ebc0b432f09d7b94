"""Lays a PML prompt out: its turns through the chat template, its modules as shared slices."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from affix.engine.requests.layout import Layout, Segment, Shared
from affix.engine.text.parts import (
    DOCUMENT_SEPARATOR,
    Assembler,
    Fragment,
    Message,
    Part,
    SpanSource,
    document_parts,
    markup_tokens,
)
from affix.engine.text.schemas.compiled import CompiledSchema
from affix.engine.text.schemas.encodings import NEWLINE, Encoded
from affix.engine.text.schemas.outline import Passage, ScaffoldGroup, Section, SystemTag, UnionGroup
from affix.pml import PMLError, Prompt
from affix.pml.prompts import Generate, NewText, read_documents
from affix.pml.selection import Selection, select
from affix.pml.tree import DocumentsParam, Param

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


class PromptTurns:
    """What a prompt imports and adds, in order, and grouped into turns."""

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


@dataclass(frozen=True, slots=True)
class Dialogue:
    """The chat that a PML prompt is one message of."""

    before: Sequence[Message] = ()
    after: Sequence[Message] = ()
    tools: Sequence[Mapping[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


def lay_out(
    schema: CompiledSchema,
    prompt: Prompt,
    dialogue: Dialogue,
    spans: SpanSource,
    *,
    packed: bool,
    long_arguments: bool,
    variables: Mapping[str, Any] | None,
    start: Sequence[int],
    end: Sequence[int],
    turns_supply_a_space: bool,
) -> Layout:
    """`start` and `end` are tokens that wrap the whole layout."""
    conversation = PromptTurns(schema, prompt)
    turns = conversation.turns
    if mark := conversation.generate:
        if not schema.spec.diffusion:
            raise PMLError("<generate/> needs a diffusion model; this one is causal", mark.place)
        if not schema.spec.bidirectional:
            raise PMLError("a block-causal model takes no <generate/>", mark.place)
        if not packed:
            raise PMLError('<generate/> needs positions "packed"', mark.place)
        if dialogue.after:
            raise PMLError("no message may follow a prompt with <generate/>", mark.place)
    if not turns:
        raise PMLError("the prompt is empty: import a module or add text", prompt.place)

    has_suffix = any(isinstance(entry, Generate) for turn in turns for entry in turn.entries)
    left_open = has_suffix or (turns[-1].role == "assistant" and not dialogue.after)
    left_open |= dialogue.continue_final_message
    stand_ins = [Part(str(index), span=True) for index in range(len(turns))]
    own = [Message(turn.role, [part]) for turn, part in zip(turns, stand_ins, strict=True)]
    pieces = schema.tokenizer.template.render(
        [*dialogue.before, *own, *dialogue.after],
        schema.tokenizer.control_text,
        tools=dialogue.tools,
        variables=variables,
        add_generation_prompt=dialogue.add_generation_prompt,
        continue_final_message=left_open,
    )
    # By identity, since another message may have a span with the same text.
    turn_of = dict(zip(map(id, stand_ins), turns, strict=True))
    writer = _Writer(schema, spans, packed, long_arguments, start)
    for piece in pieces:
        if turn := turn_of.get(id(piece)):
            writer.turn(turn.entries)
        elif piece:
            writer.markers.append(piece)
    opens_turn = dialogue.add_generation_prompt and not left_open
    return Layout(
        *writer.finish(end),
        conversation.alternatives(),
        drops_first_space=opens_turn and turns_supply_a_space,
    )


class _Writer:
    def __init__(
        self,
        schema: CompiledSchema,
        spans: SpanSource,
        packed: bool,
        long_arguments: bool,
        start: Sequence[int],
    ) -> None:
        self._tokenizer = schema.tokenizer
        self._spans = spans
        self._positions = None if packed else schema.positions
        self._long_arguments = long_arguments
        self._assembler = Assembler(self._tokenizer, start, opens_prompt=True, spans=spans)
        self._prompt: tuple[Segment, ...] | None = None
        """Set at `<generate/>`, from where the assembler holds the suffix."""
        self._previous: TurnEntry | None = None
        self.markers: list[Fragment] = []
        """What separates the next entry from the previous one."""

    def turn(self, entries: list[TurnEntry]) -> None:
        for index, entry in enumerate(entries):
            if index and Generate not in (type(entry), type(self._previous)):
                self.markers.append(NEWLINE)
            if isinstance(entry, Imported):
                self._passage(entry)
            elif isinstance(entry, NewText):
                self._leave_schema()
                self._assembler.text(entry.text)
            else:
                self._write_markers()
                self._prompt = self._assembler.finish()
                self._assembler = Assembler(self._tokenizer, spans=self._spans)
            self._previous = entry

    def finish(self, end: Sequence[int]) -> tuple[tuple[Segment, ...], tuple[Segment, ...]]:
        if self.markers:
            self._leave_schema()
        if self._prompt is None:
            self._prompt = self._assembler.finish()
            self._assembler = Assembler(self._tokenizer)
        self._assembler.tokens(end)
        return self._prompt, self._assembler.finish()

    def _passage(self, entry: Imported) -> None:
        passage, assembler = entry.passage, self._assembler
        starts = self._positions.pieces[passage] if self._positions else None
        if starts and self._previous:
            markup = "".join(piece for piece in self.markers if isinstance(piece, str))
            assembler.skip_to(starts[0] - len(markup_tokens(self._tokenizer, markup)))
        if joint := self._encoded_markers(entry):
            assembler.shared(joint)
            self.markers.clear()
        self._write_markers()
        slices = entry.encoded.slices.get(passage)
        for index, piece in enumerate(passage.pieces):
            if starts:
                assembler.skip_to(starts[index])
            if isinstance(piece, DocumentsParam):
                self._documents(piece, entry)
            elif isinstance(piece, Param):
                assembler.tokens(self._argument(piece, entry))
            elif slices is None:
                assembler.text(piece)
            elif span := slices[index]:
                assembler.shared(span)

    def _encoded_markers(self, entry: Imported) -> Shared | None:
        """The waiting markers as a slice, if they are what the module was encoded with."""
        joint, previous = entry.encoded.joints.get(entry.passage), self._previous
        if joint and isinstance(previous, Imported) and previous.passage is joint.after:
            same_encoding = previous.encoded is entry.encoded
            return joint.span if same_encoding and self.markers == [joint.text] else None
        return None

    def _argument(self, param: Param, entry: Imported) -> tuple[int, ...]:
        tokens = self._tokenizer.encode(entry.selection.arguments.get(param.name, ""))
        if len(tokens) > param.length and not self._long_arguments:
            raise PMLError(
                f"the argument {param.name!r} is too long: it has {len(tokens):,} tokens, and "
                f"its parameter reserves {param.length:,}",
                entry.selection.place,
            )
        return tokens

    def _documents(self, param: Param, entry: Imported) -> None:
        place = entry.selection.place
        if self._positions:
            raise PMLError(f'the documents of {param.name!r} need positions "packed"', place)
        texts = read_documents(param.name, entry.selection.arguments.get(param.name, ""), place)
        for index, text in enumerate(texts):
            self._assembler.text(DOCUMENT_SEPARATOR if index else "")
            self._assembler.add(document_parts(text, self._spans.matcher))

    def _leave_schema(self) -> None:
        """Writes the markers before text that the schema has no place for."""
        if self._previous is None:
            self._write_markers()  # The prompt's opening stays at position 0.
        if self._positions and not isinstance(self._previous, NewText):
            self._assembler.skip_to(self._positions.end)
        self._write_markers()

    def _write_markers(self) -> None:
        self._assembler.add(self.markers)
        self.markers.clear()
