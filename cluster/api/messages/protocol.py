"""The JSON that callers of the Messages API send."""

from typing import Annotated, Any, Literal

from pydantic import Field

from affix.cluster.api import limits
from affix.cluster.api.bodies import SHAPE, Count, Loose, Name, TextOr, by_shape, by_type, tag
from affix.cluster.api.generation.options import CommonOptions, Effort, Stop


class TextBlock(Loose):
    type: Literal["text"]
    text: str
    span: bool = False


class DocumentSource(Loose):
    type: Literal["text", "content"]
    data: str | None = None
    content: TextOr[TextBlock] | None = None


class DocumentBlock(Loose):
    type: Literal["document"]
    source: DocumentSource
    title: str | None = None
    context: str | None = None
    span: bool = False


class SearchResultBlock(Loose):
    type: Literal["search_result"]
    source: str = ""
    title: str = ""
    content: TextOr[TextBlock]
    span: bool = False


class ImageSource(Loose):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class ImageBlock(Loose):
    type: Literal["image"]
    source: ImageSource
    span: bool = False


class UnreadableBlock(Loose):
    """In a tool's result: a PDF, an uploaded file or a reference to a tool."""

    type: Name
    tool_name: Name | None = None


_READABLE: dict[str | None, str] = {
    kind: kind for kind in ("text", "image", "document", "search_result")
}
_Readable = (
    Annotated[TextBlock, tag("text")]
    | Annotated[ImageBlock, tag("image")]
    | Annotated[DocumentBlock, tag("document")]
    | Annotated[SearchResultBlock, tag("search_result")]
)


def _result_shape(value: object) -> str:
    block = value if isinstance(value, dict) else {}
    kind, source = str(block.get("type")), block.get("source")
    unreadable = ("file",) if kind == "image" else ("base64", "url", "file")
    is_file = isinstance(source, dict) and source.get("type") in unreadable
    return SHAPE + ("unreadable" if is_file else _READABLE.get(kind, "unreadable"))


ResultBlock = Annotated[
    _Readable | Annotated[UnreadableBlock, tag("unreadable")], by_shape("a block", _result_shape)
]


class ToolUseBlock(Loose):
    type: Literal["tool_use"]
    id: Name
    name: Name
    input: dict[str, Any] = Field({})


class ToolResultBlock(Loose):
    type: Literal["tool_result"]
    tool_use_id: Name
    content: TextOr[ResultBlock] | None = None
    is_error: bool | None = None


class ThinkingBlock(Loose):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


_BLOCKS = _READABLE | {"tool_use": "use", "tool_result": "result"}
_BLOCKS |= {"thinking": "thought", "redacted_thinking": "thought"}
Block = Annotated[
    _Readable
    | Annotated[ToolUseBlock, tag("use")]
    | Annotated[ToolResultBlock, tag("result")]
    | Annotated[ThinkingBlock, tag("thought")],
    by_type("text, image, document, search_result, thinking and tool blocks", _BLOCKS),
]


class MessagesTurn(Loose):
    role: Literal["user", "assistant", "system"]
    content: TextOr[Block]


class MessagesTool(Loose):
    type: Name | None = Field(None, description="Any but `custom` is hosted, and is skipped.")
    name: Name = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class MessagesToolChoice(Loose):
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


class CountBody(CommonOptions):
    harmless = CommonOptions.harmless | {
        "betas",
        "cache_control",
        "context_management",
        "inference_geo",
        "speed",
        "max_tokens",
    }

    messages: list[MessagesTurn] = Field(
        min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True
    )
    system: TextOr[TextBlock] = ""
    stop_sequences: list[Stop] = Field([], max_length=limits.MAX_STOPS, fail_fast=True)
    tools: list[MessagesTool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: MessagesToolChoice = MessagesToolChoice(type="auto")
    thinking: ThinkingSwitch | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None


class MessagesBody(CountBody):
    max_tokens: Count = Field(
        description="Capped to the room that is left. 0 only warms the cache."
    )
