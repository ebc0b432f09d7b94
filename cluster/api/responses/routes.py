"""The Responses routes."""

from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import Response

from affix.cluster.api.access.gate import exchange_of
from affix.cluster.api.conversation.chat import start_chat
from affix.cluster.api.conversation.reply import Reply
from affix.cluster.api.conversation.tally import Tally
from affix.cluster.api.errors import ApiError
from affix.cluster.api.openai.reports import Json
from affix.cluster.api.openapi import json_body
from affix.cluster.api.responses.protocol import ResponsesBody
from affix.cluster.api.responses.store import ResponseStore
from affix.cluster.api.responses.translation import as_chat
from affix.cluster.api.responses.writer import ResponseWriter
from affix.cluster.api.service import service_of

router = APIRouter(tags=["responses"])


@router.post("/v1/responses", openapi_extra=json_body(ResponsesBody))
async def create_response(http: Request) -> Response:
    service, exchange, store = service_of(http), exchange_of(http), _store(http)
    body, size = await service.read(http, ResponsesBody)
    if not (items := await store.conversation(body)):
        raise ApiError("`input` is empty", param="input")
    size += store.characters
    translated, cap = (
        await service.compute(size, partial(as_chat, body, items)),
        body.max_output_tokens,
    )
    chat = await start_chat(
        service, exchange, translated, size, reasoning_apart=True, token_cap=cap
    )
    tally, keep = Tally(service, exchange, chat.prepared), partial(store.keep, items, size=size)
    writer = ResponseWriter(service, tally, chat.readers[0], body, keep)
    return Reply(service, exchange, writer, body.stream)


@router.get("/v1/responses/{id}")
async def get_response(http: Request, id: str) -> Json:
    return await _store(http).response(id)


@router.delete("/v1/responses/{id}")
async def delete_response(http: Request, id: str) -> Json:
    await _store(http).forget(id)
    return {"id": id, "object": "response", "deleted": True}


def _store(http: Request) -> ResponseStore:
    return ResponseStore(service_of(http), exchange_of(http).tenant)
