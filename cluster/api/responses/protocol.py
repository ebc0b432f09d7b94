"""The JSON that callers of the Responses API send."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from affix.cluster.api import limits
from affix.cluster.api.conversation.typed import Loose, TextOr, by_type, tag
from affix.cluster.api.openai.protocol import CommonBody, Effort, Name, Positive


class TextPart(Loose):
    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    text: str = ""
    refusal: str = ""
    span: bool = False


class MessageItem(Loose):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: TextOr[TextPart]


class CallItem(Loose):
    type: Literal["function_call"]
    call_id: Name
    name: Name
    arguments: str = "{}"


class ResultItem(Loose):
    type: Literal["function_call_output"]
    call_id: Name
    output: TextOr[TextPart]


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
    "reasoning": "reasoning",
    "item_reference": "reference",
}
Item = Annotated[
    Annotated[MessageItem, tag("message")]
    | Annotated[CallItem, tag("call")]
    | Annotated[ResultItem, tag("result")]
    | Annotated[ReasoningItem, tag("reasoning")]
    | Annotated[Reference, tag("reference")],
    by_type("messages, reasoning, function calls, their outputs and references", _ITEMS),
]


class FunctionTool(Loose):
    type: Name = Field(description="Any but `function` is hosted, and is skipped.")
    name: Name = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChosenTools(Loose):
    type: Literal["function", "allowed_tools"]
    name: Name = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)


class TextFormat(Loose):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Name | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class TextOptions(Loose):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningOptions(Loose):
    effort: Effort | None = None


class ResponsesBody(CommonBody):
    harmless = (CommonBody.harmless - {"metadata"}) | {
        "client_metadata",
        "include",
        "max_tool_calls",
        "stream_options",
        "truncation",
    }
    neutral: ClassVar[Mapping[str, object]] = {"background": False, "top_logprobs": 0}

    input: TextOr[Item] = ""
    instructions: str | None = None
    max_output_tokens: Positive | None = Field(None, description="Capped to the room that is left.")
    tools: list[FunctionTool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    store: bool = True
    previous_response_id: Name | None = None
    metadata: dict[str, str | float | bool | None] = Field({})
