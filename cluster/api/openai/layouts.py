"""From a body's messages or prompts to layouts."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from pydantic_core import to_json

from affix.cluster.api import limits
from affix.cluster.api.errors import ApiError
from affix.cluster.api.openai.protocol import (
    ChatBody,
    ChatMessage,
    CompletionBody,
    ContentPart,
    GenerationBody,
)
from affix.cluster.api.openai.references import References, look_up
from affix.cluster.api.service import SMALL, Service
from affix.cluster.api.tools.choice import offered_tools
from affix.cluster.api.tools.history import for_template, past_call
from affix.engine.requests.layout import Layout
from affix.engine.text.parts import Content, Document, Matcher, Message
from affix.engine.text.schemas.layout import Dialogue
from affix.pml import parse_prompt

Written = str | list[ContentPart] | None
OnePrompt = str | list[int] | list[ContentPart]


@dataclass(frozen=True, slots=True)
class Draft:
    """A body's prompts, checked, and with all that they name looked up."""

    lay_out: Callable[[Matcher | None], Awaitable[list[Layout]]]
    references: References


async def draft_chat(
    service: Service, tenant: str, body: ChatBody, size: int, contexts: int = 1
) -> Draft:
    written = [body.suffix, *(message.content for message in body.messages)]
    references = await look_up(service, tenant, body, _parts(written))
    documents = [Document(each.text, each.model_extra or {}) for each in body.documents]
    await _check_size(service, written, references, _contexts(body, contexts), documents)
    variables = _template_variables(service, body)
    size += references.characters
    pml = None
    if body.prompt_format == "pml":
        first = _pml_message(body)
        pml = await _pml(service, tenant, body, body.messages[first].content, "messages")
        size = max(size, SMALL)

    def build(matcher: Matcher | None) -> list[Layout]:
        tools = offered_tools(body)
        extras = [_extra(message) for message in body.messages]
        beside = [tools, body.chat_template_kwargs, *extras, *(each.extra for each in documents)]
        if other := [*filter(None, beside)]:
            service.check_length([to_json(other).decode()], "tools and template arguments")
        messages = [
            Message(message.role, _content(message.content or message.refusal, references), extra)
            for message, extra in zip(body.messages, extras, strict=True)
        ]
        ending = body.add_generation_prompt is not False, body.continue_final_message
        fitted = partial(for_template, form=service.call_format)
        if pml:
            dialogue = Dialogue(
                fitted(messages[:first]), fitted(messages[first + 1 :]), tools, *ending
            )
            return [pml(dialogue=dialogue, matcher=matcher, template_kwargs=variables)]
        layout = service.prompts.chat(
            fitted(messages),
            suffix=_content(body.suffix, references),
            tools=tools,
            template_kwargs=variables,
            add_special_tokens=body.add_special_tokens is True,
            add_generation_prompt=ending[0],
            continue_final_message=ending[1],
            span_encoding=body.span_encoding,
            lead_in=body.lead_in,
            documents=documents,
            matcher=matcher,
        )
        return [layout]

    return _draft(service, size, build, references)


def prompts_of(body: CompletionBody) -> list[OnePrompt]:
    prompt = body.prompt
    batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return cast(list[OnePrompt], prompt if batch else [prompt])


async def draft_completion(
    service: Service, tenant: str, body: CompletionBody, size: int, contexts: int = 1
) -> Draft:
    prompts = prompts_of(body)
    if len(prompts) * body.n > limits.MAX_CHOICES:
        message = f"{len(prompts)} prompts times n = {body.n} pass the limit of"
        raise ApiError(f"{message} {limits.MAX_CHOICES} choices", param="prompt")
    if body.prompt_format == "pml":
        each = [await _pml(service, tenant, body, prompt, "prompt") for prompt in prompts]
        # Even a short prompt may be the first to have its schema tokenized.
        return _draft(
            service,
            max(size, SMALL),
            lambda matcher: [pml(matcher=matcher) for pml in each],
            References({}, {}),
        )
    written = [None if _is_tokens(prompt) else cast(Written, prompt) for prompt in prompts]
    references = await look_up(service, tenant, body, _parts([body.suffix, *written]))
    for text in written:
        await _check_size(service, [text, body.suffix], references, _contexts(body, contexts))

    def build(matcher: Matcher | None) -> list[Layout]:
        suffix = _content(body.suffix, references)
        return [
            service.prompts.completion(
                cast(list[int], prompt) if text is None else _content(text, references),
                suffix=suffix,
                span_encoding=body.span_encoding,
                lead_in=body.lead_in,
                matcher=matcher,
                add_special_tokens=body.add_special_tokens is not False,
            )
            for prompt, text in zip(prompts, written, strict=True)
        ]

    return _draft(service, size + references.characters, build, references)


def _draft(
    service: Service,
    size: int,
    build: Callable[[Matcher | None], list[Layout]],
    references: References,
) -> Draft:
    as_written: list[Layout] = []  # Kept, since a grammar needs it before the requests do.

    async def lay_out(matcher: Matcher | None) -> list[Layout]:
        if matcher is not None:
            return await service.compute(size, partial(build, matcher))
        if not as_written:
            as_written.extend(await service.compute(size, partial(build, None)))
        return as_written

    return Draft(lay_out, references)


def _pml_message(body: ChatBody) -> int:
    """Only the first user message is markup, so that what people say later stays text."""
    if body.documents:
        message = 'a PML prompt takes no `documents`: use <param type="documents"/>'
        raise ApiError(message, param="documents")
    for index, given in enumerate(body.messages):
        if given.role == "user":
            return index
    raise ApiError("with `prompt_format` 'pml', a user message holds the prompt", param="messages")


async def _pml(
    service: Service, tenant: str, body: GenerationBody, source: object, field: str
) -> Callable[..., Layout]:
    """`PromptBuilder.pml`, with all but the dialogue and the matcher given."""
    if not isinstance(source, str):
        raise ApiError("with `prompt_format` 'pml', a prompt is a string", param=field)
    if body.suffix:
        raise ApiError("a PML prompt takes no `suffix`: use <generate/>", param="suffix")
    await service.check_texts([source], "a prompt")
    prompt = await service.compute(len(source), partial(parse_prompt, source))
    return partial(
        service.prompts.pml,
        await service.catalog.schema(tenant, prompt.schema),
        prompt,
        positions=body.positions,
        span_encoding=body.span_encoding,
        lead_in=body.lead_in,
        template_kwargs=body.chat_template_kwargs,
        long_arguments=body.long_arguments,
    )


def _is_tokens(prompt: OnePrompt) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], int)


def _parts(written: Iterable[Written]) -> list[ContentPart]:
    return [part for content in written if isinstance(content, list) for part in content]


async def _check_size(
    service: Service,
    written: Sequence[Written],
    references: References,
    contexts: int,
    documents: Sequence[Document] = (),
) -> None:
    parts = [references.part(part) for part in _parts(written)]
    if (spans := sum(part.span for part in parts) + len(documents)) > limits.MAX_SPANS:
        raise ApiError(f"the prompt has {spans} spans, and the limit is {limits.MAX_SPANS}")
    texts = [*(part.text for part in parts), *(document.text for document in documents)]
    texts += [text for text in written if isinstance(text, str)]
    await service.check_texts(texts, "a prompt", contexts)


def _contexts(body: GenerationBody, otherwise: int) -> int:
    return limits.MAX_CONTEXTS if body.truncate_prompt_tokens else otherwise


def _template_variables(service: Service, body: ChatBody) -> dict[str, Any] | None:
    """Templates name their switch in several ways, and ignore the names that they don't read."""
    variables: dict[str, Any] = {"verbosity": body.verbosity} if body.verbosity else {}
    if effort := body.reasoning_effort or service.options.reasoning_effort:
        variables |= dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
        variables["reasoning_effort"] = effort
    return variables | (body.chat_template_kwargs or {}) or None


def _content(written: Written, references: References) -> Content:
    if isinstance(written, list):
        return [references.part(part) for part in written]
    return written or ""


def _extra(message: ChatMessage) -> dict[str, Any]:
    fields = {
        "name": message.name,
        **dict.fromkeys(
            ("reasoning_content", "reasoning"), message.reasoning or message.reasoning_content
        ),
        "tool_call_id": message.tool_call_id,
        "tool_calls": [past_call(call) for call in message.tool_calls],
    }
    return {name: value for name, value in fields.items() if value}
