"""The completions route, and vLLM's routes between text and token ids."""

from functools import partial
from typing import Any, cast

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import Response

from affix.cluster.api import limits
from affix.cluster.api.bodies import Body, Json
from affix.cluster.api.errors import ApiError
from affix.cluster.api.generation.conversation import content_of
from affix.cluster.api.generation.options import (
    GenerationOptions,
    TokenIds,
    TopCount,
    WrittenPrompts,
)
from affix.cluster.api.generation.preprocessor import Preprocessor
from affix.cluster.api.generation.reply import Reply
from affix.cluster.api.middleware import context_of
from affix.cluster.api.openai.chat import ChatBody, conversation_of
from affix.cluster.api.openai.writer import CompletionWriter
from affix.cluster.api.openapi import json_body
from affix.cluster.api.service import service_of

router = APIRouter()

_OPENAI_MAX_TOKENS = 16


class CompletionBody(GenerationOptions):
    prompt: WrittenPrompts
    logprobs: TopCount | None = None
    echo: bool = False


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = None
    messages: list[Any] | None = Field(None, description="As the chat route takes them.")
    tools: list[Any] | None = None
    chat_template_kwargs: Json | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: TokenIds


@router.post("/v1/completions", tags=["generation"], openapi_extra=json_body(CompletionBody))
async def create_completion(http: Request) -> Response:
    service, context = service_of(http), context_of(http)
    body, size = await service.read(http, CompletionBody)
    max_tokens = body.max_tokens
    if "max_tokens" not in body.model_fields_set and not service.backend.info.bidirectional:
        max_tokens = max(_OPENAI_MAX_TOKENS, body.min_tokens)
    scored = None
    if body.echo and (body.logprobs is not None or max_tokens == 0):
        scored = max(body.logprobs or 0, body.prompt_logprobs or 0)
    batch = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
    prompts = [
        tuple(each) if each and isinstance(each[0], int) else content_of(each, "prompt")
        for each in cast(list[Any], body.prompt if batch else [body.prompt])
    ]
    preprocessor = Preprocessor(service, context, body, size)
    generation = await preprocessor.completions(prompts, max_tokens, body.logprobs, scored)
    verbatim = body.prompt_format == "text" and not body.truncate_prompt_tokens
    echoes = [each if verbatim and isinstance(each, str) else None for each in prompts]
    return Reply(CompletionWriter(service, context, generation, echoes if body.echo else None))


@router.post("/tokenize", tags=["tokens"], openapi_extra=json_body(TokenizeBody))
async def tokenize(http: Request) -> Json:
    service = service_of(http)
    body, size = await service.read(http, TokenizeBody)
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("give either `prompt` or `messages`")
    given = {name: getattr(body, name) for name in body.model_fields_set - {"return_token_strs"}}
    if body.prompt is None:
        chat = await service.compute(size, lambda: conversation_of(ChatBody.of(given)))
        tokens = await Preprocessor(service, context_of(http), chat.options, size).tokens(chat)
    else:
        options = CompletionBody.of(given)
        tokens = await Preprocessor(service, context_of(http), options, size).tokens(body.prompt)
    spell = service.prompts.tokenizer.backend.id_to_token
    return {
        "count": len(tokens),
        "max_model_len": service.backend.info.max_model_len,
        "tokens": tokens,
        "token_strs": [*map(spell, tokens)] if body.return_token_strs else None,
    }


@router.post("/detokenize", tags=["tokens"], openapi_extra=json_body(DetokenizeBody))
async def detokenize(http: Request) -> Json:
    service = service_of(http)
    body, size = await service.read(http, DetokenizeBody)
    await service.adapter_of(body.model)
    info = service.backend.info
    if len(body.tokens) > (most := limits.MAX_CONTEXTS * info.max_model_len):
        message = f"there are {len(body.tokens)} tokens, and the limit is {most}"
        raise ApiError(message, param="tokens")
    if (highest := max(body.tokens, default=0)) >= info.vocab_size:
        message = f"token id {highest} is outside the vocabulary of {info.vocab_size}"
        raise ApiError(message, param="tokens")
    decode = partial(service.prompts.tokenizer.decode, body.tokens)
    return {"prompt": await service.compute(size, decode)}
