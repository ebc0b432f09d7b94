"""The chat route: its JSON, and that as a conversation."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict, Field, model_validator
from starlette.responses import Response

from affix.cluster.api import limits
from affix.cluster.api.bodies import SHAPE, Body, Json, Name, Positive, by_shape, tag
from affix.cluster.api.generation.conversation import (
    Conversation,
    content_of,
    placeholder,
    reasoning_fields,
)
from affix.cluster.api.generation.options import (
    Effort,
    GenerationOptions,
    TopCount,
    Verbosity,
    WrittenContent,
    prompt_shape,
)
from affix.cluster.api.generation.output_parser import ReasoningUse
from affix.cluster.api.generation.preprocessor import Preprocessor
from affix.cluster.api.generation.reply import Reply
from affix.cluster.api.middleware import context_of
from affix.cluster.api.openai.writer import ChatWriter
from affix.cluster.api.openapi import json_body
from affix.cluster.api.service import service_of
from affix.cluster.api.tools.prompting import Function, ToolChoice, past_call
from affix.engine.text.parts import Document, Message, document_parts

router = APIRouter(tags=["generation"])


class FunctionCall(Body):
    harmless = frozenset({"parsed_arguments"})

    name: Name
    arguments: str | Json = "{}"


class ChatToolCall(Body):
    harmless = frozenset({"index", "provider_specific_fields", "cache_control"})

    id: Name | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class ChatMessage(Body):
    harmless = frozenset(
        {"annotations", "parsed", "cache_control", "provider_specific_fields", "id", "status"}
        # Other spellings of reasoning, which clients send beside the one that they were given.
        | {"thinking_blocks", "reasoning_details", "reasoning_items"}
    )
    neutral: ClassVar[Mapping[str, object]] = {"images": []}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: WrittenContent | None = None
    name: Name | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_call_id: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _results_as_text(cls, data: Any) -> Any:
        def as_text(part: Any) -> Any:
            kind = part.get("type") if isinstance(part, dict) else None
            readable = kind in ("text", "span", "image_url", None)
            return part if readable else {"type": "text", "text": placeholder(part)}

        parts = data.get("content") if isinstance(data, dict) and data.get("role") == "tool" else ""
        return data | {"content": [*map(as_text, parts)]} if isinstance(parts, list) else data

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs `content`")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant message can have `tool_calls`")
        return self


class ChatDocument(BaseModel):
    """Any other field, such as `title`, goes to the chat template."""

    model_config = ConfigDict(extra="allow")

    text: str
    span: bool | None = None


class ChatFunction(Body):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class ChatTool(Body):
    harmless = frozenset({"cache_control"})

    type: Literal["function"]
    function: ChatFunction


class AllowedList(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: list[ChatTool] = Field(max_length=limits.MAX_TOOLS, fail_fast=True)


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedList


def _choice_shape(value: object) -> str:
    allows = isinstance(value, dict) and value.get("type") == "allowed_tools"
    return SHAPE + "allowed" if allows else prompt_shape(value)


class ChatBody(GenerationOptions):
    messages: list[ChatMessage] = Field(
        min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True
    )
    documents: list[ChatDocument] = Field([], max_length=limits.MAX_SPANS, fail_fast=True)
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[ChatTool] = Field([], max_length=limits.MAX_TOOLS, fail_fast=True)
    tool_choice: Annotated[
        Annotated[Literal["none", "auto", "required"], tag("text")]
        | Annotated[ChatTool, tag("other")]
        | Annotated[AllowedTools, tag("allowed")],
        by_shape("'none', 'auto', 'required' or a function", _choice_shape),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    verbosity: Verbosity | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs: true`")
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("`add_generation_prompt` and `continue_final_message` conflict")
        return self


@router.post("/v1/chat/completions", openapi_extra=json_body(ChatBody))
async def create_chat_completion(http: Request) -> Response:
    service, context = service_of(http), context_of(http)
    body, size = await service.read(http, ChatBody)
    reasoning: ReasoningUse = "apart" if service.options.reasoning_parser else "in content"
    chat = await service.compute(size, partial(conversation_of, body, reasoning))
    generation = await Preprocessor(service, context, body, size).chat(chat)
    return Reply(ChatWriter(service, context, generation))


def conversation_of(body: ChatBody, reasoning: ReasoningUse = "apart") -> Conversation:
    return Conversation(
        messages=[_message(*each) for each in enumerate(body.messages)],
        options=body,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        documents=[
            Document(document_parts(d.text, None) if d.span else d.text, d.model_extra or {})
            for d in body.documents
        ],
        tools=[Function(**dict(tool.function)) for tool in body.tools],
        tool_choice=_choice(body),
        reasoning=reasoning if body.include_reasoning else "dropped",
        reasoning_effort=body.reasoning_effort,
        verbosity=body.verbosity,
        add_generation_prompt=body.add_generation_prompt is not False,
        continue_final_message=body.continue_final_message,
    )


def _message(index: int, given: ChatMessage) -> Message:
    calls = [past_call(c.id, c.function.name, c.function.arguments) for c in given.tool_calls]
    fields = {"name": given.name, "tool_call_id": given.tool_call_id, "tool_calls": calls}
    extra = {name: value for name, value in fields.items() if value}
    extra |= reasoning_fields(given.reasoning or given.reasoning_content)
    written, place = given.content or given.refusal, f"messages[{index}].content"
    return Message(given.role, content_of(written, place, given.role == "tool"), extra)


def _choice(body: ChatBody) -> ToolChoice:
    choice, several = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, ChatTool):
        return ToolChoice([choice.function.name], forced=True, several=False)
    if isinstance(choice, AllowedTools):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return ToolChoice(names, choice.allowed_tools.mode == "required", several)
    return ToolChoice([] if choice == "none" else None, choice == "required", several)
