"""An answer as the Responses API words it."""

import time
from collections.abc import Awaitable, Callable, Iterator
from itertools import count

from pydantic_core import to_json

from affix.cluster.api.conversation.blocks import Block, Blocks, Change
from affix.cluster.api.conversation.events import AnswerReader
from affix.cluster.api.conversation.reply import named_event
from affix.cluster.api.conversation.tally import Tally
from affix.cluster.api.errors import ApiError
from affix.cluster.api.openai.reports import Json
from affix.cluster.api.responses.protocol import ResponsesBody
from affix.cluster.api.responses.store import new_stem
from affix.cluster.api.responses.translation import skipped_tools
from affix.cluster.api.service import Service
from affix.engine.requests.outputs import Output

_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "store"}
_ECHOED |= {"previous_response_id", "reasoning", "text"}


class ResponseWriter:
    def __init__(
        self,
        service: Service,
        tally: Tally,
        reader: AnswerReader,
        body: ResponsesBody,
        keep: Callable[[Json], Awaitable[bool]],
    ) -> None:
        self.tally = tally
        self._tokenizer, self._reader, self._blocks = (
            service.prompts.tokenizer,
            reader,
            Blocks(reader),
        )
        self._body, self._keep, self._stem = body, keep, new_stem()
        self._tokens: list[int] = []
        self._items: list[Json] = []
        self._numbers = count()
        self._begun = False
        sampling, choice = tally.requests[0].sampling, body.tool_choice
        self._envelope: Json = {
            "id": f"resp_{self._stem}",
            "object": "response",
            "created_at": int(time.time()),
            "model": service.options.model_name,
            **body.model_dump(include=_ECHOED, by_alias=True),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "tools": [tool.model_dump() for tool in body.tools if tool.type == "function"],
            "tool_choice": choice
            if isinstance(choice, str)
            else choice.model_dump(exclude_unset=True),
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    async def whole(self, outputs: list[Output]) -> bytes:
        [output] = outputs
        for _ in self._progress(output):
            pass
        return to_json(await self._finished(output))

    async def events(self, outputs: list[Output]) -> bytes:
        events: list[tuple[str, Json]] = []
        if not self._begun:
            self._begun = True
            events += [(kind, {"response": self._envelope}) for kind in ("created", "in_progress")]
        for output in outputs:
            events += self._progress(output)
            if output.finish_reason:
                response = await self._finished(output)
                events.append((response["status"], {"response": response}))
        return b"".join(self._event(*each) for each in events)

    def ending(self, error: ApiError | None) -> bytes:
        if error is None:
            return b""
        cause = {
            "code": "server_error" if error.status >= 500 else "invalid_prompt",
            "message": str(error),
        }
        failed = {"status": "failed", "error": cause, "output": self._items, "store": False}
        return self._event("failed", {"response": self._envelope | failed})

    def _event(self, kind: str, fields: Json) -> bytes:
        return named_event(
            {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        )

    def _progress(self, output: Output) -> Iterator[tuple[str, Json]]:
        self._tokens += output.tokens
        for change, block in self._blocks.changes(output):
            yield from self._item_events(change, block)

    def _item_events(self, change: Change, block: Block) -> Iterator[tuple[str, Json]]:
        id, stream = f"{_PREFIXES[block.kind]}_{self._stem}{block.index}", _STREAMS[block.kind]
        place: Json = {"item_id": id, "output_index": block.index}
        in_part = place if block.kind == "call" else place | {"content_index": 0}
        texts: Json = in_part | {"logprobs": []} if block.kind == "text" else in_part
        if change == "grow":
            yield f"{stream}.delta", texts | {"delta": block.pieces[-1]}
        elif change == "open":
            item = _item(id, block, "in_progress")
            empty = item | {"content": []} if "content" in item else item
            yield "output_item.added", {"output_index": block.index, "item": empty}
            for part in item.get("content", ()):
                yield "content_part.added", in_part | {"part": part}
        else:
            self._items.append(
                item := _item(id, block, "incomplete" if block.cut_off else "completed")
            )
            whole = (
                {"name": block.name, "arguments": block.text}
                if block.name
                else {"text": block.text}
            )
            yield f"{stream}.done", texts | whole
            for part in item.get("content", ()):
                yield "content_part.done", in_part | {"part": part}
            yield "output_item.done", {"output_index": block.index, "item": item}

    async def _finished(self, output: Output) -> Json:
        """It is kept before it is sent, so that the next request finds it."""
        tally, thinking, cut = self.tally, self._reader.thinking, output.finish_reason == "length"
        reasoned = (
            thinking.count_tokens(self._tokens, self._tokenizer)
            if thinking and self._reader.reasoned
            else 0
        )
        response = self._envelope | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": self._items,
            "usage": {
                "input_tokens": tally.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": tally.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": tally.generated,
                "output_tokens_details": {"reasoning_tokens": reasoned},
                "total_tokens": tally.prompt_tokens + tally.generated,
            },
            "affix": tally.reuse() | {"skipped_tools": skipped_tools(self._body)},
        }
        return response | {"store": self._body.store and await self._keep(response)}


def _item(id: str, block: Block, status: str) -> Json:
    item: Json = {"id": id, "status": status}
    if block.kind == "call":
        call = {"call_id": f"call_{block.token}", "name": block.name, "arguments": block.text}
        return item | {"type": "function_call"} | call
    if block.kind == "reasoning":
        content = [{"type": "reasoning_text", "text": block.text}]
        return item | {"type": "reasoning", "summary": [], "content": content}
    part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
    return item | {"type": "message", "role": "assistant", "content": [part]}
