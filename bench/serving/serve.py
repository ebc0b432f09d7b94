"""`affix bench serve`: first-token percentiles, throughput and hit rates under a seeded load."""

import argparse
import asyncio
import itertools
import json
import os
import sys
import time
from collections import Counter

import httpx
import numpy as np
from tqdm import tqdm

from affix.bench.common.server_process import ServerProcess
from affix.bench.serving import load
from affix.bench.serving.load import Json, Outcome, Workload
from affix.engine.models.spec import DEFAULT_MODEL
from affix.policies.routing import make_router
from affix.utils.option_types import integer, names, number
from affix.utils.tables import table

_TIERS = ("device", "host", "disk", "computed")
_PAGE = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, positive = integer(1), number(0.001)
    add = parser.add_argument
    add("--url", default=os.environ.get("AFFIX_URL", "http://127.0.0.1:8000"))
    add("--api-key", default=os.environ.get("AFFIX_API_KEY"))
    add("--model", help="the name to ask for (default: the server's first)")
    add("--documents", type=count, default=24, help="in the working set (default: 24)")
    add("--words", type=count, default=200, help="in each document (default: 200)")
    add("--per-request", type=count, nargs="+", default=[3], help="documents; one run for each")
    add("--zipf", type=number(0, 10), default=1.0, help="0 is uniform (default: 1)")
    add("--max-tokens", type=count, default=8)
    add("--requests", type=count, default=200, help="measured in each run (default: 200)")
    add("--warmup", type=integer(0), default=100, help="sent first (default: 100)")
    add("--concurrency", type=count, default=2, help="users who wait for answers (default: 2)")
    add("--rate", type=positive, help="requests a second, arriving at random, in place of users")
    add("--plain", action="store_true", help="mark no spans, for servers other than Affix")
    add("--seed", type=int, default=0)
    add("--json", action="store_true", help="print JSON rather than a table")
    add = parser.add_argument_group("starting servers in place of --url").add_argument
    add("--routing", type=names, metavar="A,B", help="serve --model once with each policy")
    add("--replicas", type=count, default=2)
    add("--working-set", type=positive, default=1.5, help="in one replica's device caches")


def run(args: argparse.Namespace) -> int:
    shared = {name: getattr(args, name) for name in ("documents", "words", "zipf", "max_tokens")}
    # Each run has documents of its own, and finds nothing that another left.
    workloads = [
        Workload(**shared, per_request=count, seed=args.seed + offset, spans=not args.plain)
        for offset, count in enumerate(args.per_request)
    ]
    if args.routing:
        rows = _compare_routing(args, workloads)
    else:
        rows = [asyncio.run(_measure(args.url, args, workload)) for workload in workloads]
    print(json.dumps(rows, indent=2) if args.json else _table(rows))
    for error in {error for row in rows for error in row["errors"]}:
        print(f"failed: {error}", file=sys.stderr)
    return int(any(row["failed"] for row in rows))


def summarize(outcomes: list[Outcome], seconds: float) -> Json:
    answered = [outcome for outcome in outcomes if not outcome.error]
    errors = Counter(outcome.error for outcome in outcomes if outcome.error)
    if not answered:
        raise ValueError(f"every request failed: {errors.most_common(1)[0][0]}")
    waits = [1000 * outcome.first_token_seconds for outcome in answered]
    spans = sum((outcome.span_tokens for outcome in answered), Counter[str]())
    prompt_tokens = sum(outcome.prompt_tokens for outcome in answered)
    return {
        "requests": len(outcomes),
        "failed": errors.total(),
        "errors": dict(errors),
        "first_token_ms": {f"p{p}": float(np.percentile(waits, p)) for p in (50, 95, 99)},
        "requests_per_second": len(answered) / seconds,
        "tokens_per_second": sum(outcome.completion_tokens for outcome in answered) / seconds,
        "cached_share": sum(outcome.cached_tokens for outcome in answered) / max(1, prompt_tokens),
        "span_share": {tier: spans[tier] / spans.total() for tier in _TIERS if spans},
    }


def working_set_bytes(model: str, workload: Workload) -> int:
    """The float32 KV of all the workload's documents, in whole pages."""
    from affix.engine.models.checkpoint import inspect_model
    from affix.engine.text.builder import PromptBuilder

    spec = inspect_model(model)
    spans = map(PromptBuilder(spec).span, workload.texts())
    tokens = sum(-(-len(span.encoding.tokens) // _PAGE) * _PAGE for span in spans if span)
    return tokens * spec.kv_shape("float32").bytes_per_token


async def _measure(url: str, args: argparse.Namespace, workload: Workload) -> Json:
    async with load.client(url, args.api_key) as http:
        model = await _model_name(http, None if args.routing else args.model)
        bodies = ({**body, "model": model} for body in workload.bodies())
        with tqdm(total=args.warmup + args.requests, leave=False, disable=None) as bar:
            warmup = itertools.islice(bodies, args.warmup)
            await load.in_turns(http, warmup, args.concurrency, bar.update)
            measured, started = itertools.islice(bodies, args.requests), time.perf_counter()
            if args.rate:
                outcomes = await load.at_rate(http, measured, args.rate, bar.update)
            else:
                outcomes = await load.in_turns(http, measured, args.concurrency, bar.update)
    summary = summarize(outcomes, time.perf_counter() - started)
    return {"per_request": workload.per_request, **summary}


async def _model_name(http: httpx.AsyncClient, given: str | None) -> str:
    try:
        models = (await http.get("/v1/models")).raise_for_status().json()
        return given or str(models["data"][0]["id"])
    except (httpx.HTTPError, ValueError, LookupError) as error:
        reason = str(error).partition("\n")[0]
        raise ConnectionError(f"no OpenAI-compatible server at {http.base_url}: {reason}") from None


def _compare_routing(args: argparse.Namespace, workloads: list[Workload]) -> list[Json]:
    for policy in args.routing:
        make_router(policy)
    model = args.model or DEFAULT_MODEL
    cache = int(working_set_bytes(model, workloads[0]) / args.working_set)
    rows = []
    for policy in args.routing:
        print(f"Starting {args.replicas} replicas with {policy} routing", file=sys.stderr)
        options = {"replicas": args.replicas, "device_cache": cache, "dtype": "float32"}
        with ServerProcess(model, environ=None, routing=policy, **options) as server:
            for workload in workloads:
                figures = asyncio.run(_measure(server.url, args, workload))
                rows.append({"routing": policy, **figures})
                print(_table(rows[-1:]), file=sys.stderr)  # An interrupted run keeps these.
    return sorted(rows, key=lambda row: row["per_request"])


def _table(rows: list[Json]) -> str:
    return table([*map(_shown, rows)], "", labels=int("routing" in rows[0]))


def _shown(row: Json) -> Json:
    shares = row["span_share"]
    return {
        **({"routing": row["routing"]} if "routing" in row else {}),
        "documents": row["per_request"],
        **{f"{name} ms": f"{value:.0f}" for name, value in row["first_token_ms"].items()},
        "req/s": f"{row['requests_per_second']:.1f}",
        "tok/s": f"{row['tokens_per_second']:.0f}",
        "cached": f"{row['cached_share']:.1%}",
        **{tier: f"{shares[tier]:.1%}" if shares else "-" for tier in _TIERS},
        "failed": row["failed"],
    }
