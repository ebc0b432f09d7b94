"""Runs a generation, counts its outputs, and sends them whole or as server-sent events."""

import asyncio
import codecs
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from itertools import groupby

from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from affix.cluster.api import limits
from affix.cluster.api.bodies import Json
from affix.cluster.api.errors import ApiError, describe
from affix.cluster.api.generation.preprocessor import Generation
from affix.cluster.api.middleware import CLIENT_LEFT, RequestContext
from affix.cluster.api.service import Service
from affix.engine.requests.layout import Layout, Shared
from affix.engine.requests.outputs import DraftCounts, KeptUse, Output, OutputBuffer, ReuseReport

_EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_PIECE_BYTES = 1 << 16


class UsageTracker:
    """What a generation's outputs add up to, for the response, the metrics and the log."""

    def __init__(self, service: Service, context: RequestContext, generation: Generation) -> None:
        self.service, self.context, self.generation = service, context, generation
        self.unfinished = len(generation.requests)
        self.generated = 0
        self.predicted = DraftCounts()
        self._indices = {request.id: index for index, request in enumerate(generation.requests)}
        self._reports: dict[int, ReuseReport] = {}
        self._last_token: dict[int, float] = {}
        self._replica = ""

    def index_of(self, output: Output) -> int:
        return self._indices[output.request_id]

    @property
    def prompt_tokens(self) -> int:
        return sum(report.prompt_tokens for report in self._prompt_reports())

    @property
    def cached_tokens(self) -> int:
        return sum(report.cached_tokens for report in self._prompt_reports())

    def observe(self, output: Output) -> None:
        index, context = self.index_of(output), self.context
        metrics, now = self.service.metrics, time.perf_counter()
        self._replica = output.replica
        self.predicted += output.predicted
        if output.timing and not context.first_output:
            context.first_output = now, output.timing
        if output.report:
            self._reports.setdefault(index, output.report)
        if count := len(output.tokens):
            self.generated += count
            if index in self._last_token:
                # Tokens that arrive together, as a diffusion block's do, share the wait.
                for _ in range(count):
                    metrics.inter_token.observe((now - self._last_token[index]) / count)
            else:
                waited = now - context.started
                metrics.first_token.observe(waited)
                for _ in range(count - 1):  # Those that came with the first had no wait.
                    metrics.inter_token.observe(0)
                context.facts.setdefault("first_token_ms", round(waited * 1000, 1))
            self._last_token[index] = now
        if output.finish_reason:
            self.unfinished -= 1
            metrics.end_to_end.observe(now - context.started)
            metrics.count_finish(output.finish_reason)

    def reuse(self) -> Json:
        """A response's `affix` field."""
        reports, labels = self._prompt_reports(), self.generation.labels
        reuse: Json = {
            "replica": self._replica,
            "recomputed_tokens": sum(len(report.recomputed) for report in reports),
            "spans": [use for report in reports for use in _uses(report, labels)],
        }
        if self.generation.options.return_prompt_pieces:
            reuse["prompt_pieces"] = [*self._prompt_pieces(reports[0])]
        return reuse | self.generation.options.notes

    def log(self) -> None:
        if self._reports:
            self.context.facts |= {
                "replica": self._replica,
                "prompt_tokens": self.prompt_tokens,
                "cached_tokens": self.cached_tokens,
                "completion_tokens": self.generated,
            }

    def _prompt_reports(self) -> list[ReuseReport]:
        """Each prompt's coldest choice, since the others may just have found what it computed."""
        n = self.generation.options.n
        prompts = groupby(sorted(self._reports.items()), key=lambda pair: pair[0] // n)
        return [min((r for _, r in own), key=lambda r: r.cached_tokens) for _, own in prompts]

    def _prompt_pieces(self, report: ReuseReport) -> Iterator[Json]:
        """The first prompt's text, in runs of tokens whose KV came the same way."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        origins = _origins(self.generation.requests[0].layout, report)
        for (kind, span, anchor), run in groupby(origins, key=lambda pair: pair[0]):
            data = [self.service.prompts.tokenizer.token_bytes(token) for _, token in run]
            text = decoder.decode(b"".join(data))
            piece = {"text": text, "kind": kind, "tokens": len(data), "span": span}
            yield piece | {"anchor": True} if anchor else piece


def _uses(report: ReuseReport, labels: Mapping[str, Json]) -> Iterator[Json]:
    for span in report.spans:
        use: Json = {"id": span.id, "tokens": span.tokens, "source": span.source}
        yield use | labels.get(span.id, {}) | ({"range": span.excerpt} if span.excerpt else {})
    for kept in report.kept:
        use = {"id": _request_id(kept), "tokens": kept.tokens, "source": kept.source}
        yield use | {"discovered": True, "start": kept.start}


def _request_id(kept: KeptUse) -> str:
    """The one that the earlier request's caller was given."""
    return kept.request.rsplit("-", 2)[0]


def _origins(
    layout: Layout, report: ReuseReport
) -> Iterator[tuple[tuple[str, str | None, bool], int]]:
    anchors = dict.fromkeys(report.anchors, "cached") | dict.fromkeys(report.recomputed, "anchor")
    found = {span.id for span in report.spans if span.source != "computed"}
    kept = {at: use for use in report.kept for at in range(use.start, use.start + use.tokens)}
    index = private = 0
    for segment in layout.segments:
        for token in segment.tokens:
            if isinstance(segment, Shared):
                kind = "cached" if segment.span_id in found else "computed"
                yield (anchors.get(index, kind), segment.span_id, index in anchors), token
            elif index in kept:
                yield ("cached", _request_id(kept[index]), False), token
            else:
                yield (
                    ("cached" if private < report.prefix_tokens else "computed", None, False),
                    token,
                )
                private += 1
            index += 1


class Writer(ABC):
    """A dialect's wording of an answer. Its `usage` has counted whatever outputs it is given."""

    streamed_errors: frozenset[str] = frozenset()
    """The codes of refusals that the dialect's clients look for in a stream, not in a status."""

    def __init__(self, service: Service, context: RequestContext, generation: Generation) -> None:
        self.usage = UsageTracker(service, context, generation)
        self._service, self._generation = service, generation
        self._tokenizer = service.prompts.tokenizer

    @abstractmethod
    async def whole(self, outputs: list[Output]) -> bytes:
        """Given each choice's whole output, in order."""

    @abstractmethod
    async def events(self, outputs: list[Output]) -> bytes: ...

    @abstractmethod
    def keep_alive(self) -> bytes: ...

    @abstractmethod
    def ending(self, error: ApiError | None) -> bytes: ...


class Reply(Response):
    """Sends no status until it has something to say, so a quick refusal is no broken stream."""

    def __init__(self, writer: Writer) -> None:
        super().__init__()
        self._writer, self._usage = writer, writer.usage
        self._last_sent, self._begun = time.monotonic(), False
        self._writing = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._usage.generation.options.stream:
            work = [self._stream(send), self._keep_alive(send)]
        else:
            work = [self._whole(scope, receive, send)]
        tasks = [asyncio.create_task(each) for each in (*work, _disconnect(receive))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            self._usage.log()
        for task in tasks:
            if not task.cancelled():
                task.result()
        if tasks[0].cancelled() and self._usage.unfinished:
            self._usage.context.status = CLIENT_LEFT

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        buffer = OutputBuffer()
        async with self._batches() as batches:
            async for outputs in batches:
                buffer.put(self._counted(outputs))
        content = await self._writer.whole(sorted(buffer.take(), key=self._usage.index_of))
        await Response(content, media_type="application/json")(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        failure = None
        try:
            async with self._batches() as batches:
                async for outputs in batches:
                    async with self._writing:
                        await self._send(send, await self._writer.events(self._counted(outputs)))
        except ClientDisconnect:
            raise
        except Exception as error:
            if not (self._begun or describe(error).code in self._writer.streamed_errors):
                raise
            failure = error
        async with self._writing:
            await self._send(send, b"")
            ending = self._writer.ending(self._usage.context.fail(failure) if failure else None)
            await send({"type": "http.response.body", "body": ending})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._last_sent + limits.KEEP_ALIVE_SECONDS - time.monotonic())
            async with self._writing:
                if time.monotonic() >= self._last_sent + limits.KEEP_ALIVE_SECONDS:
                    self._last_sent = time.monotonic()
                    if self._usage.unfinished:
                        await self._send(send, self._writer.keep_alive())

    async def _send(self, send: Send, body: bytes) -> None:
        """Raises `ClientDisconnect` if the client has stopped reading."""
        if not self._begun:
            self._begun = True
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
        for start in range(0, len(body), _PIECE_BYTES):
            piece = body[start : start + _PIECE_BYTES]
            try:
                async with asyncio.timeout(limits.UNREAD_SECONDS):
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            except TimeoutError:
                raise ClientDisconnect from None
            self._last_sent = time.monotonic()

    def _batches(self) -> "aclosing[AsyncGenerator[list[Output], None]]":
        return aclosing(self._usage.service.backend.generate(self._usage.generation.requests))

    def _counted(self, outputs: list[Output]) -> list[Output]:
        for output in outputs:
            self._usage.observe(output)
        return outputs


def event(data: Json) -> bytes:
    # ASCII, because some clients split lines at U+2028 and its like.
    return b"data: " + to_json(data, ensure_ascii=True) + b"\n\n"


def named_event(data: Json) -> bytes:
    """Under its `type`, by which some clients dispatch."""
    return f"event: {data['type']}\n".encode() + event(data)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
