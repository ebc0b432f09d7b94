"""Lays a PML prompt out: its turns through the chat template, its modules as shared slices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from affix.engine.requests.layout import Layout, Segment, Shared
from affix.engine.text.assembly import Assembler, SpanSource, markup_tokens
from affix.engine.text.parts import DOCUMENT_SEPARATOR, Message, Part, document_parts
from affix.engine.text.schemas.compiled import CompiledSchema
from affix.engine.text.schemas.encodings import NEWLINE
from affix.engine.text.schemas.turns import Conversation, Imported, TurnEntry
from affix.engine.text.template import Fragment
from affix.pml import PMLError, Prompt
from affix.pml.documents import read_documents
from affix.pml.prompts import Generate, NewText
from affix.pml.tree import DocumentsParam, Param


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
    conversation = Conversation(schema, prompt)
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
