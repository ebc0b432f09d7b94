"""The Responses routes."""

from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import Response

from affix.cluster.api.bodies import Json
from affix.cluster.api.errors import ApiError
from affix.cluster.api.generation.preprocessor import Preprocessor
from affix.cluster.api.generation.reply import Reply
from affix.cluster.api.middleware import context_of
from affix.cluster.api.openapi import json_body
from affix.cluster.api.responses.protocol import Item, ResponsesBody, conversation_of
from affix.cluster.api.responses.store import ResponseStore
from affix.cluster.api.responses.writer import ResponseEvents, ResponseWriter
from affix.cluster.api.service import service_of
from affix.engine.errors import ContextLengthError

router = APIRouter(tags=["responses"])


@router.post("/v1/responses", openapi_extra=json_body(ResponsesBody))
async def create_response(http: Request) -> Response:
    service, context, store = service_of(http), context_of(http), _store(http)
    body, items, size = await _read(http, store)
    events = ResponseEvents(body, body.model or service.options.model_name)
    chat = await service.compute(size, partial(conversation_of, body, items, events.envelope["id"]))
    try:
        generation = await Preprocessor(service, context, chat.options, size).chat(chat)
    except ContextLengthError as error:
        if not body.stream:
            raise
        return Response(events.failure(context.fail(error)), media_type="text/event-stream")
    keep = partial(store.keep, items, size=size)
    return Reply(ResponseWriter(service, context, generation, events, keep))


@router.post("/v1/responses/input_tokens", openapi_extra=json_body(ResponsesBody))
async def count_input_tokens(http: Request) -> Json:
    service = service_of(http)
    body, items, size = await _read(http, _store(http))
    chat = await service.compute(size, partial(conversation_of, body, items))
    tokens = await Preprocessor(service, context_of(http), chat.options, size).tokens(chat)
    counted: Json = {"object": "response.input_tokens", "input_tokens": len(tokens)}
    return counted | ({"affix": body.notes} if body.notes else {})


@router.get("/v1/responses/{id}")
async def get_response(http: Request, id: str) -> Json:
    return await _store(http).response(id)


@router.delete("/v1/responses/{id}")
async def delete_response(http: Request, id: str) -> Json:
    await _store(http).forget(id)
    return {"id": id, "object": "response", "deleted": True}


def _store(http: Request) -> ResponseStore:
    return ResponseStore(service_of(http), context_of(http).tenant)


async def _read(http: Request, store: ResponseStore) -> tuple[ResponsesBody, list[Item], int]:
    """The body, its whole conversation, and their size."""
    body, size = await service_of(http).read(http, ResponsesBody)
    if not (items := await store.conversation(body)):
        raise ApiError("`input` is empty", param="input")
    return body, items, size + store.characters
