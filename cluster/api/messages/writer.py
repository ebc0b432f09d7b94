"""An answer as the Messages API words it."""

import secrets
from collections.abc import Iterator
from contextlib import suppress

from pydantic_core import from_json, to_json

from affix.cluster.api.conversation.blocks import Block, Blocks, Change
from affix.cluster.api.conversation.events import AnswerReader
from affix.cluster.api.conversation.reply import named_event
from affix.cluster.api.conversation.tally import Tally
from affix.cluster.api.errors import ApiError
from affix.cluster.api.openai.reports import Json
from affix.engine.requests.outputs import Output

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
# Some clients drop a thinking block that has none. Ours are neither signed nor checked.
_SIGNATURE = "unsigned"


class MessageWriter:
    def __init__(
        self, tally: Tally, reader: AnswerReader, model: str, skipped: list[str], warms: bool
    ) -> None:
        """A request that only `warms` the cache generates one token, which isn't shown."""
        self.tally = tally
        self._reader, self._blocks = reader, Blocks(reader)
        self._skipped, self._warms = skipped, warms
        id = f"msg_{secrets.token_hex(12)}"
        self._envelope = {"id": id, "type": "message", "role": "assistant", "model": model}
        self._begun = False

    async def whole(self, outputs: list[Output]) -> bytes:
        [output] = outputs
        content = [_content(block) for change, block in self._changes(output) if change == "close"]
        return to_json(
            self._envelope | {"content": content, **self._stop(output), **self._totals()}
        )

    async def events(self, outputs: list[Output]) -> bytes:
        return b"".join(named_event(each) for output in outputs for each in self._events(output))

    def ending(self, error: ApiError | None) -> bytes:
        return named_event(error.anthropic_body) if error else b""

    def _changes(self, output: Output) -> Iterator[tuple[Change, Block]]:
        return iter(()) if self._warms else self._blocks.changes(output)

    def _events(self, output: Output) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            usage = self._totals()["usage"] | {"output_tokens": 0}
            empty = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
            yield {"type": "message_start", "message": self._envelope | empty}
        for change, block in self._changes(output):
            growing = {"type": "content_block_delta", "index": block.index}
            if change == "open":
                yield growing | {"type": "content_block_start", "content_block": _content(block)}
            elif change == "grow":
                kind, field = _DELTAS[block.kind]
                yield growing | {"delta": {"type": kind, field: block.pieces[-1]}}
            else:
                if block.kind == "reasoning":
                    yield growing | {"delta": {"type": "signature_delta", "signature": _SIGNATURE}}
                yield growing | {"type": "content_block_stop"}
        if output.finish_reason:
            yield {"type": "message_delta", "delta": self._stop(output), **self._totals()}
            yield {"type": "message_stop"}

    def _stop(self, output: Output) -> Json:
        if self._warms or output.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        reason = "tool_use" if self._reader.called else "end_turn"
        reason = "stop_sequence" if output.stop_string else reason
        return {"stop_reason": reason, "stop_sequence": output.stop_string}

    def _totals(self) -> Json:
        """Writing to the cache costs nothing more, so it is counted as plain input."""
        tally = self.tally
        usage = {
            "input_tokens": tally.prompt_tokens - tally.cached_tokens,
            "cache_read_input_tokens": tally.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": 0 if self._warms else tally.generated,
        }
        return {"usage": usage, "affix": tally.reuse() | {"skipped_tools": self._skipped}}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": block.text and _SIGNATURE}
    arguments = {"unparsed": block.text}
    with suppress(ValueError):
        parsed = from_json(block.text or "{}", allow_partial=True, allow_inf_nan=False)
        arguments = parsed if isinstance(parsed, dict) else arguments
    return {
        "type": "tool_use",
        "id": f"toolu_{block.token}",
        "name": block.name,
        "input": arguments,
    }
