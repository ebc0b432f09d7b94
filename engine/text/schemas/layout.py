"""Lays a PML prompt out: its turns through the chat template, its modules as shared slices."""

from collections.abc import Mapping, Sequence
from typing import Any

from affix.engine.requests.layout import Layout, Segment, Shared
from affix.engine.text.assembly import Assembler, markup_tokens
from affix.engine.text.parts import Message, Part
from affix.engine.text.schemas.compiled import CompiledSchema
from affix.engine.text.schemas.encodings import NEWLINE
from affix.engine.text.schemas.turns import Conversation, Imported, TurnEntry
from affix.engine.text.template import Fragment
from affix.pml import PMLError, Prompt
from affix.pml.prompts import Generate, NewText
from affix.pml.tree import Param


def lay_out(
    schema: CompiledSchema,
    prompt: Prompt,
    *,
    packed: bool,
    variables: Mapping[str, Any] | None,
    start: Sequence[int],
    end: Sequence[int],
) -> Layout:
    """`start` and `end` are tokens that wrap the whole layout."""
    conversation = Conversation(schema, prompt)
    turns = conversation.turns
    if mark := conversation.generate:
        if not schema.spec.diffusion:
            raise PMLError("<generate/> needs a diffusion model; this one is causal", mark.place)
        if not packed:
            raise PMLError('<generate/> needs positions "packed"', mark.place)
    if not turns:
        raise PMLError("the prompt is empty: import a module or add text", prompt.place)

    has_suffix = any(isinstance(entry, Generate) for turn in turns for entry in turn.entries)
    pieces = schema.tokenizer.template.render(
        [Message(turn.role, [Part(str(index), span=True)]) for index, turn in enumerate(turns)],
        schema.tokenizer.control_text,
        variables=variables,
        continue_final_message=has_suffix or turns[-1].role == "assistant",
    )
    writer = _Writer(schema, packed, start)
    for piece in pieces:
        if isinstance(piece, Part) and piece.span:
            writer.turn(turns[int(piece.text)].entries)
        elif piece:
            writer.markers.append(piece)
    return Layout(*writer.finish(end), conversation.alternatives())


class _Writer:
    def __init__(self, schema: CompiledSchema, packed: bool, start: Sequence[int]) -> None:
        self._schema = schema
        self._tokenizer = schema.tokenizer
        self._positions = None if packed else schema.positions
        self._assembler = Assembler(self._tokenizer, start, opens_prompt=True)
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
                self._assembler = Assembler(self._tokenizer)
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
            if isinstance(piece, Param):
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
        if len(tokens) > param.length:
            raise PMLError(
                f"the argument {param.name!r} is too long: it has {len(tokens):,} tokens, and "
                f"its parameter reserves {param.length:,}",
                entry.selection.place,
            )
        return tokens

    def _leave_schema(self) -> None:
        """Writes the markers before text that the schema has no place for."""
        if self._previous is None:
            self._write_markers()  # The prompt's opening stays at position 0.
        if self._positions and not isinstance(self._previous, NewText):
            self._assembler.skip_to(self._positions.end)
        self._write_markers()

    def _write_markers(self) -> None:
        for piece in self.markers:
            if isinstance(piece, str):
                self._assembler.markup(piece)
            else:
                self._assembler.text(piece.text)
        self.markers.clear()
