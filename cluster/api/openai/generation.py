"""The chat and completions routes."""

import secrets
from dataclasses import replace
from functools import partial

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from starlette.responses import Response

from affix.cluster.api.access.gate import exchange_of
from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.openai import tools
from affix.cluster.api.openai.choices import ChatChoiceWriter, CompletionChoiceWriter
from affix.cluster.api.openai.layouts import draft_chat, draft_completion, prompts_of
from affix.cluster.api.openai.protocol import ChatBody, CompletionBody, GenerationBody
from affix.cluster.api.openai.reply import Reply, ReplyPlan
from affix.cluster.api.openai.requests import prepare_requests
from affix.cluster.api.openai.tool_calls import CallParser
from affix.cluster.api.openapi import json_body
from affix.cluster.api.service import SMALL, Service, service_of
from affix.engine.decoding.grammar import json_grammar
from affix.engine.requests.request import Sampling
from affix.engine.requests.validation import check_block_length

router = APIRouter(tags=["generation"])

_COMPLETION_TOKENS = 16
"""OpenAI's default on the completions route."""
_PREDICTED_CHARACTERS_A_TOKEN = 8
_DIFFUSION_FIELDS = {"block_length", "confidence_threshold", "steps_per_block", "diffusion_cache"}


@router.post("/v1/chat/completions", openapi_extra=json_body(ChatBody))
async def create_chat_completion(http: HttpRequest) -> Response:
    service, exchange = service_of(http), exchange_of(http)
    body, size = await service.read(http, ChatBody)
    _check_options(service, body)
    _apply_defaults(service, body)
    tools.check_tools(body, service.call_format)
    form, tokenizer = service.call_format, service.prompts.tokenizer
    names = {function.name for function in tools.callable_functions(body)}
    sampling = replace(
        _sampling(body),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        grammar=await _grammar(service, body),
        prediction=await _prediction(service, body),
    )
    if names and form and tokenizer.backend.token_to_id(form.opener) in tokenizer.special_tokens:
        sampling = replace(sampling, skip_special_tokens=False)
    draft = await draft_chat(service, exchange.tenant, body, size)
    requests, labels = await prepare_requests(service, exchange, body, draft, sampling)
    choices = [
        ChatChoiceWriter(
            index,
            tokenizer,
            logprobs=body.logprobs,
            token_ids=body.return_token_ids,
            parser=CallParser(form, names) if form and names else None,
            most_calls=None if body.parallel_tool_calls else 1,
        )
        for index in range(body.n)
    ]
    opening = {"prompt_token_ids": requests[0].layout.tokens} if body.return_token_ids else {}
    return Reply(service, exchange, ReplyPlan(body, requests, choices, labels, opening))


@router.post("/v1/completions", openapi_extra=json_body(CompletionBody))
async def create_completion(http: HttpRequest) -> Response:
    service, exchange = service_of(http), exchange_of(http)
    body, size = await service.read(http, CompletionBody)
    _check_options(service, body)
    _apply_defaults(service, body)
    sampling = replace(_sampling(body), logprobs=body.logprobs)
    if "max_tokens" not in body.model_fields_set and not service.backend.info.bidirectional:
        sampling = replace(sampling, max_tokens=_COMPLETION_TOKENS)
    if body.echo and (body.logprobs is not None or body.max_tokens == 0):
        sampling = replace(sampling, prompt_logprobs=body.logprobs or 0)
    grammar, prediction = await _grammar(service, body), await _prediction(service, body)
    sampling = replace(sampling, grammar=grammar, prediction=prediction)
    draft = await draft_completion(service, exchange.tenant, body, size)
    requests, labels = await prepare_requests(service, exchange, body, draft, sampling)
    tokenizer = service.prompts.tokenizer
    choices: list[CompletionChoiceWriter] = []
    for written, request in zip(prompts_of(body), requests[:: body.n], strict=True):
        needed = request.layout.prompt if body.echo or body.return_token_ids else ()
        tokens = [token for segment in needed for token in segment.tokens]
        echo = None
        if body.echo:
            verbatim = isinstance(written, str) and body.prompt_format == "text"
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
    return Reply(service, exchange, ReplyPlan(body, requests, choices, labels))


def check_model(service: Service, model: str | None) -> None:
    served = service.options.model_name
    if model and model != served:
        message = f"the model {quote(model)} is not served here; this server has {served!r}"
        raise ApiError(message, 404, param="model", code="model_not_found")


def _check_options(service: Service, body: GenerationBody) -> None:
    check_model(service, body.model)
    pml = body.prompt_format == "pml"
    if body.long_arguments and not pml:
        raise ApiError("`long_arguments` needs a PML prompt", param="long_arguments")
    if body.positions == "schema" and not pml:
        raise ApiError("`positions` 'schema' needs a PML prompt", param="positions")
    if not service.backend.info.diffusion and (given := _DIFFUSION_FIELDS & body.model_fields_set):
        name = min(given)
        raise ApiError(f"`{name}` needs a diffusion model, and this one is causal", param=name)
    if "block_length" in body.model_fields_set:
        check_block_length(body.block_length, service.backend.info)


def _apply_defaults(service: Service, body: GenerationBody) -> None:
    """`max_tokens` is left until the prompt's length is known."""
    for name, value in service.request_defaults.items():
        if name != "max_tokens" and name not in body.model_fields_set:
            setattr(body, name, value)


def _sampling(body: GenerationBody) -> Sampling:
    return Sampling(
        max_tokens=body.max_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=max(body.top_k, 0),
        min_p=body.min_p,
        seed=secrets.randbits(63) if body.seed is None else body.seed % 2**63,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=body.logit_bias,
        stop=tuple(filter(None, body.stop)),
        stop_token_ids=tuple(body.stop_token_ids),
        ignore_eos=body.ignore_eos,
        skip_special_tokens=body.skip_special_tokens,
    )


async def _prediction(service: Service, body: GenerationBody) -> tuple[int, ...]:
    """It can't change the answer, so what isn't text, or is beyond the context, is left out."""
    info = service.backend.info
    content = body.prediction.get("content") if isinstance(body.prediction, dict) else None
    if not content or info.diffusion:
        return ()
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = (part.get("text") for part in parts if isinstance(part, dict))
    text = "".join(each for each in texts if isinstance(each, str))
    text = text[: _PREDICTED_CHARACTERS_A_TOKEN * info.max_model_len]
    tokens = await service.compute(len(text), partial(service.prompts.tokenizer.encode, text))
    return tokens[: info.max_model_len]


async def _grammar(service: Service, body: GenerationBody) -> str | None:
    """Compiled on a thread: a short schema can take long."""
    form = service.call_format
    if isinstance(body, ChatBody) and form and tools.callable_functions(body):
        return await service.compute(
            SMALL, partial(tools.call_grammar, body, form, service.prompts)
        )
    schema = tools.answer_schema(body.response_format)
    return None if schema is None else await service.compute(SMALL, partial(json_grammar, schema))
