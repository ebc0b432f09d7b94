"""An answer as the Messages API words it."""

import secrets
from collections.abc import Iterator

from pydantic_core import to_json

from affix.cluster.api.bodies import Json
from affix.cluster.api.errors import ApiError
from affix.cluster.api.generation.output_parser import Change, OutputBlock, OutputBlocks
from affix.cluster.api.generation.preprocessor import Generation
from affix.cluster.api.generation.reply import Writer, named_event
from affix.cluster.api.middleware import RequestContext
from affix.cluster.api.service import Service
from affix.cluster.api.tools.prompting import parsed_arguments
from affix.engine.requests.outputs import Output

_DELTAS = {"text": ("text_delta", "text"), "reasoning": ("thinking_delta", "thinking")}
# Some clients drop a thinking block that has none. Ours are neither signed nor checked.
_SIGNATURE = "unsigned"


class MessageWriter(Writer):
    def __init__(
        self,
        service: Service,
        context: RequestContext,
        generation: Generation,
        skipped: list[str],
        warms: bool,
    ) -> None:
        """A request that only `warms` the cache generates one token, which isn't shown."""
        super().__init__(service, context, generation)
        [self._parser] = generation.parsers
        self._blocks = OutputBlocks(self._parser)
        self._skipped, self._warms = skipped, warms
        id, model = (
            f"msg_{secrets.token_hex(12)}",
            generation.options.model or service.options.model_name,
        )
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

    def keep_alive(self) -> bytes:
        return named_event({"type": "ping"})

    def ending(self, error: ApiError | None) -> bytes:
        return named_event(error.anthropic_body) if error else b""

    def _changes(self, output: Output) -> Iterator[tuple[Change, OutputBlock]]:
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
            elif block.kind == "call":
                # Only once it is whole: clients read broken JSON as a shorter input that is valid.
                if change == "close":
                    whole = to_json(_content(block)["input"]).decode()
                    yield growing | {"delta": {"type": "input_json_delta", "partial_json": whole}}
                    yield growing | {"type": "content_block_stop"}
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
        reason = "tool_use" if self._parser.called else "end_turn"
        reason = "stop_sequence" if output.stop_string else reason
        return {"stop_reason": reason, "stop_sequence": output.stop_string}

    def _totals(self) -> Json:
        """Writing to the cache costs nothing more, so it is counted as plain input."""
        usage = self.usage
        counts = {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": 0 if self._warms else usage.generated,
        }
        return {"usage": counts, "affix": usage.reuse() | {"skipped_tools": self._skipped}}


def _content(block: OutputBlock) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": block.text and _SIGNATURE}
    call = {"id": f"toolu_{block.token}", "name": block.name}
    return {"type": "tool_use", **call, "input": parsed_arguments(block.text)}
