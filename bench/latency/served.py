"""Times the first token through Affix's HTTP API."""

import argparse
import json
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median

import httpx
import torch

from affix.bench.common.documents import Documents
from affix.bench.latency.contenders import Served, cached_first_token, check_cached
from affix.engine.engine import Engine
from affix.engine.text.parts import Part

_WARM_UP_REQUESTS = 3
# For the other side's idle threads to stop spinning.
SETTLING_SECONDS = 0.05


@contextmanager
def connect(url: str, api_key: str | None = None) -> Iterator[httpx.Client]:
    """A failed exchange becomes an OSError that names the server."""
    base = url.rstrip("/").removesuffix("/v1")
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        with httpx.Client(base_url=base, headers=headers, timeout=3600, trust_env=False) as http:
            yield http
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OSError(f"{url}: {error}") from error


def check(response: httpx.Response) -> httpx.Response:
    if response.is_error:
        detail = response.read().decode(errors="replace")[:300]
        raise OSError(f"{response.url} answered {response.status_code}: {detail}")
    return response


def served_first_token(args: argparse.Namespace, engine: Engine, documents: Documents) -> Served:
    """Medians, at `args.url` or else on an `affix serve` with the engine's settings."""
    with _server(args, engine) as url, connect(url, args.api_key) as http:
        # Under a new salt, a server that has seen this benchmark doesn't know its questions.
        salt, served, overheads = uuid.uuid4().hex, [], []
        for _ in range(_WARM_UP_REQUESTS):
            _ask(http, documents.prompt(), salt)
        for _ in range(7 * args.rounds):
            time.sleep(SETTLING_SECONDS)
            local = cached_first_token(engine, documents)
            time.sleep(SETTLING_SECONDS)
            seconds, cached = _ask(http, documents.prompt(), salt)
            check_cached(cached, documents.cached_tokens)
            served.append(seconds)
            overheads.append(seconds - local)
    return Served(median(served), median(overheads))


@contextmanager
def _server(args: argparse.Namespace, engine: Engine) -> Iterator[str]:
    if args.url:
        yield args.url
        return
    from affix.bench.common.server_process import ServerProcess

    names = ("revision", "device", "device_cache", "quantization", "kv_dtype")
    options = {name: getattr(args, name) for name in names}
    options |= {"dtype": engine.info.dtype, "threads": torch.get_num_threads()}
    kernels = {name: value for name, value in os.environ.items() if name.startswith("AFFIX_NATIVE")}
    with ServerProcess(args.model, environ=kernels, **options) as server:
        yield server.url


def _ask(http: httpx.Client, parts: Sequence[Part], salt: str) -> tuple[float, int]:
    """The time from sending the documents' text to the first token, and the cached tokens."""
    body = {
        "prompt": [{"type": "text", "text": part.text, "span": part.span} for part in parts],
        "cache_salt": salt,
        "max_tokens": 1,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    started, seconds, cached = time.perf_counter(), 0.0, 0
    with http.stream("POST", "/v1/completions", json=body) as response:
        for line in check(response).iter_lines():
            if line.startswith("data: {"):
                seconds = seconds or time.perf_counter() - started
                chunk = json.loads(line.removeprefix("data:"))
                if "error" in chunk:
                    raise OSError(f"{response.url} failed: {chunk['error']}")
                if usage := chunk.get("usage"):
                    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return seconds, cached
