"""The Messages routes, and their requests as conversations."""

from collections.abc import Sequence
from functools import partial

from fastapi import APIRouter, Request
from starlette.responses import Response

from affix.cluster.api.bodies import Json
from affix.cluster.api.generation.conversation import (
    Conversation,
    ImageReference,
    Turns,
    placeholder,
)
from affix.cluster.api.generation.options import ResponseFormat
from affix.cluster.api.generation.preprocessor import Preprocessor
from affix.cluster.api.generation.reply import Reply
from affix.cluster.api.messages import protocol
from affix.cluster.api.messages.protocol import CountBody, MessagesBody
from affix.cluster.api.messages.writer import MessageWriter
from affix.cluster.api.middleware import context_of
from affix.cluster.api.openapi import json_body
from affix.cluster.api.service import service_of
from affix.cluster.api.tools.prompting import Function, ToolChoice
from affix.engine.text.parts import Part, document_parts

router = APIRouter(tags=["messages"])

# A coding agent opens its system prompt with this line, and changes it with each request.
_CHANGING_HEADER = "x-anthropic-billing-header:"
_OWN_TOOLS = (None, "custom")


@router.post("/v1/messages", openapi_extra=json_body(MessagesBody))
async def create_message(http: Request) -> Response:
    service, context = service_of(http), context_of(http)
    body, size = await service.read(http, MessagesBody)
    chat = await service.compute(size, partial(_conversation, body, max(1, body.max_tokens)))
    generation = await Preprocessor(service, context, chat.options, size).chat(chat)
    skipped = [str(tool.type) for tool in body.tools if tool.type not in _OWN_TOOLS]
    return Reply(MessageWriter(service, context, generation, skipped, warms=not body.max_tokens))


@router.post("/v1/messages/count_tokens", openapi_extra=json_body(CountBody))
async def count_tokens(http: Request) -> Json:
    service = service_of(http)
    body, size = await service.read(http, CountBody)
    chat = await service.compute(size, partial(_conversation, body, None))
    tokens = await Preprocessor(service, context_of(http), chat.options, size).tokens(chat)
    return {"input_tokens": len(tokens)} | ({"affix": body.notes} if body.notes else {})


def _conversation(body: CountBody, max_tokens: int | None) -> Conversation:
    """`cache_control` needs nothing: every prefix is cached."""
    turns, choice = Turns(), body.tool_choice
    system = [[Part(_without_header(part.text), part.span)] for part in _texts(body.system)]
    if any(part.text for [part] in system):
        turns.add("system", system)
    for index, turn in enumerate(body.messages):
        _add_turn(turns, turn, f"messages[{index}]")
    last = turns.messages[-1] if turns.messages else None
    shape = body.output_config.format or body.output_format
    response_format = shape and ResponseFormat.of(
        {"type": "json_schema", "json_schema": {"schema": shape.json_schema}}
    )
    return Conversation(
        messages=turns.messages,
        options=body.options(stop=body.stop_sequences, response_format=response_format),
        max_tokens=max_tokens,
        tools=[
            Function(tool.name, tool.description, tool.input_schema, bool(tool.strict))
            for tool in body.tools
            if tool.type in _OWN_TOOLS
        ],
        tool_choice=ToolChoice(
            {"tool": [choice.name], "none": []}.get(choice.type),
            forced=choice.type in ("any", "tool"),
            several=choice.type != "tool" and not choice.disable_parallel_tool_use,
        ),
        reasoning_effort=_effort(body),
        continue_final_message=bool(
            last and last.role == "assistant" and "tool_calls" not in last.extra
        ),
    )


def _add_turn(turns: Turns, turn: protocol.MessagesTurn, at: str) -> None:
    if isinstance(turn.content, str):
        return turns.add(turn.role, [[Part(turn.content)]])
    for index, block in enumerate(turn.content):
        place = f"{at}.content[{index}]"
        if isinstance(block, protocol.ThinkingBlock):
            turns.add_reasoning(block.thinking)
        elif isinstance(block, protocol.ToolUseBlock):
            turns.add_call(block.id, block.name, block.input)
        elif isinstance(block, protocol.ToolResultBlock):
            result = block.content or ""
            if isinstance(result, str):
                blocks = [[Part(result)]]
            else:
                blocks = [_parts(b, f"{place}.content[{n}]", True) for n, b in enumerate(result)]
            turns.add_result(block.tool_use_id, [[Part("Error:" * bool(block.is_error))], *blocks])
        else:
            turns.add(turn.role, [_parts(block, place, False)])


def _parts(block: protocol.ResultBlock, place: str, from_tool: bool) -> list[Part]:
    """What is said about a document comes before its text."""
    if isinstance(block, protocol.TextBlock):
        return [Part(block.text, block.span)]
    if isinstance(block, protocol.ImageBlock):
        source = block.source
        url = source.url if source.type == "url" else f"data:;base64,{source.data}"
        return [ImageReference.of(url, block.span, place, from_tool)]
    if isinstance(block, protocol.UnreadableBlock):
        return [Part(placeholder(block.model_dump()))]
    if isinstance(block, protocol.DocumentBlock):
        about, content = (block.title, block.context), block.source.data or block.source.content
    else:
        about, content = (block.title, block.source), block.content
    parts = [part for each in _texts(content or "") for part in (Part("\n\n"), each)][1:]
    if block.span:
        parts = document_parts("".join(part.text for part in parts), None)
    return [Part("".join(f"{line}\n" for line in about if line)), *parts]


def _texts(content: str | Sequence[protocol.TextBlock]) -> list[Part]:
    return [Part(content)] if isinstance(content, str) else [Part(b.text, b.span) for b in content]


def _without_header(text: str) -> str:
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_CHANGING_HEADER) else text


def _effort(body: CountBody) -> str | None:
    if body.thinking is None:
        return body.output_config.effort
    return "none" if body.thinking.type == "disabled" else body.output_config.effort or "medium"
