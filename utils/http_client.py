"""What the commands, benchmarks and clients that call a server share."""

import json
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import httpx


class TimedCompletion(NamedTuple):
    text: str
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int


def connection(url: str, api_key: str | None) -> dict[str, Any]:
    """Arguments for an httpx client. The URL may end in `/v1`, as OpenAI's clients have it."""
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    return {"base_url": url.rstrip("/").removesuffix("/v1"), "headers": headers}


def check(response: "httpx.Response") -> "httpx.Response":
    if response.is_error:
        detail = response.read().decode(errors="replace")[:300]
        with suppress(ValueError, LookupError, TypeError):
            detail = response.json()["error"]["message"]
        raise OSError(f"{response.url} answered {response.status_code}: {detail}")
    return response


def timed_completion(http: "httpx.Client", **fields: object) -> TimedCompletion:
    """Greedy, and timed from sending it."""
    body = fields | {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    started, waited, text = time.perf_counter(), 0.0, ""
    with http.stream("POST", "/v1/completions", json=body) as response:
        for line in check(response).iter_lines():
            if line.startswith("data: {"):
                waited = waited or time.perf_counter() - started
                chunk = json.loads(line.removeprefix("data: "))
                if "error" in chunk:
                    raise OSError(f"{response.url} failed: {chunk['error']['message']}")
                text += "".join(choice["text"] for choice in chunk["choices"])
    usage = chunk["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return TimedCompletion(text, waited, usage["prompt_tokens"], cached)
