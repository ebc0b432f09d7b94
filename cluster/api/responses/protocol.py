"""The JSON that callers of the Responses API send."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, get_args

from pydantic import BeforeValidator, Field

from affix.cluster.api import limits
from affix.cluster.api.bodies import Json, Loose, Name, Positive, TextOr, by_type, tag
from affix.cluster.api.generation.conversation import placeholder
from affix.cluster.api.generation.options import CommonOptions, Effort, Verbosity

_TextType = Literal[
    "input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"
]


class TextPart(Loose):
    type: _TextType
    text: str = ""
    refusal: str = ""
    span: bool = False


class MessageItem(Loose):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: TextOr[TextPart]


class CallItem(Loose):
    type: Literal["function_call", "custom_tool_call"]
    call_id: Name
    namespace: Name | None = None
    name: Name
    arguments: str = "{}"
    input: str = Field("", description="A custom tool's, in place of `arguments`.")


def _as_text(part: object) -> object:
    readable = not isinstance(part, dict) or part.get("type") in (None, *get_args(_TextType))
    return part if readable else {"type": "input_text", "text": placeholder(part)}


class ResultItem(Loose):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Name
    output: TextOr[Annotated[TextPart, BeforeValidator(_as_text)]]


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
