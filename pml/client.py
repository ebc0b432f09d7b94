"""A small client for prompt functions."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote

from affix.pml.functions import PromptCall
from affix.pml.tree import Schema
from affix.pml.writer import to_pml

if TYPE_CHECKING:
    import httpx


class ServerError(Exception):
    """The server refused a request, or failed during it."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, status)
        self.status = status

    def __str__(self) -> str:
        return str(self.args[0])


class Client:
    """Registers each schema on first use, and again if the server has lost it.

    `url` and `api_key` default to `AFFIX_URL` and `AFFIX_API_KEY`.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, timeout: float = 600.0
    ) -> None:
        import httpx  # Here, so that parsing PML doesn't wait for it.

        url = url or os.environ.get("AFFIX_URL") or "http://127.0.0.1:8000"
        api_key = api_key or os.environ.get("AFFIX_API_KEY")
        self._http = httpx.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=timeout,
        )
        self._registered: dict[str, bytes] = {}

    def register(self, schema: Schema, *, warm: bool = False) -> None:
        """`warm` returns only once the schema's modules are encoded."""
        path = f"/v1/schemas/{quote(schema.name)}"
        _check(self._http.put(path, content=to_pml(schema), params={"warm": warm}))
        self._registered[schema.name] = schema.digest

    def complete(self, call: PromptCall, **options: Any) -> dict[str, Any]:
        """The response of `/v1/completions`. `options` are its fields, such as `max_tokens`."""
        with self._post(call, options | {"stream": False}) as response:
            return dict(json.loads(response.read()))

    def stream(self, call: PromptCall, **options: Any) -> Iterator[str]:
        """The first choice's text, as it is generated."""
        with self._post(call, options | {"stream": True}) as response:
            for data in _events(response):
                chunk = json.loads(data)
                if "error" in chunk:
                    raise ServerError(chunk["error"]["message"], response.status_code)
                yield from (c["text"] for c in chunk["choices"] if c["index"] == 0 and c["text"])

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _post(self, call: PromptCall, options: dict[str, Any]) -> Iterator["httpx.Response"]:
        body = options | {"prompt": str(call), "prompt_format": "pml"}
        if self._registered.get(call.schema.name) == call.schema.digest:
            with self._http.stream("POST", "/v1/completions", json=body) as response:
                if response.status_code != 404:
                    yield _check(response)
                    return
        self.register(call.schema)
        with self._http.stream("POST", "/v1/completions", json=body) as response:
            yield _check(response)


def _events(response: "httpx.Response") -> Iterator[bytes]:
    # Not `iter_lines`, which also splits at separators that JSON leaves in strings, like U+2028.
    rest = b""
    for received in response.iter_bytes():
        *lines, rest = (rest + received).split(b"\n")
        yield from (line[5:] for line in lines if line.startswith(b"data: {"))


def _check(response: "httpx.Response") -> "httpx.Response":
    if response.is_success:
        return response
    try:
        message = json.loads(response.read())["error"]["message"]
    except (ValueError, LookupError, TypeError):
        message = f"{response.url} answered {response.status_code} {response.reason_phrase}"
    raise ServerError(message, response.status_code)
