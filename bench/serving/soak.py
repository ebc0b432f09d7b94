"""`affix bench soak`: a steady load while replicas are killed in the middle of their answers.

It passes if no request fails, every answer equals the undisturbed one, and memory is flat.
"""

import argparse
import asyncio
import contextlib
import itertools
import math
import os
import signal
import time

import httpx
import psutil

from affix.bench.common.server_process import ServerProcess
from affix.bench.serving import load
from affix.bench.serving.load import Json, Outcome, Workload
from affix.bench.serving.serve import working_set_bytes
from affix.cluster.option_types import argument_type, integer, number
from affix.engine.models.spec import DEFAULT_MODEL

_PROMPTS = 32
_FLAT = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, positive = argument_type(integer(1)), argument_type(number(0.001))
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--seconds", type=positive, default=600.0, help="the length of the run (default: 600)")
    add("--kill-every", type=positive, default=120.0, metavar="SECONDS", help="(default: 120)")
    add("--replicas", type=count, default=2)
    add("--rate", type=positive, default=0.5, help="requests a second (default: 0.5)")
    add("--words", type=count, default=100, help="in each document (default: 100)")
    add("--max-tokens", type=count, default=32)


def run(args: argparse.Namespace) -> int:
    workload = Workload(words=args.words, max_tokens=args.max_tokens)
    # Small enough that every tier is full, and evicting, from the first minute.
    size = working_set_bytes(args.model, workload)
    caches = {"device_cache": size // 2, "host_cache": size // 2, "disk_cache": size}
    options = {"replicas": args.replicas, "dtype": "float32", **caches}
    with ServerProcess(args.model, environ=None, **options) as server:
        return int(not asyncio.run(_soak(server, workload, args)))


async def _soak(server: ServerProcess, workload: Workload, args: argparse.Namespace) -> bool:
    prompts = [
        {**body, "ignore_eos": True} for body in itertools.islice(workload.bodies(), _PROMPTS)
    ]
    async with load.client(server.url) as http:
        expected = await load.in_turns(http, prompts, 1, lambda: None)
        deadline = time.monotonic() + args.seconds
        bodies = itertools.takewhile(
            lambda _: time.monotonic() < deadline, itertools.cycle(prompts)
        )
        outcomes, memory = await asyncio.gather(
            load.at_rate(http, bodies, args.rate, lambda: None), _disturb(server, http, args)
        )
    return _judge(expected, outcomes, memory, server.log.count("moves on from replica"))


async def _disturb(
    server: ServerProcess, http: httpx.AsyncClient, args: argparse.Namespace
) -> list[int]:
    """Returns the memory in use before each kill, and at the end."""
    started, memory = time.monotonic(), []
    # The first kill comes after half a period, so that the last has time to heal.
    kills = math.ceil(args.seconds / args.kill_every - 0.5)
    for kill in range(kills):
        await asyncio.sleep(started + (kill + 0.5) * args.kill_every - time.monotonic())
        memory.append(await asyncio.to_thread(_memory, server))
        replica = await _busy_replica(http, started + args.seconds)
        if replica:
            os.kill(replica["pid"], signal.SIGKILL)
            print(
                f"{time.monotonic() - started:4.0f} s  {memory[-1] / 2**20:,.0f} MiB in use; "
                f"killed replica {replica['id']}",
                flush=True,
            )
    await asyncio.sleep(started + args.seconds - time.monotonic())
    return [*memory, _memory(server)]


async def _busy_replica(http: httpx.AsyncClient, deadline: float) -> Json | None:
    while time.monotonic() < deadline:
        for replica in (await http.get("/v1/cluster")).json()["replicas"]:
            if replica["running"]:
                return dict(replica)
        await asyncio.sleep(0.01)
    return None


def _memory(server: ServerProcess) -> int:
    """Of all its processes, with shared pages counted once where the system can tell."""
    total = 0
    for process in server.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            usage = process.memory_full_info()
            total += getattr(usage, "pss", usage.rss)
    return total


def _judge(expected: list[Outcome], outcomes: list[Outcome], memory: list[int], moved: int) -> bool:
    errors = [outcome.error for outcome in (*expected, *outcomes) if outcome.error]
    pairs = zip(outcomes, itertools.cycle(expected))
    changed = sum(not got.error and got.text != wanted.text for got, wanted in pairs)
    growth = memory[-1] / memory[0] - 1
    slowest = max((outcome.first_token_seconds for outcome in outcomes), default=0)
    print(f"{len(outcomes):,} requests: {len(errors)} failed, {changed} answers changed")
    print(f"{moved} moved to another replica; the slowest first token took {slowest:.2f} s")
    print(f"memory: {', '.join(f'{size / 2**20:,.0f}' for size in memory)} MiB ({growth:+.1%})")
    for error in set(errors):
        print(f"failed: {error}")
    return not errors and not changed and growth < _FLAT
