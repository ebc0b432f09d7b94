"""The schema and span routes."""

import re
from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from affix.actors.registry.interface import Declaration, Kind
from affix.cluster.api.bodies import Body, Json, LeadIn, Name, Seconds
from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.middleware import context_of
from affix.cluster.api.openapi import PML_BODY, json_body
from affix.cluster.api.paging import After, Limit, Salt, listing, with_one_more
from affix.cluster.api.schema_details import sample_prompt_of, schema_details, warnings_of
from affix.cluster.api.service import service_of
from affix.cluster.catalog.write_options import ANY, UNCHANGED, UNCONDITIONAL, Precondition, etag

router = APIRouter(tags=["schemas and spans"])

_PREVIEW_CHARACTERS = 80


class RetentionBody(Body):
    """How a schema or span is kept."""

    nullable = frozenset({"ttl"})

    ttl: Seconds | None = Field(None, description="Seconds from now; null never expires.")
    pin: bool | None = Field(None, description="Holds its KV against eviction.")
    warm: bool = Field(False, description="Encodes it before answering.")
    cache_salt: Name = Field("", description="The salt to pin and warm under.")


class SpanBody(RetentionBody):
    text: str
    lead_in: LeadIn | None = None
    match: bool | None = Field(None, description="Makes its text in any prompt this span.")


@router.put("/v1/schemas/{name}", openapi_extra=PML_BODY)
async def put_schema(
    http: Request, response: Response, name: str, retention: Annotated[RetentionBody, Query()]
) -> Json:
    service, source = service_of(http), await http.body()
    async with service.turn(len(source)):
        row = await service.catalog.put_schema(
            context_of(http).tenant,
            name,
            source,
            ttl=retention.ttl,
            pin=retention.pin,
            warm=retention.warm,
            salt=retention.cache_salt,
            only_if=precondition_of(http),
        )
    warnings = warnings_of(await service.catalog.parse(row))
    return _tagged(response, row) | ({"warnings": warnings} if warnings else {})


@router.get("/v1/schemas")
async def list_schemas(
    http: Request, limit: Limit = None, after: After = None, modules: bool = False
) -> Json:
    catalog, tenant = service_of(http).catalog, context_of(http).tenant
    rows = await catalog.list(tenant, "schema", after, with_one_more(limit))
    summaries = [_summary(row) for row in rows]
    for summary, row in zip(summaries, rows, strict=True) if modules else ():
        summary["modules"] = (await schema_details(service_of(http), row, ""))["modules"]
    return listing(summaries, limit, "name")


@router.get("/v1/schemas/{name}")
async def get_schema(http: Request, response: Response, name: str, cache_salt: Salt = "") -> Json:
    service = service_of(http)
    row = await service.catalog.get(context_of(http).tenant, "schema", name)
    text = {"source": row.text, "sample_prompt": await sample_prompt_of(service, row)}
    return _tagged(response, row) | text | await schema_details(service, row, cache_salt)


@router.patch("/v1/schemas/{name}", openapi_extra=json_body(RetentionBody))
async def update_schema(http: Request, response: Response, name: str) -> Json:
    row, _ = await _update(http, "schema", name, precondition_of(http))
    return _tagged(response, row)


@router.delete("/v1/schemas/{name}")
async def delete_schema(http: Request, name: str) -> Json:
    catalog, tenant = service_of(http).catalog, context_of(http).tenant
    await catalog.delete(tenant, "schema", name, precondition_of(http))
    return {"object": "schema", "name": name, "deleted": True}


@router.post("/v1/spans", openapi_extra=json_body(SpanBody))
async def create_span(http: Request) -> Json:
    service = service_of(http)
    body, _ = await service.read(http, SpanBody)
    await service.check_texts([body.text], "a span")
    row = await service.catalog.put_span(
        context_of(http).tenant,
        body.text,
        lead_in=body.lead_in,
        match=body.match,
        ttl=body.ttl,
        pin=body.pin,
        warm=body.warm,
        salt=body.cache_salt,
    )
    return (await _span_summaries(http, [row], body.cache_salt))[0]


@router.get("/v1/spans")
async def list_spans(
    http: Request, cache_salt: Salt = "", limit: Limit = None, after: After = None
) -> Json:
    catalog, tenant = service_of(http).catalog, context_of(http).tenant
    rows = await catalog.list(tenant, "span", after, with_one_more(limit))
    return listing(await _span_summaries(http, rows, cache_salt), limit, "id")


@router.get("/v1/spans/{id}")
async def get_span(http: Request, id: str, cache_salt: Salt = "") -> Json:
    row = await service_of(http).catalog.get(context_of(http).tenant, "span", id)
    [summary] = await _span_summaries(http, [row], cache_salt)
    return summary | {"text": row.text, "lead_in": row.lead_in}


@router.patch("/v1/spans/{id}", openapi_extra=json_body(RetentionBody))
async def update_span(http: Request, id: str) -> Json:
    row, salt = await _update(http, "span", id)
    return (await _span_summaries(http, [row], salt))[0]


@router.delete("/v1/spans/{id}")
async def delete_span(http: Request, id: str) -> Json:
    await service_of(http).catalog.delete(context_of(http).tenant, "span", id)
    return {"object": "span", "id": id, "deleted": True}


async def _update(
    http: Request, kind: Kind, name: str, only_if: Precondition = UNCONDITIONAL
) -> tuple[Declaration, str]:
    """The row, and the salt that the body named."""
    service = service_of(http)
    body, _ = await service.read(http, RetentionBody)
    row = await service.catalog.update(
        context_of(http).tenant,
        kind,
        name,
        ttl=body.ttl if "ttl" in body.model_fields_set else UNCHANGED,
        pin=body.pin,
        warm=body.warm,
        salt=body.cache_salt,
        only_if=only_if,
    )
    return row, body.cache_salt


def _tagged(response: Response, row: Declaration) -> Json:
    summary = _summary(row)
    response.headers["ETag"] = summary["etag"]
    return summary


async def _span_summaries(http: Request, rows: Sequence[Declaration], salt: str) -> list[Json]:
    tiers = await service_of(http).catalog.residency.of_rows(rows, salt)
    return [_summary(row) | {"resident": held} for row, held in zip(rows, tiers, strict=True)]


def _summary(row: Declaration) -> Json:
    if row.kind == "schema":
        own: Json = {"name": row.name, "spans": row.span_ids, "etag": etag(row)}
    else:
        preview = row.text[:_PREVIEW_CHARACTERS]
        own = {"id": row.name, "preview": preview, "discovered": False, "match": row.match}
    return {"object": row.kind, **own} | {
        "tokens": row.tokens,
        "created": int(row.created),
        "expires": row.expires,
        "pinned": row.pinned,
    }


_TAG = re.compile(r'(?:W/)?"[^"]*+"')
_TAGS = re.compile(rf"(?:[\s,]*+{_TAG.pattern})++[\s,]*+")


def precondition_of(http: Request) -> Precondition:
    return Precondition(_tags(http, "If-Match"), _tags(http, "If-None-Match"))


def _tags(http: Request, header: str) -> frozenset[str] | None:
    if header not in http.headers:
        return None
    value = ",".join(http.headers.getlist(header)).strip()
    if value == ANY:
        return frozenset({ANY})
    if not _TAGS.fullmatch(value):
        raise ApiError(f"{header} takes * or an ETag in its double quotes, not {quote(value)}")
    # A proxy that compresses an answer marks its ETag as weak. It still names the same version.
    return frozenset(tag.removeprefix("W/") for tag in _TAG.findall(value))
