"""Runs a request's choices and sends the answer, whole or as server-sent events."""

import asyncio
from contextlib import aclosing
from typing import Protocol

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from affix.cluster.api import limits
from affix.cluster.api.access.gate import CLIENT_LEFT, Exchange
from affix.cluster.api.conversation.tally import Tally
from affix.cluster.api.errors import ApiError
from affix.cluster.api.openai.reports import Json
from affix.cluster.api.service import Service
from affix.engine.requests.outputs import Output, OutputBuffer

_EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_PIECE_BYTES = 1 << 16


class Writer(Protocol):
    """A dialect's wording of an answer. Its tally has counted whatever outputs it is given."""

    tally: Tally

    async def whole(self, outputs: list[Output]) -> bytes:
        """Given each choice's whole output, in order."""

    async def events(self, outputs: list[Output]) -> bytes: ...

    def ending(self, error: ApiError | None) -> bytes: ...


class Reply(Response):
    """Sends no status until the first outputs are there, so a refusal is never a broken stream."""

    def __init__(self, service: Service, exchange: Exchange, writer: Writer, stream: bool) -> None:
        super().__init__()
        self._service, self._exchange = service, exchange
        self._writer, self._tally, self._streams = writer, writer.tally, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._stream(send) if self._streams else self._whole(scope, receive, send)
        answering = asyncio.create_task(answer)
        leaving = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
            await asyncio.wait((answering,))
            self._tally.log()
        if not answering.cancelled():
            answering.result()
        elif self._tally.unfinished:
            self._exchange.status = CLIENT_LEFT

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        buffer = OutputBuffer()
        async with aclosing(self._service.backend.generate(self._tally.requests)) as batches:
            async for outputs in batches:
                buffer.put(self._counted(outputs))
        content = await self._writer.whole(sorted(buffer.take(), key=self._tally.index_of))
        await Response(content, media_type="application/json")(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async with aclosing(self._service.backend.generate(self._tally.requests)) as batches:
            events = await self._writer.events(self._counted(await anext(batches)))
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_STREAM})
            while True:
                if not await _send_in_time(send, events):
                    self._exchange.status = CLIENT_LEFT
                    return
                try:
                    events = await self._writer.events(self._counted(await anext(batches)))
                except StopAsyncIteration:
                    ending = self._writer.ending(None)
                    break
                except Exception as error:
                    ending = self._writer.ending(self._exchange.fail(error))
                    break
        await send({"type": "http.response.body", "body": ending})

    def _counted(self, outputs: list[Output]) -> list[Output]:
        for output in outputs:
            self._tally.observe(output)
        return outputs


def event(data: Json) -> bytes:
    # ASCII, because some clients split lines at U+2028 and its like.
    return b"data: " + to_json(data, ensure_ascii=True) + b"\n\n"


def named_event(data: Json) -> bytes:
    """Under its `type`, by which some clients dispatch."""
    return f"event: {data['type']}\n".encode() + event(data)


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


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
