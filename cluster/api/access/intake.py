"""Bounds the memory that request bodies take: each one, and all of them together."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers
from starlette.types import Message, Receive

from affix.cluster.api.errors import ApiError
from affix.cluster.api.limits import BODIES_HELD
from affix.cluster.backend import OverloadedError
from affix.policies.sizes import format_size

_COMPRESSIONS = {"br", "compress", "deflate", "gzip", "x-compress", "x-gzip", "zstd"}


class Intake:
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
