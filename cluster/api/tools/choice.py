"""Which of a request's tools the model is shown, and which it may or must call."""

from typing import Any, NamedTuple

from affix.cluster.api.errors import ApiError, quote
from affix.cluster.api.openai.protocol import AllowedTools, ChatBody, Function, NamedTool
from affix.cluster.api.tools.formats import CallFormat


class CallableTools(NamedTuple):
    functions: list[Function]
    forced: bool
    several: bool
    restricted: bool
    """The prompt offers more than these."""


def callable_tools(body: ChatBody, form: CallFormat | None) -> CallableTools:
    """Raises `ApiError` if the tools and the choice don't go together, or with the model."""
    in_history = any(message.tool_calls or message.role == "tool" for message in body.messages)
    if form is None and (body.tools or in_history):
        raise ApiError(
            "tools are not supported: this model's chat template ignores them, or writes calls in "
            "none of the formats of Hermes, Qwen, Llama 3, Granite and Mistral",
            param="tools" if body.tools else "messages",
            code="unsupported_parameter",
        )
    offered = {tool.function.name: tool.function for tool in body.tools}
    if len(offered) < len(body.tools):
        raise ApiError("two tools have the same name", param="tools")
    choice, several = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, NamedTool):
        names, forced, several = [choice.function.name], True, False
    elif isinstance(choice, AllowedTools):
        names = [*dict.fromkeys(tool.function.name for tool in choice.allowed_tools.tools)]
        forced = choice.allowed_tools.mode == "required"
    else:
        names, forced = [] if choice == "none" else [*offered], choice == "required"
    if forced and not names:
        raise ApiError("`tool_choice` 'required' needs `tools`", param="tool_choice")
    if unknown := [name for name in names if name not in offered]:
        message = f"`tool_choice` names {quote(unknown[0])}, which is not in `tools`"
        raise ApiError(message, param="tool_choice")
    return CallableTools(
        [offered[name] for name in names], forced, several, len(names) < len(offered)
    )


def offered_tools(body: ChatBody) -> list[dict[str, Any]] | None:
    """The tools as chat templates take them."""
    shown = {"name", "description", "parameters"}
    return [
        {"type": "function", "function": tool.function.model_dump(include=shown, exclude_none=True)}
        for tool in body.tools
    ] or None
