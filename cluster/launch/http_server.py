"""`affix serve`'s HTTP server, on a thread of its own. It answers from the moment it has a port."""

import asyncio
import errno
import json
import socket
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

_T = TypeVar("_T")

# Longer than a load balancer or client pool keeps an idle connection, so that they close first.
_KEEP_ALIVE_SECONDS = 75
_UNREAD_MILLISECONDS = 90_000
_STARTING_PAGE = """<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>Affix is starting</title>
<body style="margin-top: 30vh; font: 14px/1.5 system-ui, sans-serif; text-align: center">
<h1>Affix is starting</h1>
<p>The console opens here once the model has loaded.</p>
<script>
const reloadIfUp = ({ status }) => status === 503 || location.reload();
setInterval(() => fetch("", { method: "HEAD" }).then(reloadIfUp, () => {}), 1000);
</script>
"""


class HttpServer:
    def __init__(self, drain_seconds: float) -> None:
        self.app: ASGIApp = _starting
        self.url, self.port = "", 0
        self._serving: Future[None] | None = None
        config = uvicorn.Config(
            self._dispatch,
            interface="asgi3",
            lifespan="off",
            ws="none",
            access_log=False,
            log_config=None,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=drain_seconds,  # type: ignore[arg-type]
        )
        self._server = uvicorn.Server(config)
        self._loop = (config.get_loop_factory() or asyncio.new_event_loop)()
        threading.Thread(target=self._loop.run_forever, name="http", daemon=True).start()

    def listen(self, host: str, port: int, shared: bool = False) -> None:
        """The kernel divides a `shared` port's connections among those who listen on it so."""
        listener = _listen(host, port, shared)
        self.port = listener.getsockname()[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        self._serving = self.submit(self._server.serve([listener]))

    def submit(self, coroutine: Coroutine[Any, Any, _T]) -> Future[_T]:
        """Runs it on the server's event loop."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def drain(self) -> None:
        """Stops listening, and waits for the open requests."""
        self._server.should_exit = True
        if self._serving:
            self._serving.result()

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)


def unshared_port(host: str, port: int) -> int:
    """Raises if it is taken, which listening on it as a shared one might not."""
    with _listen(host, port, shared=False) as probe:
        return int(probe.getsockname()[1])


def _listen(host: str, port: int, shared: bool) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(
            (host, port), family=family, backlog=2048, reuse_port=shared
        )
    except OSError as error:
        taken = error.errno == errno.EADDRINUSE
        reason = "the port is taken; choose another with --port" if taken else error.strerror
        raise OSError(f"can't listen on {host}:{port}: {reason}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Or closing waits for ever on a peer that won't read.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS)
    return listener


async def _starting(scope: Scope, _: Receive, send: Send) -> None:
    error = {"message": "the server is starting", "type": "service_unavailable"}
    body = json.dumps({"error": {**error, "param": None, "code": None}})
    status, kind, headers = 503, b"application/json", [(b"retry-after", b"5")]
    if scope["path"] == "/health/live":
        status, body, headers = 200, json.dumps({"status": "ok"}), []
    elif scope["path"] == "/":
        kind, body = b"text/html; charset=utf-8", _STARTING_PAGE
    headers.append((b"content-type", kind))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body.encode()})
