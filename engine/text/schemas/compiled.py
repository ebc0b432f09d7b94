"""A schema prepared for one model. Each module is tokenized when it is first needed."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property

from affix.engine.models.spec import ModelSpec
from affix.engine.requests.layout import Shared
from affix.engine.text.parts import Framing
from affix.engine.text.schemas.encodings import Encoded, SchemaPositions, encode_sections
from affix.engine.text.schemas.outline import ScaffoldGroup, Section, outline
from affix.engine.text.tokenizer import Tokenizer
from affix.pml import PMLError, Schema
from affix.pml.selection import Scope
from affix.pml.tree import Param

logger = logging.getLogger(__name__)

_WARNINGS_LOGGED = 10


class CompiledSchema:
    def __init__(
        self, schema: Schema, spec: ModelSpec, tokenizer: Tokenizer, framing: Framing
    ) -> None:
        self.spec = spec
        self.tokenizer = tokenizer
        self.root = outline(schema)
        self.scope = Scope(f"schema {schema.name!r}", schema.children)
        self.warnings: list[str] = []
        self._framing = framing
        self._encoded: dict[Section | ScaffoldGroup, Encoded] = {}
        for section in self.root.walk():
            pieces = (piece for passage in section.passages for piece in passage.pieces)
            for param in (piece for piece in pieces if isinstance(piece, Param)):
                self._check(param, section)
        if self.warnings:
            logger.warning(
                "schema %s: %s", schema.name, "; ".join(self.warnings[:_WARNINGS_LOGGED])
            )

    @cached_property
    def positions(self) -> SchemaPositions:
        return SchemaPositions(self.root, self.tokenizer)

    def encoded(self, unit: Section | ScaffoldGroup) -> Encoded:
        """A module encoded on its own, or a scaffold's modules together."""
        if unit not in self._encoded:
            sections = unit.members if isinstance(unit, ScaffoldGroup) else [unit]
            self._encoded[unit] = encode_sections(
                [section for section in sections if section.cache],
                self.tokenizer,
                self._framing,
                causal=not self.spec.bidirectional,
            )
        return self._encoded[unit]

    def units(self) -> list[Section | ScaffoldGroup]:
        sections = list(self.root.walk())
        return [
            *sections,
            *dict.fromkeys(section.scaffold for section in sections if section.scaffold),
        ]

    def spans(self) -> list[Shared]:
        found = (span for unit in self.units() for span in self.unit_spans(unit))
        return list(dict.fromkeys(found))

    def slices_of(self, id: str) -> tuple[Shared, ...]:
        """What a prompt reads of the span with this id, in order."""
        for encoded in map(self.encoded, self.units()):
            if (whole := encoded.whole) and whole.span_id == id:
                if len({passage.role for passage in encoded.slices}) > 1:
                    raise PMLError(f"the span {id} holds several turns: import it with PML")
                return encoded.in_order()
        raise PMLError(f"{self.scope.label} has no span {id} under this model")

    def unit_spans(self, unit: Section | ScaffoldGroup) -> list[Shared]:
        """One span, or with learned positions, its slices at their schema positions."""
        encoded = self.encoded(unit)
        if self.spec.position_encoding != "learned":
            return [whole] if (whole := encoded.whole) else []
        return [
            replace(span, position=position)
            for passage, spans in encoded.slices.items()
            for span, position in zip(spans, self.positions.pieces[passage], strict=False)
            if span
        ]

    def _check(self, param: Param, section: Section) -> None:
        name = f"parameter {param.name!r}" + (
            f" of module {section.label!r}" if section.path else ""
        )
        if param.length > self.spec.max_positions:
            raise PMLError(
                f"{name} reserves {param.length:,} tokens, but the model's context is "
                f"{self.spec.max_positions:,}"
            )
        if (length := len(self.tokenizer.encode(param.scaffold))) > param.length:
            self.warnings.append(
                f"the scaffold of {name} has {length} tokens, and is cut to {param.length}"
            )


@dataclass(frozen=True, slots=True)
class ModuleReport:
    """What a module costs, and where it sits."""

    name: str
    tokens: int
    """Its own, with its parameters' room and the markers between its turns; not its modules'."""
    start: int
    end: int
    """Schema positions, nested modules included. `end` is the first after it."""
    span_id: str | None
    """None if nothing of it is cached."""
    stored_tokens: int
    """What is encoded: the head and stand-ins too."""
    notes: tuple[str, ...]


def report(schema: CompiledSchema) -> list[ModuleReport]:
    """The text outside modules if there is any, each module, then each scaffold."""
    return [
        _report(schema, unit)
        for unit in schema.units()
        if unit is not schema.root or schema.root.passages
    ]


def _report(schema: CompiledSchema, unit: Section | ScaffoldGroup) -> ModuleReport:
    sections = unit.members if isinstance(unit, ScaffoldGroup) else [unit]
    positions, encoded = schema.positions, schema.encoded(unit)
    passages = [passage for section in sections for passage in section.passages]
    tokens = sum(
        positions.pieces[passage][-1] - positions.pieces[passage][0] for passage in passages
    )
    tokens += sum(
        len(joint.span) for joint in encoded.joints.values() if joint.after in encoded.slices
    )
    if isinstance(unit, ScaffoldGroup):
        name, notes = f"(scaffold {unit.name})", [", ".join(section.label for section in sections)]
    else:
        name, notes = unit.label or "(outside modules)", _notes(unit)
    span = encoded.whole
    return ModuleReport(
        name,
        tokens,
        positions.sections[sections[0]].start,
        positions.sections[sections[-1]].stop,
        span.span_id if span else None,
        len(span.encoding.tokens) if span else 0,
        tuple(notes),
    )


def _notes(section: Section) -> list[str]:
    pieces = (piece for passage in section.passages for piece in passage.pieces)
    return [
        *(["in a union"] if section.union else []),
        *([] if section.cache else ["not cached"]),
        *(f"{piece.name}: {piece.length} tokens" for piece in pieces if isinstance(piece, Param)),
    ]
