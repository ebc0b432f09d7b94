"""What each module of a schema costs, and where it sits."""

from dataclasses import dataclass

from affix.engine.text.schemas.compiled import CompiledSchema
from affix.engine.text.schemas.outline import ScaffoldGroup, Section
from affix.pml.tree import Param


@dataclass(frozen=True, slots=True)
class ModuleReport:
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
