"""The parts of a request that name declared text, and the rows behind the spans that it used."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from affix.cluster.api.openai.protocol import ContentPart, GenerationBody
from affix.cluster.api.openai.reports import Json
from affix.cluster.api.service import SMALL, Service
from affix.cluster.catalog.declared_text import Match
from affix.cluster.catalog.rows import split_name
from affix.engine.text.parts import Part

_Reference = tuple[str | None, str | None, str | None]


@dataclass(frozen=True, slots=True)
class References:
    parts: Mapping[_Reference, Part]
    documents: Mapping[str, Match]
    """Those that were named with their collection, by span id."""

    @property
    def characters(self) -> int:
        lead_ins = {part.lead_in or "" for part in self.parts.values()}
        return sum(len(part.text) for part in self.parts.values()) + sum(map(len, lead_ins))

    def part(self, given: ContentPart) -> Part:
        if given.type == "text":
            return Part(given.text or "", given.span)
        return self.parts[given.id, given.collection, given.name]


async def look_up(
    service: Service, tenant: str, body: GenerationBody, given: Iterable[ContentPart]
) -> References:
    named = [part for part in given if part.type == "span"]
    if not named:
        return References({}, {})
    catalog = service.catalog
    ids = dict.fromkeys(part.id for part in named if part.id is not None)
    names = [*{(p.collection, p.name): None for p in named if p.collection is not None and p.name}]
    parts: dict[_Reference, Part] = {}
    for id, match in (await catalog.by_id(tenant, ids)).items():
        parts[id, None, None] = match.part
        if match.row.kind == "schema":
            schema = await catalog.parse(match.row)
            build = partial(
                service.prompts.schema_part, schema, id, body.span_encoding, body.lead_in
            )
            parts[id, None, None] = await service.compute(SMALL, build)
    documents = await catalog.by_name(tenant, names)
    parts |= {(None, *name): match.part for name, match in zip(names, documents, strict=True)}
    return References(parts, {match.row.span_ids[0]: match for match in documents})


def label(match: Match) -> Json:
    """What a response says of a span besides its id."""
    if match.row.kind != "document":
        return {}
    collection, name = split_name(match.row.name)
    return {"collection": collection, "name": name}
