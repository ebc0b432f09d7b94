"""A Responses request as a chat."""

from collections.abc import Sequence

from affix.cluster.api.conversation.turns import Turns, text_part
from affix.cluster.api.openai.protocol import ChatBody
from affix.cluster.api.openai.reports import Json
from affix.cluster.api.responses import protocol


def as_chat(body: protocol.ResponsesBody, items: Sequence[protocol.Item]) -> ChatBody:
    """`items` are the whole conversation, with no reference left in it."""
    turns = Turns()
    if body.instructions:
        turns.add("system", [[text_part(body.instructions)]])
    for item in items:
        if isinstance(item, protocol.MessageItem):
            turns.add(item.role, _blocks(item.content))
        elif isinstance(item, protocol.CallItem):
            turns.add_call(item.call_id, item.name, item.arguments)
        elif isinstance(item, protocol.ResultItem):
            turns.add_result(item.call_id, _blocks(item.output))
        elif isinstance(item, protocol.ReasoningItem):
            blocks = _blocks(item.content or item.summary or "")
            turns.add_reasoning("".join(part["text"] for [part] in blocks))
    chat: Json = {
        "messages": turns.messages,
        "tools": _functions(body.tools, "name", "description", "parameters", "strict"),
        "tool_choice": _choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.effort,
        "verbosity": body.text.verbosity,
    }
    if shape := body.text.format:
        chat["response_format"] = {"type": shape.type, "json_schema": {"schema": shape.json_schema}}
    return ChatBody.of(body.common_fields() | chat)


def skipped_tools(body: protocol.ResponsesBody) -> list[str]:
    return [tool.type for tool in body.tools if tool.type != "function"]


def _blocks(content: str | Sequence[protocol.TextPart]) -> list[list[Json]]:
    if isinstance(content, str):
        return [[text_part(content)]]
    return [[text_part(part.text or part.refusal, part.span)] for part in content]


def _functions(tools: Sequence[protocol.FunctionTool], *fields: str) -> list[Json]:
    own = (tool for tool in tools if tool.type == "function")
    return [{"type": "function", "function": tool.model_dump(include=set(fields))} for tool in own]


def _choice(choice: str | protocol.ChosenTools) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.type == "function":
        return {"type": "function", "function": {"name": choice.name}}
    allowed = {"mode": choice.mode, "tools": _functions(choice.tools, "name")}
    return {"type": "allowed_tools", "allowed_tools": allowed}
