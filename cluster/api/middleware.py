"""The one middleware: it names, admits, bounds, counts and logs each request."""

import logging
import re
import secrets
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from fastapi import Request
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from affix.cluster.api.auth import Access, Caller
from affix.cluster.api.errors import ApiError, describe
from affix.cluster.api.limits import BODIES_HELD
from affix.cluster.api.metrics import Metrics
from affix.cluster.routing.interface import OverloadedError
from affix.engine.requests.outputs import Timing
from affix.utils.sizes import format_size

logger = logging.getLogger("affix.api")

CLIENT_LEFT = 499
"""nginx's status for a request that its client gave up on. It is logged, never sent."""

_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_POLLED = frozenset({"/health", "/health/live", "/health/startup", "/metrics", "/v1/cluster"})
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})


@dataclass(slots=True)
class RequestContext:
    """One HTTP request, from arrival to its line in the log."""

    id: str
    started: float = field(default_factory=time.perf_counter)
    caller: Caller | None = None
    status: int | None = None
    facts: dict[str, object] = field(default_factory=dict)
    """For the log: counts and ids, never the caller's text."""
    first_output: tuple[float, Timing] | None = None
    """When it came, on the clock of `started`, and its replica's account of it."""

    @property
    def tenant(self) -> str:
        assert self.caller is not None, "open paths have no tenant"
        return self.caller.tenant

    def fail(self, error: Exception) -> ApiError:
        """Notes the error, and returns what the caller is told."""
        described = describe(error)
        self.status = described.status
        self.facts["error"] = described.code or type(error).__name__
        if described.status == 500:
            # Where it happened but not its message, which may quote the prompt.
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("request=%s failed with %s\n%s", self.id, type(error).__name__, frames)
        return described


def context_of(request: Request) -> RequestContext:
    context: RequestContext = request.scope["affix.context"]
    return context


Tracer = Callable[[RequestContext, Mapping[str, object], Headers], None]
"""Takes a request that has ended, with the facts of its line in the log."""


class AuthMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        max_body_bytes: int,
        metrics: Metrics,
        tracer: Tracer | None,
    ) -> None:
        self._tracer = tracer
        self._app = app
        self._access = access
        self._bodies = BodyLimiter(max_body_bytes)
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        context = scope["affix.context"] = RequestContext(_request_id(headers))

        async def respond(message: Message) -> None:
            if message["type"] == "http.response.start":
                context.status = message["status"]
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", context.id.encode()),
                    (b"request-id", context.id.encode()),
                    (b"x-content-type-options", b"nosniff"),
                ]
            await send(message)

        try:
            context.caller = self._access.admit(route_path(scope), headers)
            with self._bodies.metered(headers, receive) as metered:
                await self._app(scope, metered, respond)
        except ClientDisconnect:
            context.status = CLIENT_LEFT
        except Exception as error:
            responded = context.status is not None
            described = context.fail(error)
            if not responded:
                await described.response(route_path(scope))(scope, receive, respond)
        finally:
            self._record(scope, context, headers)

    def _record(self, scope: Scope, context: RequestContext, headers: Headers) -> None:
        # The route's pattern, not the path: paths are the caller's text, and without number.
        route = getattr(scope.get("route"), "path", "-")
        method = scope["method"] if scope["method"] in _METHODS else "-"
        status = context.status or CLIENT_LEFT
        self._metrics.count_response(method, route, status)
        level = logging.DEBUG if route in _POLLED and status == 200 else logging.INFO
        facts = {"request": context.id, "method": method, "route": route, "status": status}
        facts["ms"] = round((time.perf_counter() - context.started) * 1000, 1)
        if context.caller and context.caller.tenant:
            facts["tenant"] = context.caller.tenant
        facts |= context.facts
        if self._tracer and route not in _POLLED:
            self._tracer(context, facts, headers)
        if logger.isEnabledFor(level):
            words = (f'{k}="{v}"' if k == "tenant" else f"{k}={v}" for k, v in facts.items())
            logger.log(level, "%s", " ".join(words), extra={"facts": facts})


def _request_id(headers: Headers) -> str:
    given = headers.get("x-request-id", "")
    return given if _USABLE_ID.fullmatch(given) else secrets.token_hex(12)


def route_path(scope: Scope) -> str:
    """The path as the router will see it, below any prefix that the app is mounted at."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return (path[len(root) :] or "/") if root and f"{path}/".startswith(f"{root}/") else path


_COMPRESSIONS = {"br", "compress", "deflate", "gzip", "x-compress", "x-gzip", "zstd"}


class BodyLimiter:
    """Bounds the memory that request bodies take: each one, and all of them together."""

    def __init__(self, max_body_bytes: int) -> None:
        self._limit = max_body_bytes
        self._held = 0

    @contextmanager
    def metered(self, headers: Headers, receive: Receive) -> Iterator[Receive]:
        """Refuses by the declared length at once, and a chunked body as it passes the limit."""
        declared = headers.get("content-length", "")
        self._check_size(float(declared) if declared.isdecimal() else 0)
        _check_uncompressed(headers)
        size = 0

        async def counting() -> Message:
            nonlocal size
            message = await receive()
            if more := len(message.get("body", b"")):
                size += more
                self._held += more
                self._check_size(size)
                if self._held > BODIES_HELD * self._limit:
                    raise OverloadedError("too many large requests are under way")
            return message

        try:
            yield counting
        finally:
            self._held -= size

    def _check_size(self, size: float) -> None:
        if size > self._limit:
            message = f"the body is larger than the limit of {format_size(self._limit)}"
            raise ApiError(message, 413, code="body_too_large")


def _check_uncompressed(headers: Headers) -> None:
    """Other values pass, since clients put a charset there by mistake."""
    named = ",".join(headers.getlist("content-encoding")).lower().split(",")
    if used := _COMPRESSIONS.intersection(map(str.strip, named)):
        raise ApiError(
            f"Content-Encoding {min(used)} isn't supported: send the body uncompressed",
            415,
            code="unsupported_content_encoding",
            headers={"Accept-Encoding": "identity"},
        )
