"""The Messages routes."""

from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import Response

from affix.cluster.api.access.gate import exchange_of
from affix.cluster.api.conversation.chat import chat_tokens, start_chat
from affix.cluster.api.conversation.reply import Reply
from affix.cluster.api.conversation.tally import Tally
from affix.cluster.api.messages.protocol import CountBody, MessagesBody
from affix.cluster.api.messages.translation import as_chat, skipped_tools
from affix.cluster.api.messages.writer import MessageWriter
from affix.cluster.api.openai.reports import Json
from affix.cluster.api.openapi import json_body
from affix.cluster.api.service import service_of

router = APIRouter(tags=["messages"])


@router.post("/v1/messages", openapi_extra=json_body(MessagesBody))
async def create_message(http: Request) -> Response:
    service, exchange = service_of(http), exchange_of(http)
    body, size = await service.read(http, MessagesBody)
    translated, cap = await service.compute(size, partial(as_chat, body)), max(1, body.max_tokens)
    chat = await start_chat(
        service, exchange, translated, size, reasoning_apart=True, token_cap=cap
    )
    tally, model = Tally(service, exchange, chat.prepared), service.options.model_name
    writer = MessageWriter(tally, chat.readers[0], model, skipped_tools(body), not body.max_tokens)
    return Reply(service, exchange, writer, body.stream)


@router.post("/v1/messages/count_tokens", openapi_extra=json_body(CountBody))
async def count_tokens(http: Request) -> Json:
    service = service_of(http)
    body, size = await service.read(http, CountBody)
    chat = await service.compute(size, partial(as_chat, body))
    return {"input_tokens": len(await chat_tokens(service, exchange_of(http).tenant, chat, size))}
