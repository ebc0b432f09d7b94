"""What each module of a schema costs, and where it sits."""

from dataclasses import dataclass

from affix.engine.text.schemas.compiled import CompiledSchema
from affix.engine.text.schemas.outline import Block, Group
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


def _report(schema: CompiledSchema, unit: Block | Group) -> ModuleReport:
    blocks = unit.members if isinstance(unit, Group) else [unit]
    positions, encoded = schema.positions, schema.encoded(unit)
    passages = [passage for block in blocks for passage in block.passages]
    tokens = sum(
        positions.pieces[passage][-1] - positions.pieces[passage][0] for passage in passages
    )
    tokens += sum(
        len(joint.span) for joint in encoded.joints.values() if joint.after in encoded.slices
    )
    if isinstance(unit, Group):
        name, notes = f"(scaffold {unit.name})", [", ".join(block.label for block in blocks)]
    else:
        name, notes = unit.label or "(outside modules)", _notes(unit)
    span = encoded.whole
    return ModuleReport(
        name,
        tokens,
        positions.blocks[blocks[0]].start,
        positions.blocks[blocks[-1]].stop,
        span.span_id if span else None,
        len(span.encoding.tokens) if span else 0,
        tuple(notes),
    )


def _notes(block: Block) -> list[str]:
    pieces = (piece for passage in block.passages for piece in passage.pieces)
    return [
        *(["in a union"] if block.union else []),
        *([] if block.cache else ["not cached"]),
        *(f"{piece.name}: {piece.length} tokens" for piece in pieces if isinstance(piece, Param)),
    ]
