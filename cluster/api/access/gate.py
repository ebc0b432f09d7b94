"""The one middleware: it names, admits, counts and logs each request, and words its errors."""

import logging
import re
import secrets
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fastapi import Request
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from affix.cluster.api.access.intake import Intake
from affix.cluster.api.access.keys import Caller
from affix.cluster.api.access.rules import Access
from affix.cluster.api.errors import ApiError, describe
from affix.cluster.api.metrics import Metrics
from affix.engine.requests.outputs import Timing

logger = logging.getLogger("affix.api")

CLIENT_LEFT = 499
"""nginx's status for a request that its client gave up on. It is logged, never sent."""

_USABLE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_POLLED = frozenset({"/health", "/health/live", "/metrics", "/v1/cluster"})
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})


@dataclass(slots=True)
class Exchange:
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


def exchange_of(request: Request) -> Exchange:
    exchange: Exchange = request.scope["affix.exchange"]
    return exchange


Tracer = Callable[[Exchange, Mapping[str, object], Headers], None]
"""Takes a request that has ended, with the facts of its line in the log."""


class Gate:
    def __init__(
        self, app: ASGIApp, access: Access, intake: Intake, metrics: Metrics, tracer: Tracer | None
    ) -> None:
        self._tracer = tracer
        self._app = app
        self._access = access
        self._intake = intake
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        exchange = scope["affix.exchange"] = Exchange(_request_id(headers))

        async def respond(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", exchange.id.encode()),
                    (b"request-id", exchange.id.encode()),
                    (b"x-content-type-options", b"nosniff"),
                ]
            await send(message)

        try:
            exchange.caller = self._access.admit(route_path(scope), headers)
            with self._intake.metered(headers, receive) as metered:
                await self._app(scope, metered, respond)
        except ClientDisconnect:
            exchange.status = CLIENT_LEFT
        except Exception as error:
            responded = exchange.status is not None
            described = exchange.fail(error)
            if not responded:
                await described.response(route_path(scope))(scope, receive, respond)
        finally:
            self._record(scope, exchange, headers)

    def _record(self, scope: Scope, exchange: Exchange, headers: Headers) -> None:
        # The route's pattern, not the path: paths are the caller's text, and without number.
        route = getattr(scope.get("route"), "path", "-")
        method = scope["method"] if scope["method"] in _METHODS else "-"
        status = exchange.status or CLIENT_LEFT
        self._metrics.count_response(method, route, status)
        level = logging.DEBUG if route in _POLLED and status == 200 else logging.INFO
        facts = {"request": exchange.id, "method": method, "route": route, "status": status}
        facts["ms"] = round((time.perf_counter() - exchange.started) * 1000, 1)
        if exchange.caller and exchange.caller.tenant:
            facts["tenant"] = exchange.caller.tenant
        facts |= exchange.facts
        if self._tracer and route not in _POLLED:
            self._tracer(exchange, facts, headers)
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
