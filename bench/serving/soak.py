"""`affix bench soak`: a mixed load while processes are killed and frozen, and files are spoiled.

It passes if no request fails, every answer equals the undisturbed one, and memory is flat.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import signal
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from affix.bench.common.random_models import write_tiny_model
from affix.bench.common.server_process import ServerProcess
from affix.bench.serving import load
from affix.bench.serving.load import Json, Outcome, Workload
from affix.bench.serving.serve import working_set_bytes
from affix.engine.models.spec import DEFAULT_MODEL
from affix.utils.option_types import integer, number

# Longer than the ingress waits for a silent replica, and than a replica waits for its store.
_REPLICA_FREEZE_SECONDS = 20
_STORE_FREEZE_SECONDS = 10
_PROMPTS = 32
_FLAT = 0.05
_USERS = 8
_CHANGES_SHOWN = 20
_TINY_VOCABULARY = 512
_SCHEMA = {"type": "object", "properties": {"place": {"type": "string"}}, "required": ["place"]}


@dataclass(frozen=True)
class Faults:
    server: ServerProcess
    http: httpx.AsyncClient
    state: Path

    async def kill_replica(self) -> str:
        id, pid = await self._busy_replica()
        os.kill(pid, signal.SIGKILL)
        return f"killed replica {id}"

    async def freeze_replica(self) -> str:
        id, pid = await self._busy_replica()
        await _freeze(pid, _REPLICA_FREEZE_SECONDS)
        return f"froze replica {id} for {_REPLICA_FREEZE_SECONDS} s"

    async def freeze_store(self) -> str:
        for process in self.server.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if "NodeStore" in "".join(process.cmdline()[:1]):
                    await _freeze(process.pid, _STORE_FREEZE_SECONDS)
                    return f"froze the store for {_STORE_FREEZE_SECONDS} s"
        raise ChildProcessError("the server has no store")

    async def damage_files(self) -> str:
        draw, files = random.Random(0), self._files()
        for index, path in enumerate(files):
            with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                file.seek(draw.randrange(path.stat().st_size))
                file.truncate() if index % 2 else file.write(b"damage")
        return f"altered or cut {len(files)} KV files"

    async def stall_files(self) -> str:
        """Opening a pipe that has no writer never returns."""
        for path in (files := self._files()):
            os.mkfifo(pipe := self.state / "pipe")
            pipe.replace(path)
        return f"stalled {len(files)} KV files"

    def _files(self) -> list[Path]:
        return [path for path in self.state.rglob("*.arrow") if path.is_file()]

    async def _busy_replica(self) -> tuple[str, int]:
        while True:
            for replica in (await self.http.get("/v1/cluster")).json()["replicas"]:
                if replica["running"]:
                    return replica["id"], replica["pid"]
            await asyncio.sleep(0.01)


async def _freeze(pid: int, seconds: float) -> None:
    os.kill(pid, signal.SIGSTOP)
    try:
        await asyncio.sleep(seconds)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, positive = integer(1), number(0.001)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--tiny", action="store_true", help="serve a two-layer model with random weights")
    add("--seconds", type=positive, default=600.0, help="the length of the run (default: 600)")
    add("--rate", type=positive, default=0.5, help="requests a second (default: 0.5)")
    add("--requests", type=count, help=f"instead, send this many, {_USERS} at a time")
    every = "from one fault to the next (default: 120)"
    add("--kill-every", type=positive, default=120.0, metavar="SECONDS", help=every)
    add("--replicas", type=count, default=2)
    add("--words", type=count, default=100, help="in each document (default: 100)")
    add("--max-tokens", type=count, default=32)


def run(args: argparse.Namespace) -> int:
    workload = Workload(words=args.words, max_tokens=args.max_tokens)
    with tempfile.TemporaryDirectory() as scratch:
        model, state = args.model, Path(scratch, "state")
        if args.tiny:
            model = str(write_tiny_model(Path(scratch, "model"), vocabulary=_TINY_VOCABULARY))
        # Small enough that every tier is full, and evicting, from the first minute.
        size = working_set_bytes(model, workload)
        caches = {"device_cache": size // 2, "host_cache": size // 2, "disk_cache": size}
        options = {"replicas": args.replicas, "dtype": "float32", "state_dir": state, **caches}
        with ServerProcess(model, environ=None, **options) as server:
            return int(not asyncio.run(_soak(server, state, [*_prompts(workload)], args)))


def _prompts(workload: Workload) -> Iterator[Json]:
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": _SCHEMA}}
    kinds: list[Json] = [
        {},
        {"anchor_ratio": 0.1},
        {"response_format": form},
        {"temperature": 0.8, "seed": 1, "frequency_penalty": 0.5},
    ]
    for index, body in enumerate(itertools.islice(workload.bodies(), _PROMPTS)):
        if index % 16 == 4:  # Few, since a scored prompt is computed whole each time.
            body |= {"prompt": body.pop("messages")[0]["content"], "echo": True, "logprobs": 1}
        yield body | kinds[index % len(kinds)] | {"ignore_eos": True}


async def _soak(
    server: ServerProcess, state: Path, prompts: list[Json], args: argparse.Namespace
) -> bool:
    async with load.client(server.url) as http:
        expected = await load.in_turns(http, prompts, 1, lambda: None)
        memory: list[int] = []
        faults = asyncio.create_task(_disturb(Faults(server, http, state), args.kill_every, memory))
        try:
            outcomes = await _send(http, prompts, args)
        finally:
            faults.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await faults
        memory.append(_memory(server))
        tiers = (await http.get("/v1/cluster")).json()["tiers"]
    print(", ".join(f"{t['tier']}: {t['hits']:,} hits and {t['errors']:,} errors" for t in tiers))
    return _judge(expected, outcomes, memory, server.log.count("moves on from replica"))


async def _send(
    http: httpx.AsyncClient, prompts: list[Json], args: argparse.Namespace
) -> list[Outcome]:
    """The prompts in a cycle, and their outcomes in that order."""
    bodies, deadline = itertools.cycle(prompts), time.monotonic() + args.seconds
    if args.requests:
        counted = itertools.islice(bodies, args.requests)
        return await load.in_turns(http, counted, _USERS, lambda: None)
    timed = itertools.takewhile(lambda _: time.monotonic() < deadline, bodies)
    return await load.at_rate(http, timed, args.rate, lambda: None)


async def _disturb(faults: Faults, period: float, memory: list[int]) -> None:
    """Notes the memory in use before each fault."""
    started = time.monotonic()
    kinds = [faults.kill_replica, faults.damage_files, faults.freeze_replica]
    kinds += [faults.stall_files, faults.freeze_store]
    for done, fault in enumerate(itertools.cycle(kinds)):
        # The first comes after half a period, so that the last has time to heal.
        await asyncio.sleep(started + (done + 0.5) * period - time.monotonic())
        memory.append(await asyncio.to_thread(_memory, faults.server))
        moment = f"{time.monotonic() - started:4.0f} s  {memory[-1] / 2**20:,.0f} MiB in use"
        print(f"{moment}; {await fault()}", flush=True)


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
    changed = [
        f"request {number}, of prompt {number % len(expected)}: {got.text!a}, not {wanted.text!a}"
        for number, (got, wanted) in enumerate(zip(outcomes, itertools.cycle(expected)))
        if not got.error and got.text != wanted.text
    ]
    growth = memory[-1] / memory[0] - 1
    slowest = max((outcome.first_token_seconds for outcome in outcomes), default=0)
    print(f"{len(outcomes):,} requests: {len(errors)} failed, {len(changed)} answers changed")
    print(f"{moved} moved to another replica; the slowest first token took {slowest:.2f} s")
    print(f"memory: {', '.join(f'{size / 2**20:,.0f}' for size in memory)} MiB ({growth:+.1%})")
    for error in set(errors):
        print(f"failed: {error}")
    for change in changed[:_CHANGES_SHOWN]:
        print(f"changed: {change}")
    return not errors and not changed and growth < _FLAT
