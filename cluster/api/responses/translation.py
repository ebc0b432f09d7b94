"""A Responses request as a conversation, with its tools as the functions that models know."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from affix.cluster.api.generation.conversation import Conversation, Turns
from affix.cluster.api.generation.options import ResponseFormat
from affix.cluster.api.responses import protocol
from affix.cluster.api.tools.prompting import Function, ToolChoice
from affix.engine.text.parts import Part

CUSTOM_ARGUMENT = "input"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string", "description": "The tool's raw input."}},
    "required": [CUSTOM_ARGUMENT],
}


class FlatTool(NamedTuple):
    namespace: str | None
    given: protocol.MemberTool
    preface: str | None = None
    """Its namespace's description, which only the first member repeats."""

    @property
    def name(self) -> str:
        return _joined(self.namespace, self.given.name)

    @property
    def hosted(self) -> bool:
        return self.given.type not in ("function", "custom")


def flat_tools(tools: Sequence[protocol.ResponsesTool]) -> Iterator[FlatTool]:
    for tool in tools:
        if tool.type != "namespace":
            yield FlatTool(tool.namespace, tool)
        else:
            for index, member in enumerate(tool.tools):
                yield FlatTool(tool.name, member, None if index else tool.description)


def conversation_of(
    body: protocol.ResponsesBody, items: Sequence[protocol.Item], response_id: str = ""
) -> Conversation:
    """`items` are the whole conversation, with no reference left in it."""
    turns = Turns()
    if body.instructions:
        turns.add("system", [[Part(body.instructions)]])
    for item in items:
        if isinstance(item, protocol.MessageItem):
            turns.add(item.role, _blocks(item.content))
        elif isinstance(item, protocol.CallItem):
            custom = item.type == "custom_tool_call"
            arguments = {CUSTOM_ARGUMENT: item.input} if custom else item.arguments
            turns.add_call(item.call_id, _joined(item.namespace, item.name), arguments)
        elif isinstance(item, protocol.ResultItem):
            turns.add_result(item.call_id, _blocks(item.output))
        elif isinstance(item, protocol.ReasoningItem):
            blocks = _blocks(item.content or item.summary or "")
            turns.add_reasoning("".join(part.text for [part] in blocks))
    shape = body.text.format
    response_format = shape and ResponseFormat.of(
        {"type": shape.type, "json_schema": {"schema": shape.json_schema}}
    )
    return Conversation(
        messages=turns.messages,
        options=body.options(response_format=response_format),
        max_tokens=body.max_output_tokens,
        tools=[_function(tool) for tool in flat_tools(body.tools) if not tool.hosted],
        tool_choice=_choice(body),
        reasoning_effort=body.reasoning.effort,
        verbosity=body.text.verbosity,
        response_id=response_id if body.store else "",
    )


def _joined(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _blocks(content: str | Sequence[protocol.TextPart]) -> list[list[Part]]:
    if isinstance(content, str):
        return [[Part(content)]]
    return [[Part(part.text or part.refusal, part.span)] for part in content]


def _function(tool: FlatTool) -> Function:
    given, about = tool.given, [tool.preface, tool.given.description]
    if grammar := (given.format or {}).get("definition"):
        about.append(f"`{CUSTOM_ARGUMENT}` must follow this grammar:\n{grammar}")
    parameters = _CUSTOM_PARAMETERS if given.type == "custom" else given.parameters
    return Function(tool.name, "\n\n".join(filter(None, about)), parameters, bool(given.strict))


def _choice(body: protocol.ResponsesBody) -> ToolChoice:
    choice, several = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, str):
        return ToolChoice([] if choice == "none" else None, choice == "required", several)
    if choice.type != "allowed_tools":
        return ToolChoice([_joined(choice.namespace, choice.name)], forced=True, several=False)
    names = [tool.name for tool in flat_tools(choice.tools) if not tool.hosted]
    return ToolChoice(names, choice.mode == "required", several)
