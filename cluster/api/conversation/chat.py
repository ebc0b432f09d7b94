"""From a chat body, whichever dialect it was translated from, to requests and their readers."""

from dataclasses import dataclass, replace
from functools import partial

from affix.cluster.api import limits
from affix.cluster.api.access.gate import Exchange
from affix.cluster.api.conversation import constraints
from affix.cluster.api.conversation.events import AnswerReader, ReasoningUse
from affix.cluster.api.conversation.options import sampling_of, settle_options
from affix.cluster.api.conversation.reasoning import Thinking
from affix.cluster.api.openai.layouts import draft_chat
from affix.cluster.api.openai.protocol import ChatBody
from affix.cluster.api.openai.requests import Prepared, prepare_requests
from affix.cluster.api.service import SMALL, Service
from affix.cluster.api.tools.choice import callable_tools
from affix.cluster.api.tools.parser import CallParser
from affix.engine.requests.layout import Layout


@dataclass(frozen=True, slots=True)
class Chat:
    prepared: Prepared
    readers: list[AnswerReader]
    """One for each choice."""


async def start_chat(
    service: Service,
    exchange: Exchange,
    body: ChatBody,
    size: int,
    *,
    reasoning_apart: bool,
    token_cap: int | None = None,
) -> Chat:
    """Unlike `max_tokens`, a `token_cap` may be more than there is room for."""
    settle_options(service, body)
    form, tokenizer = service.call_format, service.prompts.tokenizer
    tools, asked = callable_tools(body, form), constraints.asked_format(body)
    draft = await draft_chat(service, exchange.tenant, body, size)
    # Content that has a format can't hold reasoning too.
    use: ReasoningUse = "apart" if reasoning_apart or asked or tools.forced else "in content"
    use = use if body.include_reasoning else "dropped"

    def compile_grammar(layout: Layout) -> str | None:
        answer = constraints.answer_grammar(*asked) if asked else None
        thinking = _thinking(service, body, layout)
        return constraints.turn_grammar(answer, tools, form, thinking, tokenizer)

    grammar = None
    if asked or constraints.needs_grammar(tools):
        [layout] = await draft.lay_out(None)
        grammar = await service.compute(SMALL, partial(compile_grammar, layout))
    markers = form.markers if form and tools.functions else []
    if service.thinking_tags and (markers or use != "in content"):
        markers += service.thinking_tags
    hidden = tokenizer.special_tokens.intersection(map(tokenizer.backend.token_to_id, markers))
    sampling = replace(
        await sampling_of(service, body),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        grammar=grammar,
        skip_special_tokens=body.skip_special_tokens and not hidden,
    )
    prepared = await prepare_requests(service, exchange, body, draft, sampling, token_cap)

    schemas = {function.name: function.parameters or {} for function in tools.functions}
    reader = partial(AnswerReader, _thinking(service, body, prepared.requests[0].layout), use)
    most_calls = None if body.parallel_tool_calls else 1
    parsers = (CallParser(form, schemas) if form and schemas else None for _ in range(body.n))
    return Chat(prepared, [reader(parser, most_calls) for parser in parsers])


async def chat_tokens(service: Service, tenant: str, body: ChatBody, size: int) -> list[int]:
    """Its prompt, which may be longer than the model's context."""
    settle_options(service, body)
    callable_tools(body, service.call_format)
    draft = await draft_chat(service, tenant, body, size, limits.MAX_CONTEXTS)
    return (await draft.lay_out(None))[0].tokens


def _thinking(service: Service, body: ChatBody, layout: Layout) -> Thinking | None:
    tags, last = service.thinking_tags, body.messages[-1].content
    if not (tags and body.continue_final_message):
        return Thinking.after(layout, tags, service.prompts.tokenizer)
    begun = last if isinstance(last, str) else "".join(part.text or "" for part in last or ())
    return (
        Thinking(tags, opened=True) if begun.rfind(tags.opener) > begun.rfind(tags.closer) else None
    )
