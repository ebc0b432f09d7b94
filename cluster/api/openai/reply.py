"""Runs a request's choices and sends the answer, whole or as server-sent events."""

import asyncio
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from affix.cluster.api import limits
from affix.cluster.api.access.gate import CLIENT_LEFT, Exchange
from affix.cluster.api.openai import reports
from affix.cluster.api.openai.choices import ChoiceWriter
from affix.cluster.api.openai.protocol import ChatBody, GenerationBody
from affix.cluster.api.openai.reports import Json
from affix.cluster.api.service import Service
from affix.engine.requests.outputs import DraftCounts, Output, OutputBuffer, ReuseReport
from affix.engine.requests.request import Request

_EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_DONE = b"data: [DONE]\n\n"
_PIECE_BYTES = 1 << 16


@dataclass(frozen=True, slots=True)
class ReplyPlan:
    body: GenerationBody
    requests: Sequence[Request]
    """`n` in a row for each prompt."""
    choices: Sequence[ChoiceWriter]
    labels: Mapping[str, Json]
    """More fields for a span, by its id."""
    opening: Json = field(default_factory=dict)
    """More fields for the response, or for a stream's first chunk."""


class Reply(Response):
    """Sends no status until the first outputs are there, so a refusal is never a broken stream."""

    def __init__(self, service: Service, exchange: Exchange, plan: ReplyPlan) -> None:
        super().__init__()
        self._service = service
        self._exchange = exchange
        self._plan = plan
        self._indices = {request.id: index for index, request in enumerate(plan.requests)}
        self._reports: dict[int, ReuseReport] = {}
        self._last_token: dict[int, float] = {}
        self._unfinished = len(plan.requests)
        self._generated = 0
        self._predicted = DraftCounts()
        self._replica = ""
        self._envelope = _envelope(plan.body, service.options.model_name)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._stream(send) if self._plan.body.stream else self._whole(scope, receive, send)
        answering = asyncio.create_task(answer)
        leaving = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
            await asyncio.wait((answering,))
            self._log()
        if not answering.cancelled():
            answering.result()
        elif self._unfinished:
            self._exchange.status = CLIENT_LEFT

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        buffer = OutputBuffer()
        async with aclosing(self._service.backend.generate(self._plan.requests)) as batches:
            async for outputs in batches:
                for output in outputs:
                    self._observe(output)
                buffer.put(outputs)
        wholes = {self._indices[output.request_id]: output for output in buffer.take()}

        def render() -> bytes:
            choices = [self._plan.choices[i].whole(wholes[i]) for i in sorted(wholes)]
            closing = {"choices": choices, "usage": self._usage(), "affix": self._reuse()}
            return to_json(self._envelope | self._plan.opening | closing)

        rows = sum(len(w.logprobs) + len(w.prompt_logprobs or ()) for w in wholes.values())
        content = await self._service.compute(rows, render)
        await Response(content, media_type="application/json")(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async with aclosing(self._service.backend.generate(self._plan.requests)) as batches:
            events = self._events(await anext(batches), self._plan.opening)
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
            while True:
                if not await _send_in_time(send, events):
                    self._exchange.status = CLIENT_LEFT
                    return
                try:
                    events = self._events(await anext(batches), {})
                except StopAsyncIteration:
                    ending = _DONE
                    break
                except Exception as error:
                    ending = _event(self._exchange.fail(error).body) + _DONE
                    break
        await send({"type": "http.response.body", "body": ending})

    def _events(self, outputs: list[Output], opening: Json) -> bytes:
        options = self._plan.body.stream_options
        chunks = []
        for output in outputs:
            if delta := self._plan.choices[self._observe(output)].delta(output):
                chunk = self._envelope | opening | {"choices": [delta]}
                if options.include_usage:
                    chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                chunks.append(chunk)
        if chunks and not self._unfinished:
            if options.include_usage:
                chunks.append(self._envelope | {"choices": [], "usage": self._usage()})
            chunks[-1]["affix"] = self._reuse()
        return b"".join(map(_event, chunks))

    def _observe(self, output: Output) -> int:
        """Counts the output, and returns its choice's index."""
        index = self._indices[output.request_id]
        metrics, now = self._service.metrics, time.perf_counter()
        self._replica = output.replica
        self._predicted += output.predicted
        if output.report:
            self._reports.setdefault(index, output.report)
        if count := len(output.tokens):
            self._generated += count
            if index in self._last_token:
                # Tokens that arrive together, as a diffusion block's do, share the wait.
                for _ in range(count):
                    metrics.inter_token.observe((now - self._last_token[index]) / count)
            else:
                waited = now - self._exchange.started
                metrics.first_token.observe(waited)
                for _ in range(count - 1):  # Those that came with the first had no wait.
                    metrics.inter_token.observe(0)
                self._exchange.facts.setdefault("first_token_ms", round(waited * 1000, 1))
            self._last_token[index] = now
        if output.finish_reason:
            self._unfinished -= 1
            metrics.end_to_end.observe(now - self._exchange.started)
            metrics.count_finish(output.finish_reason)
        return index

    def _prompt_reports(self) -> dict[int, ReuseReport]:
        """Each prompt's coldest choice, since the others may just have found what it computed."""
        coldest: dict[int, ReuseReport] = {}
        for index, report in sorted(self._reports.items()):
            first = index - index % self._plan.body.n
            if first not in coldest or report.cached_tokens < coldest[first].cached_tokens:
                coldest[first] = report
        return coldest

    def _usage(self) -> Json:
        predicted = self._predicted if self._plan.requests[0].sampling.prediction else None
        return reports.usage(list(self._prompt_reports().values()), self._generated, predicted)

    def _reuse(self) -> Json:
        by_prompt = self._prompt_reports()
        reuse = reports.reuse(list(by_prompt.values()), self._replica, self._plan.labels)
        if self._plan.body.return_prompt_pieces:
            layout, tokenizer = self._plan.requests[0].layout, self._service.prompts.tokenizer
            reuse["prompt_pieces"] = reports.prompt_pieces(layout, by_prompt[0], tokenizer)
        return reuse

    def _log(self) -> None:
        if self._reports:
            usage = self._usage()
            self._exchange.facts |= {
                "replica": self._replica,
                "prompt_tokens": usage["prompt_tokens"],
                "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
                "completion_tokens": self._generated,
            }


async def _send_in_time(send: Send, body: bytes) -> bool:
    """False if the client has stopped reading."""
    for start in range(0, len(body), _PIECE_BYTES):
        piece = body[start : start + _PIECE_BYTES]
        try:
            async with asyncio.timeout(limits.UNREAD_SECONDS):
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        except TimeoutError:
            return False
    return True


def _envelope(body: GenerationBody, model: str) -> Json:
    prefix, kind = "cmpl", "text_completion"
    if isinstance(body, ChatBody):
        prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
    identifier = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": identifier, "object": kind, "created": int(time.time()), "model": model}


def _event(data: Json) -> bytes:
    # ASCII, because some clients split lines at U+2028 and its like.
    return b"data: " + to_json(data, ensure_ascii=True) + b"\n\n"


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
