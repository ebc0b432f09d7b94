"""Chat messages from another dialect's turns, built so that a conversation keeps its prefix."""

from collections.abc import Iterable
from typing import Any

from affix.cluster.api.openai.reports import Json

_BETWEEN_BLOCKS = "\n\n"


def text_part(text: str, span: bool = False) -> Json:
    return {"type": "text", "text": text, "span": span}


class Turns:
    """Neighbours of one role become one message, since many templates insist on alternation."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def add(self, role: str, blocks: Iterable[list[Json]]) -> None:
        """Each block is some parts."""
        last = self.messages[-1]["role"] if self.messages else "system"
        if role in ("system", "developer"):
            # Moved to the top, it would change the prompt's start. After a tool's result, a user's
            # turn would have templates drop the reasoning of the loop so far.
            role = "user" if last == "assistant" else last
        _extend(self._open(role), blocks)

    def add_result(self, call_id: str, blocks: Iterable[list[Json]]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": []})
        _extend(self.messages[-1], blocks)

    def add_reasoning(self, text: str) -> None:
        if text:
            message = self._open("assistant")
            message["reasoning"] = message.get("reasoning", "") + text

    def add_call(self, id: str, name: str, arguments: Any) -> None:
        call = {"id": id, "function": {"name": name, "arguments": arguments}}
        self._open("assistant").setdefault("tool_calls", []).append(call)

    def _open(self, role: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]


def _extend(message: Json, blocks: Iterable[list[Json]]) -> None:
    for parts in blocks:
        if any(part["text"] for part in parts):
            message["content"] += (
                [text_part(_BETWEEN_BLOCKS), *parts] if message["content"] else parts
            )
