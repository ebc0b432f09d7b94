"""The one type that every dialect's request is translated to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from affix.cluster.api.generation.options import ContentPart, GenerationOptions
from affix.cluster.api.generation.output_parser import ReasoningUse
from affix.cluster.api.tools.prompting import Function, ToolChoice, past_call
from affix.engine.text.parts import Content, Document, Message, Part

_BETWEEN_BLOCKS = Part("\n\n")


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    messages: Sequence[Message]
    options: GenerationOptions
    max_tokens: int | None = None
    """Capped to the room that is left."""
    logprobs: int | None = None
    documents: Sequence[Document] = ()
    tools: Sequence[Function] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    reasoning: ReasoningUse = "apart"
    reasoning_effort: str | None = None
    verbosity: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    response_id: str = ""
    """Deleting that response drops this request's KV."""


@dataclass(frozen=True, slots=True, kw_only=True)
class SpanReference(Part):
    """Declared text, by its id or else as a collection's document, until it is looked up."""

    id: str | None
    document: tuple[str, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageReference(Part):
    """An image, until it is loaded. A tool's has a `text`, for models that read nothing else."""

    url: str = field(repr=False)
    place: str
    """Its path in the request."""

    @classmethod
    def of(cls, url: str, span: bool, place: str, from_tool: bool) -> "ImageReference":
        return cls(placeholder({"type": "image"}) * from_tool, span, url=url, place=place)


def content_of(
    written: str | Sequence[ContentPart] | None, place: str, from_tool: bool = False
) -> Content:
    def part(index: int, each: ContentPart) -> Part:
        if each.image_url:
            return ImageReference.of(each.image_url.url, each.span, f"{place}[{index}]", from_tool)
        if each.type == "text":
            return Part(each.text or "", each.span)
        return SpanReference(
            "", True, id=each.id, document=(each.collection or "", each.name or "")
        )

    if written is None or isinstance(written, str):
        return written or ""
    return [part(*each) for each in enumerate(written)]


def placeholder(block: object) -> str:
    """For what a tool returned that isn't text. Refused, it would come back in every later turn."""
    fields = block if isinstance(block, dict) else {}
    if fields.get("type") == "tool_reference":
        return f"[tool: {str(fields.get('tool_name'))[:128]}]"
    kind = str(fields.get("type"))[:32].removeprefix("input_").removesuffix("_url")
    return f"[{kind} omitted: this model can't read it]"


class Turns:
    """Builds messages from blocks, so that a conversation keeps its prefix as it grows.

    Neighbours of one role become one message, since many templates insist on alternation.
    """

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._parts: list[Part] = []
        self._extra: dict[str, Any] = {}

    def add(self, role: str, blocks: Iterable[Sequence[Part]]) -> None:
        last = self.messages[-1].role if self.messages else "system"
        if role in ("system", "developer"):
            # Moved to the top, it would change the prompt's start. After a tool's result, a user's
            # turn would have templates drop the reasoning of the loop so far.
            role = "user" if last == "assistant" else last
        self._go_on(role)
        for parts in blocks:
            if any(part.text or _is_image(part) for part in parts):
                apart = self._parts and not any(map(_is_image, (self._parts[-1], parts[0])))
                self._parts += [_BETWEEN_BLOCKS, *parts] if apart else parts

    def add_result(self, call_id: str, blocks: Iterable[Sequence[Part]]) -> None:
        self._begin("tool")
        self._extra["tool_call_id"] = call_id
        self.add("tool", blocks)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._go_on("assistant")
            self._extra |= reasoning_fields(self._extra.get("reasoning", "") + text)

    def add_call(self, id: str, name: str, arguments: str | dict[str, Any]) -> None:
        self._go_on("assistant")
        self._extra.setdefault("tool_calls", []).append(past_call(id, name, arguments))

    def _go_on(self, role: str) -> None:
        if not self.messages or self.messages[-1].role != role:
            self._begin(role)

    def _begin(self, role: str) -> None:
        self._parts, self._extra = [], {}
        self.messages.append(Message(role, self._parts, self._extra))


def _is_image(part: Part) -> bool:
    return isinstance(part, ImageReference)


def reasoning_fields(text: str | None) -> dict[str, Any]:
    """Under both names that templates and clients know."""
    return {"reasoning": text, "reasoning_content": text} if text else {}
