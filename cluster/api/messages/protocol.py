"""The JSON that callers of the Messages API send."""

from typing import Annotated, Any, Literal

from pydantic import Field

from affix.cluster.api import limits
from affix.cluster.api.conversation.typed import Loose, TextOr, by_type, tag
from affix.cluster.api.openai.protocol import CommonBody, Count, Effort, Name, Stop


class Text(Loose):
    type: Literal["text"]
    text: str


class Source(Loose):
    type: Literal["text", "content"]
    data: str | None = None
    content: TextOr[Text] | None = None


class Document(Loose):
    type: Literal["document"]
    source: Source
    title: str | None = None
    context: str | None = None


class SearchResult(Loose):
    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: TextOr[Text]


_READABLE: dict[str | None, str] = {kind: kind for kind in ("text", "document", "search_result")}
_Readable = (
    Annotated[Text, tag("text")]
    | Annotated[Document, tag("document")]
    | Annotated[SearchResult, tag("search_result")]
)
Readable = Annotated[_Readable, by_type("text, document and search_result blocks", _READABLE)]


class ToolUse(Loose):
    type: Literal["tool_use"]
    id: Name
    name: Name
    input: dict[str, Any] = Field({})


class ToolResult(Loose):
    type: Literal["tool_result"]
    tool_use_id: Name
    content: TextOr[Readable] | None = None
    is_error: bool | None = None


class Thought(Loose):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


_BLOCKS = _READABLE | {"tool_use": "use", "tool_result": "result"}
_BLOCKS |= {"thinking": "thought", "redacted_thinking": "thought"}
Block = Annotated[
    _Readable
    | Annotated[ToolUse, tag("use")]
    | Annotated[ToolResult, tag("result")]
    | Annotated[Thought, tag("thought")],
    by_type("text, document, search_result, thinking and tool blocks", _BLOCKS),
]


class Turn(Loose):
    role: Literal["user", "assistant", "system"]
    content: TextOr[Block]


class Tool(Loose):
    type: Name | None = Field(None, description="Any but `custom` is hosted, and is skipped.")
    name: Name = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class ToolChoice(Loose):
    type: Literal["auto", "any", "tool", "none"]
    name: Name = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingSwitch(Loose):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Loose):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Loose):
    format: OutputFormat | None = None
    effort: Effort | None = None


class CountBody(CommonBody):
    harmless = CommonBody.harmless | {
        "betas",
        "cache_control",
        "context_management",
        "inference_geo",
        "speed",
        "max_tokens",
    }

    messages: list[Turn] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    system: TextOr[Text] = ""
    stop_sequences: list[Stop] = Field([], max_length=limits.MAX_STOPS, fail_fast=True)
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingSwitch | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None


class MessagesBody(CountBody):
    max_tokens: Count = Field(
        description="Capped to the room that is left. 0 only warms the cache."
    )
