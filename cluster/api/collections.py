"""The collection routes."""

import heapq
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Annotated, Literal, Self

from fastapi import APIRouter, Query, Request
from pydantic import Field, model_validator
from pydantic_core import to_json
from starlette.responses import Response

from affix.actors.registry.interface import Declaration
from affix.cluster.api import limits
from affix.cluster.api.bodies import (
    Body,
    Depth,
    DocumentName,
    Fraction,
    Json,
    LeadIn,
    Name,
    Seconds,
)
from affix.cluster.api.errors import quote
from affix.cluster.api.middleware import context_of
from affix.cluster.api.openapi import json_body
from affix.cluster.api.paging import After, Limit, listing, with_one_more
from affix.cluster.api.service import Service, service_of
from affix.cluster.catalog.collections import Edit
from affix.cluster.catalog.residency import TIERS, Tiers
from affix.cluster.catalog.rows import document_key, split_name
from affix.cluster.catalog.write_options import UNCHANGED
from affix.cluster.routing.interface import OverloadedError, UnavailableError
from affix.utils.sizes import format_size

router = APIRouter(tags=["collections"])

_SETTINGS = ("match", "lead_in", "anchor_ratio", "anchor_depth")
_NUMBER = re.compile("0*([0-9]+)")

Search = Annotated[
    str | None,
    Query(description="Part of a name, in any case. With it, even empty, 2 comes before 10."),
]


class NamedText(Body):
    name: DocumentName
    text: str | None = None
    image: str | None = Field(None, description="A data URL, in place of `text`.")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.text is None) == (self.image is None):
            raise ValueError("a document has either `text` or `image`")
        return self


Documents = Annotated[list[NamedText], Field(max_length=limits.MAX_DOCUMENTS, fail_fast=True)]


class CollectionBody(Body):
    nullable = frozenset({"ttl", "lead_in", "anchor_ratio", "anchor_depth"})

    documents: Documents
    match: bool = Field(False, description="Makes a document's text in any prompt its span.")
    warm: bool | Literal["background"] | None = Field(
        None, description="True waits for its KV, and false computes none. A new one: background."
    )
    pin: bool | None = Field(None, description="Holds its KV against eviction.")
    ttl: Seconds | None = Field(None, description="Seconds from now; null never expires.")
    lead_in: LeadIn | None = None
    anchor_ratio: Fraction | None = None
    anchor_depth: Depth | None = None
    cache_salt: Name = Field("", description="The salt to pin and warm under.")

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        for name, count in Counter(each.name for each in self.documents).most_common(1):
            if count > 1:
                raise ValueError(f"{count} documents are named {quote(name)}")
        return self


class CollectionEditBody(CollectionBody):
    """What is left out stays as it is."""

    documents: Documents = Field([])
    remove: list[DocumentName] = Field([], max_length=limits.MAX_DOCUMENTS, fail_fast=True)


class LookupBody(Body):
    ids: list[Name] = Field(max_length=limits.MAX_PAGE, fail_fast=True, description="Of spans.")


@router.put("/v1/collections/{name}", openapi_extra=json_body(CollectionBody))
async def put_collection(http: Request, name: str) -> Json:
    service = service_of(http)
    body, _ = await service.read(http, CollectionBody)
    settings = {"warm": True} | _settings(body)
    edit = Edit(_texts(body), settings=settings, ttl=body.ttl, pin=body.pin, images=_images(body))
    row = await service.catalog.collections.put(context_of(http).tenant, name, edit)
    return await _written(service, row, body)


@router.patch("/v1/collections/{name}", openapi_extra=json_body(CollectionEditBody))
async def update_collection(http: Request, name: str) -> Json:
    service = service_of(http)
    body, _ = await service.read(http, CollectionEditBody)
    ttl = body.ttl if "ttl" in body.model_fields_set else UNCHANGED
    edit = Edit(_texts(body), body.remove, _settings(body), ttl, body.pin, _images(body))
    row = await service.catalog.collections.update(context_of(http).tenant, name, edit)
    return await _written(service, row, body)


@router.get("/v1/collections")
async def list_collections(
    http: Request, limit: Limit = None, after: After = None, resident: bool = True
) -> Json:
    service, tenant = service_of(http), context_of(http).tenant
    rows = await service.catalog.list(tenant, "collection", after, with_one_more(limit))
    found = [await _with_residency(service, r) if resident else _summary(service, r) for r in rows]
    return listing(found, limit, "name")


@router.get("/v1/collections/{name}")
async def get_collection(http: Request, name: str) -> Json:
    service = service_of(http)
    row = await service.catalog.get(context_of(http).tenant, "collection", name)
    return await _with_residency(service, row)


@router.delete("/v1/collections/{name}")
async def delete_collection(http: Request, name: str) -> Json:
    await service_of(http).catalog.delete(context_of(http).tenant, "collection", name)
    return {"object": "collection", "name": name, "deleted": True}


@router.get("/v1/collections/{name}/documents")
async def list_documents(
    http: Request,
    name: str,
    limit: Limit = None,
    after: After = None,
    search: Search = None,
    resident: bool = True,
) -> Response:
    catalog, tenant = service_of(http).catalog, context_of(http).tenant
    collection = await catalog.get(tenant, "collection", name)
    start = None if after is None else document_key(tenant, name, after).name
    shelf = catalog.collections.documents(collection)
    if search is None:
        rows = shelf.page(start, with_one_more(limit))
    else:
        find = partial(_find, list(shelf.rows.values()), search, start, with_one_more(limit))
        rows = await service_of(http).compute(len(shelf.rows), find)
    tiers: Sequence[Tiers | None] = [None] * len(rows)
    if resident:
        tiers = await catalog.residency.of_rows(rows, collection.salt, collection)
    # FastAPI's own encoder would hold the event loop for seconds.
    content = await service_of(http).compute(
        len(rows), lambda: to_json(listing([*map(_document, rows, tiers)], limit, "name"))
    )
    return Response(content, media_type="application/json")


@router.get("/v1/collections/{name}/documents/{document:path}")
async def get_document(http: Request, name: str, document: str) -> Json:
    catalog = service_of(http).catalog
    row, collection = (await catalog.view(context_of(http).tenant)).by_name(name, document)
    [tiers] = await catalog.residency.of_rows([row], collection.salt, collection)
    return _document(row, tiers) | {"image" if row.image else "text": row.text}


@router.post("/v1/documents/lookup", openapi_extra=json_body(LookupBody))
async def look_up_documents(http: Request) -> Response:
    service = service_of(http)
    body, _ = await service.read(http, LookupBody)
    users = await service.catalog.declared(context_of(http).tenant, body.ids)
    found = [
        _document(row, None) | {"collection": split_name(row.name)[0]}
        for rows in users.values()
        for row in rows
        if row.kind == "document"
    ]
    return Response(to_json(listing(found, None, "name")), media_type="application/json")


def _find(
    rows: list[Declaration], search: str, after: str | None, limit: int | None
) -> list[Declaration]:
    part, start = _fold(search), _order(after) if after else ()
    keys = ((_order(row.name), row) for row in rows)
    found = (pair for pair in keys if part in pair[0][1] and pair[0] > start)
    return [row for _, row in heapq.nsmallest(limit or len(rows), found)]


@lru_cache(2**17)  # The console asks for its page every two seconds.
def _order(name: str) -> tuple[str, str, str]:
    """Sorts a document's name as people do: a number's length counts before its digits."""
    folded = _fold(split_name(name)[1])
    return _NUMBER.sub(lambda number: f"{len(number[1]):04}{number[1]}", folded), folded, name


def _fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _texts(body: CollectionBody) -> dict[str, str]:
    return {each.name: each.text or each.image or "" for each in body.documents}


def _images(body: CollectionBody) -> set[str]:
    return {each.name for each in body.documents if each.image is not None}


def _settings(body: CollectionBody) -> Json:
    """Those that were given, as fields of the row."""
    given = body.model_fields_set
    settings = {name: getattr(body, name) for name in _SETTINGS if name in given}
    if "cache_salt" in given:
        settings["salt"] = body.cache_salt
    if body.warm is not None:
        settings["warm"] = body.warm is not False
    return settings


async def _written(service: Service, row: Declaration, body: CollectionBody) -> Json:
    """Residency takes a look at every document, so a batch is told it only if it waited."""
    if body.warm is not True:
        return _summary(service, row)
    try:
        await service.catalog.collections.warmer.finish(row.key)
    except (UnavailableError, OverloadedError) as error:
        raise type(error)(f"the collection is stored, and will be warmed later: {error}") from error
    latest = await service.catalog.get(row.tenant, "collection", row.name)
    return await _with_residency(service, latest)


def _summary(service: Service, row: Declaration) -> Json:
    collections = service.catalog.collections
    documents = collections.documents(row)
    info = service.backend.info
    size = (documents.tokens + len(documents.rows) * info.effect_tokens) * info.kv_bytes_per_token
    capacity = service.catalog.residency.capacity_bytes()
    warnings = [*filter(None, [collections.warmer.refusal(row)])]
    if size > capacity > 0:
        warnings.append(
            f"Its KV takes {format_size(size)}, and the tiers hold {format_size(capacity)}. Only "
            "what fits is warmed: raise --disk-cache or --host-cache."
        )
    warming = "done" if collections.warmer.is_done(row) else "running"
    return {
        "object": "collection",
        "name": row.name,
        "documents": len(documents.rows),
        "tokens": documents.tokens,
        "kv_bytes": size,
        "capacity_bytes": capacity,
        "warming": warming if row.warm else "off",
        "match": row.match,
        "cache_salt": row.salt,
        "anchor_ratio": row.anchor_ratio,
        "anchor_depth": row.anchor_depth,
        "created": int(row.created),
        "expires": row.expires,
        "pinned": row.pinned,
        "warnings": warnings,
    }


async def _with_residency(service: Service, row: Declaration) -> Json:
    # First, so that "done" is never said of counts from before it was.
    summary = _summary(service, row)
    documents = list(service.catalog.collections.documents(row).rows.values())
    held = Counter(await service.catalog.residency.of_rows(documents, row.salt, row))
    resident: Json = {tier: sum(n for tiers, n in held.items() if tier in tiers) for tier in TIERS}
    if summary["warming"] == "done" and held[()]:
        summary["warnings"].append(
            f"{held[()]:,} of {len(documents):,} documents are in no tier, and will be computed "
            "when a prompt holds them."
        )
    resident["any"] = len(documents) - held[()]
    return summary | {"resident": resident, "lead_in": row.lead_in}


def _document(row: Declaration, tiers: Tiers | None) -> Json:
    return {
        "object": "document",
        "name": split_name(row.name)[1],
        "id": row.span_ids[0],
        "tokens": row.tokens,
        "resident": tiers,
    }
