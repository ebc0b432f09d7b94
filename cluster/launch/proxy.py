"""What Serve's HTTP proxies need besides their own code: a bound on memory, and a way to drain.

Serve calls `middlewares` if RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names it, as in the image.
"""

import asyncio
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

_MOST_UNREAD_BYTES = 128 * 2**20
# What Python needs to hold a message, besides its body.
_MESSAGE_BYTES = 300
_PIECE_BYTES = 2**16


def middlewares() -> list[Middleware]:
    return [Middleware(BoundedBacklog), Middleware(ClosingWhileDraining)]


@dataclass(eq=False)
class _Backlog:
    messages: asyncio.Queue[Message | None] = field(default_factory=asyncio.Queue)
    size: int = 0
    dropped: asyncio.Event = field(default_factory=asyncio.Event)


class BoundedBacklog:
    """Once callers have left too much unread between them, drops the one furthest behind.

    Serve takes an answer from the ingress as fast as it comes, and keeps it without limit.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._backlogs: set[_Backlog] = set()
        self._size = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        backlog = _Backlog()

        async def take(message: Message) -> None:
            # Before counting it, so that a prompt reader gets a body of any size.
            while self._size > _MOST_UNREAD_BYTES:
                self._drop(max(self._backlogs, key=lambda each: each.size))
            if backlog in self._backlogs:
                backlog.messages.put_nowait(message)
                self._count(backlog, _size_of(message))

        async def answer() -> None:
            await self._app(scope, receive, take)
            backlog.messages.put_nowait(None)

        async def write() -> None:
            while message := await backlog.messages.get():
                await _send_in_pieces(message, send)
                self._count(backlog, -_size_of(message))

        self._backlogs.add(backlog)
        work = asyncio.create_task(answer()), asyncio.create_task(write())
        done, dropped = asyncio.gather(*work), asyncio.create_task(backlog.dropped.wait())
        try:
            either: list[asyncio.Future[Any]] = [done, dropped]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if done.done():
                done.result()
        finally:  # The server closes the connection of an answer that isn't whole.
            self._forget(backlog)
            for task in (*work, dropped):
                task.cancel()
            await asyncio.gather(done, *work, return_exceptions=True)

    def _count(self, backlog: _Backlog, size: int) -> None:
        if backlog in self._backlogs:
            backlog.size += size
            self._size += size

    def _drop(self, backlog: _Backlog) -> None:
        logger.warning("dropped a caller that had left %d bytes unread", backlog.size)
        self._forget(backlog)
        backlog.dropped.set()

    def _forget(self, backlog: _Backlog) -> None:
        self._count(backlog, -backlog.size)
        self._backlogs.discard(backlog)


class ClosingWhileDraining:
    """Sends callers back to the Service once the pod's stop hook has made `marker`.

    Leaving a Service ends no connection, so they would keep using this one until it was cut.
    """

    def __init__(self, app: ASGIApp, marker: Path = Path("/tmp/affix-draining")) -> None:
        self._app = app
        self._marker = marker

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_closing(message: Message) -> None:
            if message["type"] == "http.response.start" and self._marker.exists():
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
            await send(message)

        await self._app(scope, receive, send_closing)


def _size_of(message: Message) -> int:
    return _MESSAGE_BYTES + len(message.get("body", b""))


async def _send_in_pieces(message: Message, send: Send) -> None:
    """The server takes a body of any size into a buffer that a dropped caller would keep."""
    body = message.get("body", b"")
    last = max(0, len(body) - 1) // _PIECE_BYTES * _PIECE_BYTES
    for start in range(0, last, _PIECE_BYTES):
        await send({**message, "body": body[start : start + _PIECE_BYTES], "more_body": True})
    await send({**message, "body": body[last:]} if last else message)
