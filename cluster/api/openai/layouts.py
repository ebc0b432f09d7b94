"""From a body's messages or prompts to layouts."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from pydantic_core import to_json

from affix.cluster.api import limits
from affix.cluster.api.errors import ApiError
from affix.cluster.api.openai.protocol import ChatBody, ChatMessage, CompletionBody, ContentPart
from affix.cluster.api.openai.tools import offered_tools, past_call
from affix.cluster.api.service import SMALL, Service
from affix.engine.requests.layout import Layout
from affix.engine.text.parts import Content, Message, Part
from affix.pml import parse_prompt

Written = str | list[ContentPart] | None
OnePrompt = str | list[int] | list[ContentPart]


async def chat_layout(service: Service, tenant: str, body: ChatBody, size: int) -> Layout:
    written = [body.suffix, *(message.content for message in body.messages)]
    declared = await _declared_parts(service, tenant, written)
    _check_size(service, written, declared)

    def build() -> Layout:
        tools = offered_tools(body)
        extras = [_extra(message) for message in body.messages]
        if other := [*filter(None, [tools, body.chat_template_kwargs, *extras])]:
            service.check_length(len(to_json(other)), "tools and template arguments")
        return service.prompts.chat(
            [
                Message(message.role, _content(message.content or message.refusal, declared), extra)
                for message, extra in zip(body.messages, extras, strict=True)
            ],
            suffix=_content(body.suffix, declared),
            tools=tools,
            template_kwargs=body.chat_template_kwargs,
            add_generation_prompt=body.add_generation_prompt is not False,
            continue_final_message=body.continue_final_message,
            span_encoding=body.span_encoding,
            lead_in=body.lead_in,
        )

    return await service.compute(size + _characters(declared), build)


def prompts_of(body: CompletionBody) -> list[OnePrompt]:
    prompt = body.prompt
    batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return cast(list[OnePrompt], prompt if batch else [prompt])


async def completion_layouts(
    service: Service, tenant: str, body: CompletionBody, size: int
) -> list[Layout]:
    prompts = prompts_of(body)
    if len(prompts) * body.n > limits.MAX_CHOICES:
        message = f"{len(prompts)} prompts times n = {body.n} pass the limit of"
        raise ApiError(f"{message} {limits.MAX_CHOICES} choices", param="prompt")
    if body.prompt_format == "pml":
        return [await _pml_layout(service, tenant, body, prompt) for prompt in prompts]
    written = [None if _is_tokens(prompt) else cast(Written, prompt) for prompt in prompts]
    declared = await _declared_parts(service, tenant, [body.suffix, *written])
    for text in written:
        _check_size(service, [text, body.suffix], declared)

    def build() -> list[Layout]:
        suffix = _content(body.suffix, declared)
        return [
            service.prompts.completion(
                cast(list[int], prompt) if text is None else _content(text, declared),
                suffix=suffix,
                span_encoding=body.span_encoding,
                lead_in=body.lead_in,
            )
            for prompt, text in zip(prompts, written, strict=True)
        ]

    return await service.compute(size + _characters(declared), build)


async def _pml_layout(
    service: Service, tenant: str, body: CompletionBody, source: OnePrompt
) -> Layout:
    if not isinstance(source, str):
        raise ApiError("with `prompt_format` 'pml', a prompt is a string", param="prompt")
    if body.suffix:
        raise ApiError("a PML prompt takes no `suffix`: use <generate/>", param="suffix")
    service.check_length(len(source), "a prompt")
    prompt = await service.compute(len(source), partial(parse_prompt, source))
    schema = await service.catalog.schema(tenant, prompt.schema)
    build = partial(
        service.prompts.pml,
        schema,
        prompt,
        positions=body.positions,
        span_encoding=body.span_encoding,
        lead_in=body.lead_in,
        template_kwargs=body.chat_template_kwargs,
    )
    # Even a short prompt may be the first to have its schema tokenized.
    return await service.compute(max(len(source), SMALL), build)


def _is_tokens(prompt: OnePrompt) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], int)


def _parts(written: Iterable[Written]) -> list[ContentPart]:
    return [part for content in written if isinstance(content, list) for part in content]


async def _declared_parts(
    service: Service, tenant: str, written: Iterable[Written]
) -> dict[str, Part]:
    ids = dict.fromkeys(part.id for part in _parts(written) if part.id is not None)
    return await service.catalog.span_parts(tenant, ids) if ids else {}


def _characters(declared: Mapping[str, Part]) -> int:
    lead_ins = {part.lead_in or "" for part in declared.values()}
    return sum(len(part.text) for part in declared.values()) + sum(map(len, lead_ins))


def _check_size(service: Service, written: Sequence[Written], declared: Mapping[str, Part]) -> None:
    parts = [_part(part, declared) for part in _parts(written)]
    if (spans := sum(part.span for part in parts)) > limits.MAX_SPANS:
        raise ApiError(f"the prompt has {spans} spans, and the limit is {limits.MAX_SPANS}")
    texts = [*(part.text for part in parts), *(text for text in written if isinstance(text, str))]
    service.check_length(sum(map(len, texts)), "a prompt")


def _part(part: ContentPart, declared: Mapping[str, Part]) -> Part:
    return Part(part.text or "", part.span) if part.id is None else declared[part.id]


def _content(written: Written, declared: Mapping[str, Part]) -> Content:
    if isinstance(written, list):
        return [_part(part, declared) for part in written]
    return written or ""


def _extra(message: ChatMessage) -> dict[str, Any]:
    fields = {
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [past_call(call) for call in message.tool_calls],
    }
    return {name: value for name, value in fields.items() if value}
