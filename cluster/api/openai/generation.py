"""The chat and completions routes."""

from dataclasses import replace
from functools import partial

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from starlette.responses import Response

from affix.cluster.api.access.gate import exchange_of
from affix.cluster.api.conversation.chat import start_chat
from affix.cluster.api.conversation.constraints import answer_grammar, asked_format
from affix.cluster.api.conversation.options import sampling_of, settle_options
from affix.cluster.api.conversation.reply import Reply
from affix.cluster.api.conversation.tally import Tally
from affix.cluster.api.openai.choices import ChatChoiceWriter, CompletionChoiceWriter
from affix.cluster.api.openai.layouts import draft_completion, prompts_of
from affix.cluster.api.openai.protocol import ChatBody, CompletionBody
from affix.cluster.api.openai.requests import prepare_requests
from affix.cluster.api.openai.writer import ChoicesWriter
from affix.cluster.api.openapi import json_body
from affix.cluster.api.service import SMALL, service_of

router = APIRouter(tags=["generation"])

_COMPLETION_TOKENS = 16
"""OpenAI's default on the completions route."""


@router.post("/v1/chat/completions", openapi_extra=json_body(ChatBody))
async def create_chat_completion(http: HttpRequest) -> Response:
    service, exchange = service_of(http), exchange_of(http)
    body, size = await service.read(http, ChatBody)
    apart = service.options.reasoning_parser is not None
    chat = await start_chat(service, exchange, body, size, reasoning_apart=apart)
    choices = [
        ChatChoiceWriter(
            index,
            service.prompts.tokenizer,
            logprobs=body.logprobs,
            token_ids=body.return_token_ids,
            reader=reader,
        )
        for index, reader in enumerate(chat.readers)
    ]
    tally = Tally(service, exchange, chat.prepared, body.n)
    return Reply(service, exchange, ChoicesWriter(service, tally, body, choices), body.stream)


@router.post("/v1/completions", openapi_extra=json_body(CompletionBody))
async def create_completion(http: HttpRequest) -> Response:
    service, exchange = service_of(http), exchange_of(http)
    body, size = await service.read(http, CompletionBody)
    settle_options(service, body)
    sampling = replace(await sampling_of(service, body), logprobs=body.logprobs)
    if "max_tokens" not in body.model_fields_set and not service.backend.info.bidirectional:
        sampling = replace(sampling, max_tokens=max(_COMPLETION_TOKENS, body.min_tokens))
    if body.echo and (body.logprobs is not None or body.max_tokens == 0):
        top = max(body.logprobs or 0, body.prompt_logprobs or 0)
        sampling = replace(sampling, prompt_logprobs=top)
    if asked := asked_format(body):
        grammar = await service.compute(SMALL, partial(answer_grammar, *asked))
        sampling = replace(sampling, grammar=grammar)
    draft = await draft_completion(service, exchange.tenant, body, size)
    prepared = await prepare_requests(service, exchange, body, draft, sampling)
    tokenizer = service.prompts.tokenizer
    choices: list[CompletionChoiceWriter] = []
    for written, request in zip(prompts_of(body), prepared.requests[:: body.n], strict=True):
        needed = request.layout.prompt if body.echo or body.return_token_ids else ()
        tokens = [token for segment in needed for token in segment.tokens]
        echo = None
        if body.echo:
            verbatim = isinstance(written, str) and body.prompt_format == "text"
            verbatim &= not body.truncate_prompt_tokens
            echo = str(written) if verbatim else tokenizer.decode(tokens)
        choices += [
            CompletionChoiceWriter(
                len(choices) + choice,
                tokenizer,
                tokens,
                logprobs=body.logprobs is not None,
                token_ids=body.return_token_ids,
                echo=echo,
            )
            for choice in range(body.n)
        ]
    tally = Tally(service, exchange, prepared, body.n)
    return Reply(service, exchange, ChoicesWriter(service, tally, body, choices), body.stream)
