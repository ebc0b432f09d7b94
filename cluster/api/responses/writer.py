"""An answer as the Responses API words it."""

import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import count

from pydantic_core import to_json

from affix.cluster.api.bodies import Json
from affix.cluster.api.errors import ApiError
from affix.cluster.api.generation.output_parser import Change, OutputBlock, OutputBlocks
from affix.cluster.api.generation.preprocessor import Generation
from affix.cluster.api.generation.reply import Writer, named_event
from affix.cluster.api.middleware import RequestContext
from affix.cluster.api.responses.protocol import CUSTOM_ARGUMENT, ResponsesBody, flat_tools
from affix.cluster.api.responses.store import new_stem
from affix.cluster.api.service import Service
from affix.cluster.api.tools.prompting import parsed_arguments
from affix.engine.requests.outputs import Output

_OVERFLOW = "context_length_exceeded"
_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "store"}
_ECHOED |= {"previous_response_id", "reasoning", "text", "temperature", "top_p"}


class ResponseEvents:
    """A response as it stands, and its numbered events. One that is refused has them too."""

    def __init__(self, body: ResponsesBody, model: str) -> None:
        self.body, self.stem = body, new_stem()
        self.items: list[Json] = []
        self._numbers = count()
        self._opening = ["created", "in_progress"]
        self.envelope: Json = {
            "id": f"resp_{self.stem}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **body.model_dump(include=_ECHOED, by_alias=True),
            "tool_choice": body.model_dump(include={"tool_choice"}, exclude_unset=True).get(
                "tool_choice", "auto"
            ),
            "tools": [
                tool.model_dump(exclude_unset=True)
                for tool in body.tools
                if tool.type in ("function", "custom", "namespace")
            ],
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def encode(self, events: Iterable[tuple[str, Json]]) -> bytes:
        opening, self._opening = [(kind, {"response": self.envelope}) for kind in self._opening], []
        return b"".join(
            named_event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **own})
            for kind, own in (*opening, *events)
        )

    def failure(self, error: ApiError) -> bytes:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        code = {_OVERFLOW: _OVERFLOW, "overloaded": "rate_limit_exceeded"}.get(
            error.code or "", code
        )
        cause = {"code": code, "message": str(error)}
        failed = {"status": "failed", "error": cause, "output": self.items, "store": False}
        return self.encode([("failed", {"response": self.envelope | failed})])


class ResponseWriter(Writer):
    streamed_errors = frozenset({_OVERFLOW})  # Codex shortens its conversation only on these.

    def __init__(
        self,
        service: Service,
        context: RequestContext,
        generation: Generation,
        events: ResponseEvents,
        keep: Callable[[Json], Awaitable[bool]],
    ) -> None:
        super().__init__(service, context, generation)
        [self._parser], self._events, self._keep = generation.parsers, events, keep
        self._blocks = OutputBlocks(self._parser)
        self._tools = {tool.name: tool for tool in flat_tools(events.body.tools) if not tool.hosted}
        self._tokens: list[int] = []
        options = generation.options
        events.envelope |= {"temperature": options.temperature, "top_p": options.top_p}

    async def whole(self, outputs: list[Output]) -> bytes:
        [output] = outputs
        for _ in self._progress(output):
            pass
        return to_json(await self._finished(output))

    async def events(self, outputs: list[Output]) -> bytes:
        events: list[tuple[str, Json]] = []
        for output in outputs:
            events += self._progress(output)
            if output.finish_reason:
                response = await self._finished(output)
                events.append((response["status"], {"response": response}))
        return self._events.encode(events)

    def keep_alive(self) -> bytes:
        # An event, since Codex times the wait for one and never sees a comment.
        response: Json = self._events.envelope | {"instructions": None, "tools": []}
        return self._events.encode([("in_progress", {"response": response})])

    def ending(self, error: ApiError | None) -> bytes:
        return self._events.failure(error) if error else b""

    def _progress(self, output: Output) -> Iterator[tuple[str, Json]]:
        self._tokens += output.tokens
        for change, block in self._blocks.changes(output):
            yield from self._item_events(change, block)

    def _item_events(self, change: Change, block: OutputBlock) -> Iterator[tuple[str, Json]]:
        item = self._item(block, block.text if change == "close" else "")
        stream, position = _STREAMS[item["type"]], {"output_index": block.index}
        place: Json = {"item_id": item["id"], **position}
        in_part = place if block.kind == "call" else place | {"content_index": 0}
        texts: Json = in_part | {"logprobs": []} if block.kind == "text" else in_part
        if change == "grow":
            if "input" not in item:  # A custom tool's input is known once its JSON is whole.
                yield f"{stream}.delta", texts | {"delta": block.pieces[-1]}
        elif change == "open":
            empty = item | {"content": []} if "content" in item else item
            yield "output_item.added", position | {"item": empty}
            for part in item.get("content", ()):
                yield "content_part.added", in_part | {"part": part}
        else:
            item["status"] = "incomplete" if block.cut_off else "completed"
            self._events.items.append(item)
            if "input" in item:
                yield f"{stream}.delta", texts | {"delta": item["input"]}
            whole: Json = {
                name: item[name] for name in ("name", "arguments", "input") if name in item
            }
            yield f"{stream}.done", texts | (whole or {"text": block.text})
            for part in item.get("content", ()):
                yield "content_part.done", in_part | {"part": part}
            yield "output_item.done", position | {"item": item}

    def _item(self, block: OutputBlock, text: str) -> Json:
        id = f"{_PREFIXES[block.kind]}_{self._events.stem}{block.index}"
        item: Json = {"id": id, "status": "in_progress"}
        if block.kind == "reasoning":
            content = [{"type": "reasoning_text", "text": text}]
            return item | {"type": "reasoning", "summary": [], "content": content}
        if block.kind == "text":
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return item | {"type": "message", "role": "assistant", "content": [part]}
        namespace, tool, _ = self._tools[block.name]
        item |= {"call_id": f"call_{block.token}", "name": tool.name}
        item |= {"namespace": namespace} if namespace else {}
        if tool.type == "function":
            return item | {"type": "function_call", "arguments": text}
        arguments = parsed_arguments(text)
        raw = arguments.get(CUSTOM_ARGUMENT) if len(arguments) == 1 else None
        return item | {"type": "custom_tool_call", "input": raw if isinstance(raw, str) else text}

    async def _finished(self, output: Output) -> Json:
        """It is kept before it is sent, so that the next request finds it."""
        usage, parser, body = self.usage, self._parser, self._events.body
        cut, reasoned = output.finish_reason == "length", 0
        if parser.thinking and parser.reasoned:
            reasoned = parser.thinking.count_tokens(self._tokens, self._tokenizer)
        cached = {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0}
        skipped = [tool.given.type for tool in flat_tools(body.tools) if tool.hosted]
        response = self._events.envelope | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": self._events.items,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": cached,
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": reasoned},
                "total_tokens": usage.prompt_tokens + usage.generated,
            },
            "affix": usage.reuse() | {"skipped_tools": skipped},
        }
        return response | {"store": body.store and await self._keep(response)}
