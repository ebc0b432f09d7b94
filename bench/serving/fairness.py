"""`affix bench fairness`: what one tenant's heavy use does to another's short requests."""

import argparse
import asyncio
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import httpx

from affix.bench.common.random_models import VOCABULARY, write_tiny_model
from affix.bench.common.server_process import ServerProcess
from affix.bench.serving import load
from affix.bench.serving.load import Json
from affix.utils.http_client import check
from affix.utils.tables import table

Heavy = Callable[[httpx.AsyncClient], Awaitable[object]]

_KEYS = {"heavy-tenant-key": "heavy", "light-tenant-key": "light"}
_ROUNDS_ALONE = 20
_PAUSE_SECONDS = 0.05
_numbers = itertools.count()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--same-tenant", action="store_true", help="send the short requests with the same key")
    add("--json", action="store_true", help="print JSON, not a table")


def run(args: argparse.Namespace) -> None:
    results: list[Json] = []
    heavy_key, light_key = _KEYS
    with tempfile.TemporaryDirectory() as scratch:
        keys = Path(scratch, "keys.json")
        keys.write_text(json.dumps(_KEYS))
        for diffusion, callers in ((False, _CAUSAL_CALLERS), (True, _DIFFUSION_CALLERS)):
            model = write_tiny_model(Path(scratch, str(diffusion)), diffusion)
            with ServerProcess(model, keys_file=keys, dtype="float32") as server:
                heavy = load.client(server.url, heavy_key)
                light = load.client(server.url, heavy_key if args.same_tenant else light_key)
                results += asyncio.run(_measure(heavy, light, callers, 64 if diffusion else 8))
    print(json.dumps(results, indent=2) if args.json else table([*map(_shown, results)], ""))


async def _measure(
    heavy: httpx.AsyncClient, light: httpx.AsyncClient, callers: dict[str, Heavy], tokens: int
) -> list[Json]:
    async def short_request() -> float:
        started = time.perf_counter()
        await _complete(light, max_tokens=tokens)
        return time.perf_counter() - started

    results = []
    async with heavy, light:
        for name, caller in callers.items():
            alone = statistics.median([await short_request() for _ in range(_ROUNDS_ALONE)])
            started, beside = time.perf_counter(), list[float]()
            calling = asyncio.ensure_future(caller(heavy))
            while not beside or not calling.done():
                await asyncio.sleep(_PAUSE_SECONDS)
                beside.append(await short_request())
            await calling
            result = {
                "caller": name,
                "caller_seconds": time.perf_counter() - started,
                "short_requests": len(beside),
                "alone_seconds": alone,
                "median_seconds": statistics.median(beside),
                "worst_seconds": max(beside),
            }
            results.append(result)
    return results


def _shown(result: Json) -> dict[str, object]:
    times = {"ALONE": "alone_seconds", "MEDIAN": "median_seconds", "WORST": "worst_seconds"}
    return {
        "HEAVY CALLER": result["caller"],
        "IT TOOK": f"{result['caller_seconds']:.1f} s",
        "SHORT REQUESTS": result["short_requests"],
    } | {title: f"{1000 * result[key]:,.0f} ms" for title, key in times.items()}


async def _complete(http: httpx.AsyncClient, **fields: object) -> None:
    body = {"prompt": f"{next(_numbers)}. Is the dock open?", "max_tokens": 8, "ignore_eos": True}
    check(await http.post("/v1/completions", json=body | fields))


def _new_spans(count: int) -> list[Json]:
    spans = [{"type": "text", "text": f"{next(_numbers)};", "span": True} for _ in range(count)]
    return [*spans, {"type": "text", "text": "Why?"}]


async def _large_schema(http: httpx.AsyncClient) -> None:
    properties = {f"p{number}": {"type": "boolean"} for number in range(5000)}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    form = {"type": "json_schema", "json_schema": {"name": "large", "schema": schema}}
    await _complete(http, n=32, response_format=form)


async def _warm_modules(http: httpx.AsyncClient) -> None:
    modules = "".join(f'<module name="m{n}">Note {n}.</module>' for n in range(2000))
    schema = f'<schema name="notes">{modules}</schema>'
    check(await http.put("/v1/schemas/notes", params={"warm": True}, content=schema))


async def _successive_spans(http: httpx.AsyncClient) -> None:
    for _ in range(3):
        await _complete(http, prompt=_new_spans(1000))


async def _one_token_loops(http: httpx.AsyncClient) -> None:
    async def loop() -> None:
        for _ in range(200):
            await _complete(http, max_tokens=1)

    await asyncio.gather(*(loop() for _ in range(8)))


_CAUSAL_CALLERS: dict[str, Heavy] = {
    "A JSON schema of 5,000 properties, n 32": _large_schema,
    "Warming 2,000 tiny modules": _warm_modules,
    "1,000 new tiny spans, three times": _successive_spans,
    "49,152 logit biases, n 128": lambda http: _complete(
        http, n=128, logit_bias=dict.fromkeys(range(VOCABULARY), 1)
    ),
    "1,024 spans, n 32": lambda http: _complete(http, n=32, prompt=_new_spans(1024)),
    "8 prompts, n 128": lambda http: _complete(
        http, n=128, prompt=[f"Question {number}?" for number in range(8)]
    ),
}
_DIFFUSION_CALLERS: dict[str, Heavy] = {"Diffusion: 8 loops of one token": _one_token_loops}
