"""What the served model makes of a stored schema.

One that was declared under another model may not compile, and must still be read.
"""

import asyncio
from contextlib import suppress

from affix.actors.registry.interface import Declaration
from affix.cluster.api.bodies import Json
from affix.cluster.api.service import Service
from affix.engine.requests.request import Reuse
from affix.engine.text.schemas.compiled import report
from affix.pml import PMLError, Schema, to_pml
from affix.pml.writer import sample_prompt


async def schema_details(service: Service, row: Declaration, salt: str) -> Json:
    catalog, spans, modules, warnings = service.catalog, [], [], []
    with suppress(ValueError):
        spans, schema = await catalog.spans(row), await catalog.parse(row)
        modules = await asyncio.to_thread(lambda: report(service.prompts.compile(schema)))
        warnings = warnings_of(schema)
    reuse = Reuse(salt=salt, tenant=row.tenant)
    tiers = await catalog.residency.of_spans([(span, reuse) for span in spans])
    resident = {span.span_id: held for span, held in zip(spans, tiers, strict=True)}
    return {
        "modules": [
            {"name": each.name, "id": each.span_id, "tokens": each.tokens}
            | {"resident": resident.get(each.span_id or "", ())}
            for each in modules
        ],
        "resident_spans": resident,
        "warnings": warnings,
    }


async def sample_prompt_of(service: Service, row: Declaration) -> str | None:
    try:
        schema, encode = await service.catalog.parse(row), service.prompts.tokenizer.encode
    except PMLError:
        return None
    return await asyncio.to_thread(
        lambda: to_pml(sample_prompt(schema, lambda text: len(encode(text))))
    )


def warnings_of(schema: Schema) -> list[Json]:
    return [{"message": str(each), **each.place._asdict()} for each in schema.warnings]
