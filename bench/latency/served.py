"""Times the first token through Affix's HTTP API."""

import argparse
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median

import httpx
import torch

from affix.bench.common.documents import Documents
from affix.bench.common.engine_options import engine_settings
from affix.bench.latency.contenders import Served, cached_first_token, check_cached, reused_tokens
from affix.engine.engine import Engine
from affix.engine.text.parts import Part
from affix.utils.http_client import TimedCompletion, connection, timed_completion

_WARM_UP_REQUESTS = 3
# For the other side's idle threads to stop spinning.
SETTLING_SECONDS = 0.05


@contextmanager
def connect(url: str, api_key: str | None = None) -> Iterator[httpx.Client]:
    """A failed exchange becomes an OSError that names the server."""
    try:
        with httpx.Client(**connection(url, api_key), timeout=3600, trust_env=False) as http:
            yield http
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OSError(f"{url}: {error}") from error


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
            _, seconds, _, cached = _ask(http, documents.prompt(), salt)
            check_cached(cached, reused_tokens(engine, documents))
            served.append(seconds)
            overheads.append(seconds - local)
    return Served(median(served), median(overheads))


@contextmanager
def _server(args: argparse.Namespace, engine: Engine) -> Iterator[str]:
    if args.url:
        yield args.url
        return
    from affix.bench.common.server_process import ServerProcess

    options = engine_settings(args) | {"dtype": engine.info.dtype}
    options["threads"] = torch.get_num_threads()
    kernels = {name: value for name, value in os.environ.items() if name.startswith("AFFIX_NATIVE")}
    with ServerProcess(args.model, environ=kernels, **options) as server:
        yield server.url


def _ask(http: httpx.Client, parts: Sequence[Part], salt: str) -> TimedCompletion:
    prompt = [{"type": "text", "text": part.text, "span": part.span} for part in parts]
    return timed_completion(http, prompt=prompt, cache_salt=salt, max_tokens=1)
