"""A Messages request as a chat. `cache_control` needs nothing: every prefix is cached."""

from collections.abc import Sequence
from typing import Any

from affix.cluster.api.conversation.turns import Turns, text_part
from affix.cluster.api.messages import protocol
from affix.cluster.api.openai.protocol import ChatBody
from affix.cluster.api.openai.reports import Json
from affix.engine.text.parts import document_parts

# A coding agent opens its system prompt with this line, and changes it with each request.
_CHANGING_HEADER = "x-anthropic-billing-header:"
_OWN_TOOLS = (None, "custom")


def as_chat(body: protocol.CountBody) -> ChatBody:
    turns, choice = Turns(), body.tool_choice
    if system := [text for text in map(_without_header, _texts(body.system)) if text]:
        turns.add("system", ([text_part(text)] for text in system))
    for turn in body.messages:
        _add_turn(turns, turn)
    last = turns.messages[-1] if turns.messages else {}
    chat: Json = {
        "messages": turns.messages,
        "continue_final_message": last.get("role") == "assistant" and "tool_calls" not in last,
        "stop": body.stop_sequences,
        "tools": [_function(tool) for tool in body.tools if tool.type in _OWN_TOOLS],
        "tool_choice": {
            "any": "required",
            "tool": {"type": "function", "function": {"name": choice.name}},
        }.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "reasoning_effort": _effort(body),
    }
    if shape := body.output_config.format or body.output_format:
        chat["response_format"] = {
            "type": "json_schema",
            "json_schema": {"schema": shape.json_schema},
        }
    return ChatBody.of(body.common_fields() | chat)


def skipped_tools(body: protocol.CountBody) -> list[str]:
    return [str(tool.type) for tool in body.tools if tool.type not in _OWN_TOOLS]


def _add_turn(turns: Turns, turn: protocol.Turn) -> None:
    if isinstance(turn.content, str):
        return turns.add(turn.role, [[text_part(turn.content)]])
    for block in turn.content:
        if isinstance(block, protocol.Thought):
            turns.add_reasoning(block.thinking)
        elif isinstance(block, protocol.ToolUse):
            turns.add_call(block.id, block.name, block.input)
        elif isinstance(block, protocol.ToolResult):
            result = block.content or ""
            blocks = [[text_part(result)]] if isinstance(result, str) else [*map(_parts, result)]
            turns.add_result(
                block.tool_use_id, [[text_part("Error:" if block.is_error else "")], *blocks]
            )
        else:
            turns.add(turn.role, [_parts(block)])


def _parts(block: protocol.Text | protocol.Document | protocol.SearchResult) -> list[Json]:
    """A document's text is a span, and what is said about it comes before."""
    if isinstance(block, protocol.Text):
        return [text_part(block.text)]
    if isinstance(block, protocol.Document):
        about, content = (block.title, block.context), block.source.data or block.source.content
    else:
        about, content = (block.title, block.source), block.content
    heading = "".join(f"{line}\n" for line in about if line)
    body = document_parts("\n\n".join(_texts(content or "")), matcher=None)
    return [text_part(heading), *(text_part(part.text, part.span) for part in body)]


def _texts(content: str | Sequence[protocol.Text]) -> list[str]:
    return [content] if isinstance(content, str) else [block.text for block in content]


def _without_header(text: str) -> str:
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_CHANGING_HEADER) else text


def _function(tool: protocol.Tool) -> Json:
    fields: dict[str, Any] = tool.model_dump(include={"name", "description", "strict"})
    return {"type": "function", "function": fields | {"parameters": tool.input_schema}}


def _effort(body: protocol.CountBody) -> str | None:
    if body.thinking is None:
        return body.output_config.effort
    return "none" if body.thinking.type == "disabled" else body.output_config.effort or "medium"
