"""The schema and span routes."""

from typing import Annotated

from fastapi import APIRouter, Query, Request

from affix.actors.registry import Kind, Row
from affix.cluster.api.bodies import read_body
from affix.cluster.api.gate import exchange_of
from affix.cluster.api.openapi import PML_BODY, json_body
from affix.cluster.api.protocol import Keeping, SpanBody
from affix.cluster.api.reports import Json
from affix.cluster.api.service import service_of
from affix.cluster.catalog import KEEP

router = APIRouter(tags=["schemas and spans"])

_PREVIEW_CHARACTERS = 80


@router.put("/v1/schemas/{name}", openapi_extra=PML_BODY)
async def put_schema(http: Request, name: str, keeping: Annotated[Keeping, Query()]) -> Json:
    service = service_of(http)
    row = await service.catalog.put_schema(
        exchange_of(http).tenant,
        name,
        await read_body(http, service.options.max_body_bytes),
        ttl=keeping.ttl,
        pin=keeping.pin,
        warm=keeping.warm,
        salt=keeping.cache_salt,
    )
    return _summary(row)


@router.get("/v1/schemas")
async def list_schemas(http: Request) -> Json:
    rows = await service_of(http).catalog.list(exchange_of(http).tenant, "schema")
    return {"object": "list", "data": [_summary(row) for row in rows]}


@router.get("/v1/schemas/{name}")
async def get_schema(http: Request, name: str) -> Json:
    row = await service_of(http).catalog.get(exchange_of(http).tenant, "schema", name)
    return _summary(row) | {"source": row.text}


@router.patch("/v1/schemas/{name}", openapi_extra=json_body(Keeping))
async def update_schema(http: Request, name: str) -> Json:
    return await _update(http, "schema", name)


@router.delete("/v1/schemas/{name}")
async def delete_schema(http: Request, name: str) -> Json:
    await service_of(http).catalog.delete(exchange_of(http).tenant, "schema", name)
    return {"object": "schema", "name": name, "deleted": True}


@router.post("/v1/spans", openapi_extra=json_body(SpanBody))
async def create_span(http: Request) -> Json:
    service = service_of(http)
    body, _ = await service.read(http, SpanBody)
    service.check_length(len(body.text), "a span")
    row = await service.catalog.put_span(
        exchange_of(http).tenant,
        body.text,
        ttl=body.ttl,
        pin=body.pin,
        warm=body.warm,
        salt=body.cache_salt,
    )
    return _summary(row)


@router.get("/v1/spans")
async def list_spans(http: Request) -> Json:
    rows = await service_of(http).catalog.list(exchange_of(http).tenant, "span")
    return {"object": "list", "data": [_summary(row) for row in rows]}


@router.get("/v1/spans/{id}")
async def get_span(http: Request, id: str) -> Json:
    row = await service_of(http).catalog.get(exchange_of(http).tenant, "span", id)
    return _summary(row) | {"text": row.text}


@router.patch("/v1/spans/{id}", openapi_extra=json_body(Keeping))
async def update_span(http: Request, id: str) -> Json:
    return await _update(http, "span", id)


@router.delete("/v1/spans/{id}")
async def delete_span(http: Request, id: str) -> Json:
    await service_of(http).catalog.delete(exchange_of(http).tenant, "span", id)
    return {"object": "span", "id": id, "deleted": True}


async def _update(http: Request, kind: Kind, name: str) -> Json:
    service = service_of(http)
    body, _ = await service.read(http, Keeping)
    row = await service.catalog.update(
        exchange_of(http).tenant,
        kind,
        name,
        ttl=body.ttl if "ttl" in body.model_fields_set else KEEP,
        pin=body.pin,
        warm=body.warm,
        salt=body.cache_salt,
    )
    return _summary(row)


def _summary(row: Row) -> Json:
    own: Json = {"name": row.name, "spans": row.span_ids}
    if row.kind == "span":
        own = {"id": row.name, "preview": row.text[:_PREVIEW_CHARACTERS], "discovered": False}
    return {"object": row.kind, **own} | {
        "tokens": row.tokens,
        "created": int(row.created),
        "expires": row.expires,
        "pinned": row.pinned,
    }
