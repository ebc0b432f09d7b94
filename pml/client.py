"""Small clients for prompt functions."""

import json
import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from urllib.parse import quote

from affix.pml.functions import PromptCall
from affix.pml.tree import Schema
from affix.pml.writer import to_pml
from affix.utils.http_client import connection

if TYPE_CHECKING:
    import httpx

Json = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]


class ServerError(Exception):
    """The server refused a request, or failed during it."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, status)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[0])


class _Post(NamedTuple):
    schema: Schema
    path: str
    body: Json


class Client:
    """Registers each schema on first use, and again if the server has lost it.

    `url` and `api_key` default to `AFFIX_URL` and `AFFIX_API_KEY`. `options` are the route's
    fields, such as `max_tokens`. `messages` follow the prompt, as a tool loop's do.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, timeout: float = 600.0
    ) -> None:
        import httpx  # Here, so that parsing PML doesn't wait for it.

        self._http = httpx.Client(**_connection(url, api_key), timeout=timeout)
        self._registered: dict[str, bytes] = {}

    def register(self, schema: Schema, *, warm: bool = False) -> None:
        """`warm` returns only once the schema's modules are encoded."""
        _check(self._http.send(_registration(self._http, schema, warm)))
        self._registered[schema.name] = schema.digest

    def complete(self, call: PromptCall, **options: Any) -> Json:
        """The response of `/v1/completions`."""
        return self._whole(_completion(call, options, stream=False))

    def stream(self, call: PromptCall, **options: Any) -> Iterator[str]:
        """The first choice's text, as it is generated."""
        for chunk in self._chunks(_completion(call, options, stream=True)):
            yield from _texts(chunk)

    def chat(self, call: PromptCall, messages: Messages = (), **options: Any) -> Json:
        """The response of `/v1/chat/completions`."""
        return self._whole(_chat(call, messages, options, stream=False))

    def stream_chat(
        self, call: PromptCall, messages: Messages = (), **options: Any
    ) -> Iterator[Json]:
        """That route's chunks, tool calls included."""
        return self._chunks(_chat(call, messages, options, stream=True))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _whole(self, post: _Post) -> Json:
        with self._send(post) as response:
            return dict(json.loads(response.read()))

    def _chunks(self, post: _Post) -> Iterator[Json]:
        with self._send(post) as response:
            events = _Events(response.status_code)
            for received in response.iter_bytes():
                yield from events.read(received)

    @contextmanager
    def _send(self, post: _Post) -> Iterator["httpx.Response"]:
        known = self._registered.get(post.schema.name) == post.schema.digest
        for registering in (False, True)[not known :]:
            if registering:
                self.register(post.schema)
            with self._http.stream("POST", post.path, json=post.body) as response:
                if response.is_success:
                    yield response
                    return
                response.read()
            if registering or response.status_code != 404:
                _check(response)


class AsyncClient:
    """`Client`, for asyncio."""

    def __init__(
        self, url: str | None = None, api_key: str | None = None, timeout: float = 600.0
    ) -> None:
        import httpx

        self._http = httpx.AsyncClient(**_connection(url, api_key), timeout=timeout)
        self._registered: dict[str, bytes] = {}

    async def register(self, schema: Schema, *, warm: bool = False) -> None:
        _check(await self._http.send(_registration(self._http, schema, warm)))
        self._registered[schema.name] = schema.digest

    async def complete(self, call: PromptCall, **options: Any) -> Json:
        return await self._whole(_completion(call, options, stream=False))

    async def stream(self, call: PromptCall, **options: Any) -> AsyncIterator[str]:
        async for chunk in self._chunks(_completion(call, options, stream=True)):
            for text in _texts(chunk):
                yield text

    async def chat(self, call: PromptCall, messages: Messages = (), **options: Any) -> Json:
        return await self._whole(_chat(call, messages, options, stream=False))

    def stream_chat(
        self, call: PromptCall, messages: Messages = (), **options: Any
    ) -> AsyncIterator[Json]:
        return self._chunks(_chat(call, messages, options, stream=True))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _whole(self, post: _Post) -> Json:
        async with self._send(post) as response:
            return dict(json.loads(await response.aread()))

    async def _chunks(self, post: _Post) -> AsyncIterator[Json]:
        async with self._send(post) as response:
            events = _Events(response.status_code)
            async for received in response.aiter_bytes():
                for chunk in events.read(received):
                    yield chunk

    @asynccontextmanager
    async def _send(self, post: _Post) -> AsyncIterator["httpx.Response"]:
        known = self._registered.get(post.schema.name) == post.schema.digest
        for registering in (False, True)[not known :]:
            if registering:
                await self.register(post.schema)
            async with self._http.stream("POST", post.path, json=post.body) as response:
                if response.is_success:
                    yield response
                    return
                await response.aread()
            if registering or response.status_code != 404:
                _check(response)


class _Events:
    """Not httpx's lines, which also end at separators that JSON leaves in strings, like U+2028."""

    def __init__(self, status: int) -> None:
        self._status = status
        self._rest = b""

    def read(self, received: bytes) -> Iterator[Json]:
        *lines, self._rest = (self._rest + received).split(b"\n")
        for chunk in (json.loads(line[5:]) for line in lines if line.startswith(b"data: {")):
            if "error" in chunk:
                raise ServerError(chunk["error"]["message"], self._status)
            yield chunk


def _connection(url: str | None, api_key: str | None) -> Json:
    url = url or os.environ.get("AFFIX_URL") or "http://127.0.0.1:8000"
    return connection(url, api_key or os.environ.get("AFFIX_API_KEY"))


def _registration(
    http: "httpx.Client | httpx.AsyncClient", schema: Schema, warm: bool
) -> "httpx.Request":
    path = f"/v1/schemas/{quote(schema.name)}"
    return http.build_request("PUT", path, content=to_pml(schema), params={"warm": warm})


def _completion(call: PromptCall, options: Json, stream: bool) -> _Post:
    # Left out, `max_tokens` is OpenAI's 16 on this route. Null is the room that is left.
    fixed = {"prompt": str(call), "prompt_format": "pml", "stream": stream}
    return _Post(call.schema, "/v1/completions", {"max_tokens": None} | options | fixed)


def _chat(call: PromptCall, messages: Messages, options: Json, stream: bool) -> _Post:
    conversation = [{"role": "user", "content": str(call)}, *messages]
    fixed = {"messages": conversation, "prompt_format": "pml", "stream": stream}
    return _Post(call.schema, "/v1/chat/completions", options | fixed)


def _texts(chunk: Json) -> Iterator[str]:
    return (each["text"] for each in chunk["choices"] if each["index"] == 0 and each["text"])


def _check(response: "httpx.Response") -> None:
    """The response has been read."""
    if response.is_success:
        return
    try:
        message = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        message = f"{response.url} answered {response.status_code} {response.reason_phrase}"
    raise ServerError(message, response.status_code)
