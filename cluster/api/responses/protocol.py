"""The JSON that callers of the Responses API send, and that as a conversation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple, get_args

from pydantic import BeforeValidator, Field

from affix.cluster.api import limits
from affix.cluster.api.bodies import Json, Loose, Name, Positive, TextOr, by_type, tag
from affix.cluster.api.generation.conversation import (
    Conversation,
    ImageReference,
    Turns,
    placeholder,
)
from affix.cluster.api.generation.options import CommonOptions, Effort, ResponseFormat, Verbosity
from affix.cluster.api.tools.prompting import Function, ToolChoice
from affix.engine.text.parts import Part

_TextType = Literal[
    "input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"
]


class TextPart(Loose):
    type: _TextType
    text: str = ""
    refusal: str = ""
    span: bool = False


class ImagePart(Loose):
    type: Literal["input_image"]
    image_url: str = Field(description="A data URL, or an address on one of `--image-hosts`.")
    span: bool = False


_PARTS: dict[str | None, str] = {"input_image": "image"}
InputPart = Annotated[
    Annotated[TextPart, tag("text")] | Annotated[ImagePart, tag("image")],
    by_type("text and images", _PARTS, "text"),
]


class MessageItem(Loose):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: TextOr[InputPart]


class CallItem(Loose):
    type: Literal["function_call", "custom_tool_call"]
    call_id: Name
    namespace: Name | None = None
    name: Name
    arguments: str = "{}"
    input: str = Field("", description="A custom tool's, in place of `arguments`.")


def _as_text(part: object) -> object:
    readable = not isinstance(part, dict) or part.get("type") in (None, *get_args(_TextType))
    if isinstance(part, dict) and part.get("type") == "input_image":
        readable = bool(part.get("image_url"))
    return part if readable else {"type": "input_text", "text": placeholder(part)}


class ResultItem(Loose):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Name
    output: TextOr[Annotated[InputPart, BeforeValidator(_as_text)]]


class ReasoningItem(Loose):
    type: Literal["reasoning"]
    content: TextOr[TextPart] | None = None
    summary: TextOr[TextPart] | None = None


class Reference(Loose):
    type: Literal["item_reference"]
    id: Name


_ITEMS: dict[str | None, str] = {
    None: "message",
    "message": "message",
    "function_call": "call",
    "function_call_output": "result",
    "custom_tool_call": "call",
    "custom_tool_call_output": "result",
    "reasoning": "reasoning",
    "item_reference": "reference",
}
Item = Annotated[
    Annotated[MessageItem, tag("message")]
    | Annotated[CallItem, tag("call")]
    | Annotated[ResultItem, tag("result")]
    | Annotated[ReasoningItem, tag("reasoning")]
    | Annotated[Reference, tag("reference")],
    by_type("messages, reasoning, tool calls, their outputs and references", _ITEMS),
]


class MemberTool(Loose):
    type: Name = Field(description="Any but `function`, `custom` and `namespace` is skipped.")
    name: Name = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = Field(None, description="A custom tool's. It is shown, not enforced.")


class ResponsesTool(MemberTool):
    tools: list[MemberTool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    namespace: Name | None = Field(None, description="In `tool_choice`: the one that it is in.")


class ChosenTools(Loose):
    type: Literal["function", "custom", "allowed_tools"]
    namespace: Name | None = None
    name: Name = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[ResponsesTool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)


class TextFormat(Loose):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Name | None = None
    json_schema: Json | None = Field(None, alias="schema")


class TextOptions(Loose):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(Loose):
    effort: Effort | None = None


class ResponsesBody(CommonOptions):
    harmless = (CommonOptions.harmless - {"metadata"}) | {
        "client_metadata",
        "include",
        "max_tool_calls",
        "stream_options",
        "truncation",
    }
    neutral: ClassVar[Mapping[str, object]] = {
        "background": False,
        "conversation": None,
        "prompt": None,
        "top_logprobs": 0,
    }

    input: TextOr[Item] = ""
    instructions: str | None = None
    max_output_tokens: Positive | None = Field(None, description="Capped to the room that is left.")
    tools: list[ResponsesTool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    previous_response_id: Name | None = None
    metadata: dict[str, str | float | bool | None] = Field({})


CUSTOM_ARGUMENT = "input"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string", "description": "The tool's raw input."}},
    "required": [CUSTOM_ARGUMENT],
}


class FlatTool(NamedTuple):
    namespace: str | None
    given: MemberTool
    preface: str | None = None
    """Its namespace's description, which only the first member repeats."""

    @property
    def name(self) -> str:
        return _joined(self.namespace, self.given.name)

    @property
    def hosted(self) -> bool:
        return self.given.type not in ("function", "custom")


def flat_tools(tools: Sequence[ResponsesTool]) -> Iterator[FlatTool]:
    for tool in tools:
        if tool.type != "namespace":
            yield FlatTool(tool.namespace, tool)
        else:
            for index, member in enumerate(tool.tools):
                yield FlatTool(tool.name, member, None if index else tool.description)


def conversation_of(
    body: ResponsesBody, items: Sequence[Item], response_id: str = ""
) -> Conversation:
    """`items` are the whole conversation, with no reference left in it."""
    turns = Turns()
    if body.instructions:
        turns.add("system", [[Part(body.instructions)]])
    own = () if isinstance(body.input, str) else body.input
    places = {id(item): f"input[{index}]" for index, item in enumerate(own)}
    for item in items:
        place = places.get(id(item), "previous_response_id.input")
        if isinstance(item, MessageItem):
            turns.add(item.role, _blocks(item.content, f"{place}.content"))
        elif isinstance(item, CallItem):
            custom = item.type == "custom_tool_call"
            arguments = {CUSTOM_ARGUMENT: item.input} if custom else item.arguments
            turns.add_call(item.call_id, _joined(item.namespace, item.name), arguments)
        elif isinstance(item, ResultItem):
            turns.add_result(item.call_id, _blocks(item.output, f"{place}.output", True))
        elif isinstance(item, ReasoningItem):
            blocks = _blocks(item.content or item.summary or "", place)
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


def _blocks(
    content: str | Sequence[TextPart | ImagePart], place: str, from_tool: bool = False
) -> list[list[Part]]:
    if isinstance(content, str):
        return [[Part(content)]]
    return [
        [ImageReference.of(part.image_url, part.span, f"{place}[{index}]", from_tool)]
        if isinstance(part, ImagePart)
        else [Part(part.text or part.refusal, part.span)]
        for index, part in enumerate(content)
    ]


def _function(tool: FlatTool) -> Function:
    given, about = tool.given, [tool.preface, tool.given.description]
    if grammar := (given.format or {}).get("definition"):
        about.append(f"`{CUSTOM_ARGUMENT}` must follow this grammar:\n{grammar}")
    parameters = _CUSTOM_PARAMETERS if given.type == "custom" else given.parameters
    return Function(tool.name, "\n\n".join(filter(None, about)), parameters, bool(given.strict))


def _choice(body: ResponsesBody) -> ToolChoice:
    choice, several = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, str):
        return ToolChoice([] if choice == "none" else None, choice == "required", several)
    if choice.type != "allowed_tools":
        return ToolChoice([_joined(choice.namespace, choice.name)], forced=True, several=False)
    names = [tool.name for tool in flat_tools(choice.tools) if not tool.hosted]
    return ToolChoice(names, choice.mode == "required", several)
