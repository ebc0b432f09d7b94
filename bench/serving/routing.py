"""`affix bench routing`: routing policies where no host can hold the corpus, live and simulated.

Each replica has a Ray node, and so a host tier, of its own. All share this machine's cores.
"""

import argparse
import asyncio
import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from affix.bench.common.random_models import WITH_REAL_KV, write_tiny_model
from affix.bench.common.ray_nodes import LocalNodes
from affix.bench.common.server_process import ServerProcess
from affix.bench.latency.costs import measure_costs
from affix.bench.serving import load
from affix.bench.serving.load import Conversations, Json, Workload
from affix.bench.serving.serve import summarize
from affix.engine import Engine
from affix.policies import DEFAULT_EVICTION
from affix.policies.costs import Costs
from affix.policies.routing import make_router
from affix.policies.simulator import Case, read_trace, replay
from affix.policies.simulator.trace import Trace
from affix.utils.option_types import integer, names
from affix.utils.tables import table


class _Traffic(NamedTuple):
    name: str
    bodies: Iterator[Json]
    rate: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--routing", type=names, default=["ttft", "round-robin", "dynamo"], metavar="A,B")
    add("--replicas", type=integer(2), default=4, help="default: %(default)s")
    add("--device-tokens", type=integer(4096), default=8192, help="each holds (default: 8192)")
    add("--host-tokens", type=integer(0), default=2048, help="each holds (default: 2048)")
    add("--warmup", type=integer(0), default=80, help="requests sent first (default: 80)")
    add("--requests", type=integer(1), default=160, help="then measured (default: 160)")
    add("--then", metavar="COMMAND", help="also run this on each server, with {url} for its own")
    add("--json", action="store_true", help="print JSON rather than a table")


def run(args: argparse.Namespace) -> int:
    for policy in args.routing:
        make_router(policy)
    rows, statuses = [], []
    with tempfile.TemporaryDirectory() as scratch:
        model = write_tiny_model(Path(scratch, "model"), vocabulary=512, shape=WITH_REAL_KV)
        with Engine(model, dtype="float32", device="cpu", threads=1, device_cache=2**28) as engine:
            costs = measure_costs(engine, 1024, Path(scratch))
        device, host = (
            n * costs.kv_bytes_per_token for n in (args.device_tokens, args.host_tokens)
        )
        with LocalNodes(object_store_memory=2 * host + 2**28) as nodes:
            for _ in range(args.replicas):
                nodes.add_node(num_cpus=1)
            for number, policy in enumerate(args.routing):
                print(f"Starting {args.replicas} replicas with {policy} routing", file=sys.stderr)
                recording = Path(scratch, f"trace-{number}.jsonl")
                server = ServerProcess(
                    model,
                    environ=None,
                    ray_address=nodes.address,
                    replicas=args.replicas,
                    routing=policy,
                    record_trace=recording,
                    served_model_name="tiny",
                    dtype="float32",
                    threads=1,
                    device_cache=device,
                    host_cache=host,
                    disk_cache=0,
                )
                with server:
                    live = [
                        asyncio.run(_measure(server.url, each, args)) for each in _traffic(args)
                    ]
                    if args.then:
                        words = shlex.split(args.then.replace("{url}", server.url))
                        statuses.append(subprocess.run(words, stdout=sys.stderr).returncode)
                trace = read_trace(recording)
                for index, row in enumerate(live):
                    simulated = _simulate(trace, index, policy, costs, args)
                    rows.append({"routing": policy, **row, "simulated": simulated})
                    print(_table(rows[-1:]), file=sys.stderr)  # An interrupted run keeps these.
    rows.sort(key=lambda row: row["traffic"])
    print(json.dumps(rows, indent=2) if args.json else _table(rows))
    return int(any(statuses) or any(row["failed"] for row in rows))


def _traffic(args: argparse.Namespace) -> list[_Traffic]:
    """The last fits every device. By default the others are three times what one host holds."""
    documents = Workload(documents=25 * args.replicas, words=50, max_tokens=2)
    return [
        _Traffic("agents", Conversations(agents=9 * args.replicas, max_tokens=2).bodies(), 2.5),
        _Traffic("documents", documents.bodies(), 3),
        _Traffic("few documents", replace(documents, documents=8, seed=1).bodies(), 8),
    ]


async def _measure(url: str, traffic: _Traffic, args: argparse.Namespace) -> Json:
    async with load.client(url) as http:
        await load.in_turns(http, islice(traffic.bodies, args.warmup), 2, lambda: None)
        bodies, started = islice(traffic.bodies, args.requests), time.perf_counter()
        outcomes = await load.at_rate(http, bodies, traffic.rate, lambda: None)
    summary = summarize(outcomes, time.perf_counter() - started)
    computed = sum(each.prompt_tokens - each.cached_tokens for each in outcomes)
    return {"traffic": traffic.name, "computed_tokens": computed, **summary}


def _simulate(
    trace: Trace, index: int, policy: str, costs: Costs, args: argparse.Namespace
) -> Json:
    """The simulator routes the same arrivals by itself, and counts those that were measured."""
    end = (index + 1) * (args.warmup + args.requests)
    calls = [
        call._replace(query=at >= end - args.requests) for at, call in enumerate(trace.calls[:end])
    ]
    device, host = (n // trace.block_tokens for n in (args.device_tokens, args.host_tokens))
    fleet = {"replicas": args.replicas, "replicas_per_node": 1}
    case = Case(DEFAULT_EVICTION, device, host, routing=policy, admission="engine", **fleet)
    figures = replay(replace(trace, calls=calls), case, costs)
    return {
        "computed_tokens": figures["tokens"] - figures["usable_token_hits"],
        "p95_ms": figures["modelled_ttft_p95_ms"],
    }


def _table(rows: list[Json]) -> str:
    shown = [
        {
            "traffic": row["traffic"],
            "routing": row["routing"],
            "computed tokens": f"{row['computed_tokens']:,}",
            "simulated": f"{row['simulated']['computed_tokens']:,}",
            **{f"{p} ms": f"{row['first_token_ms'][p]:.0f}" for p in ("p50", "p95")},
            "simulated p95": f"{row['simulated']['p95_ms']:.0f}",
            "failed": row["failed"],
        }
        for row in rows
    ]
    return table(shown, "", labels=2)
