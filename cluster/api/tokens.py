"""vLLM's routes between text and token ids."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field

from affix.cluster.api import limits
from affix.cluster.api.access.gate import exchange_of
from affix.cluster.api.bodies import Body
from affix.cluster.api.conversation.chat import chat_tokens
from affix.cluster.api.conversation.options import check_model
from affix.cluster.api.errors import ApiError
from affix.cluster.api.openai.layouts import draft_completion
from affix.cluster.api.openai.protocol import ChatBody, CompletionBody, TokenIds
from affix.cluster.api.openai.reports import Json
from affix.cluster.api.openapi import json_body
from affix.cluster.api.service import service_of

router = APIRouter(tags=["tokens"])


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = None
    messages: list[Any] | None = Field(None, description="As the chat route takes them.")
    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: TokenIds


@router.post("/tokenize", openapi_extra=json_body(TokenizeBody))
async def tokenize(http: Request) -> Json:
    service, tenant = service_of(http), exchange_of(http).tenant
    body, size = await service.read(http, TokenizeBody)
    check_model(service, body.model)
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("give either `prompt` or `messages`")
    given = {name: getattr(body, name) for name in body.model_fields_set - {"return_token_strs"}}
    if body.prompt is None:
        chat = await service.compute(size, partial(ChatBody.of, given))
        tokens = await chat_tokens(service, tenant, chat, size)
    else:
        plain = CompletionBody.of(
            {"prompt": body.prompt, "add_special_tokens": body.add_special_tokens}
        )
        draft = await draft_completion(service, tenant, plain, size, limits.MAX_CONTEXTS)
        tokens = (await draft.lay_out(None))[0].tokens
    spell = service.prompts.tokenizer.backend.id_to_token
    return {
        "count": len(tokens),
        "max_model_len": service.backend.info.max_model_len,
        "tokens": tokens,
        "token_strs": [*map(spell, tokens)] if body.return_token_strs else None,
    }


@router.post("/detokenize", openapi_extra=json_body(DetokenizeBody))
async def detokenize(http: Request) -> Json:
    service = service_of(http)
    body, size = await service.read(http, DetokenizeBody)
    check_model(service, body.model)
    info = service.backend.info
    if len(body.tokens) > (most := limits.MAX_CONTEXTS * info.max_model_len):
        raise ApiError(
            f"there are {len(body.tokens)} tokens, and the limit is {most}", param="tokens"
        )
    if (highest := max(body.tokens, default=0)) >= info.vocab_size:
        raise ApiError(
            f"token id {highest} is outside the vocabulary of {info.vocab_size}", param="tokens"
        )
    return {
        "prompt": await service.compute(
            size, partial(service.prompts.tokenizer.decode, body.tokens)
        )
    }
