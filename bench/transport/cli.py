"""`affix bench transport`: first-token time and CPU per token, with no model behind them."""

import argparse
import asyncio
import logging
import os
from importlib.metadata import version
from statistics import median
from typing import TYPE_CHECKING

from affix.cluster.launch.ray_local import local_ray, usable_cpus
from affix.cluster.option_types import argument_type, integer
from affix.policies.formats.tables import aligned

if TYPE_CHECKING:
    from affix.bench.transport.rounds import CarrierTimes

# Serve's fastest settings, which it reads on import.
_SERVE_ENVIRONMENT = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    # These two are for HTTP clients, not for handles, and would open ports.
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, argument_type(integer(1))
    add("--streams", type=count, nargs="+", default=[1, 8, 32], help="answers at a time")
    add("--tokens", type=count, default=64, help="in each answer")
    add("--rounds", type=count, default=5, help="how often each is timed")


def run(args: argparse.Namespace) -> None:
    times = _measure(args.streams, args.tokens, args.rounds)
    print(f"Ray {version('ray')}, grpcio {version('grpcio')}, {usable_cpus()} cores")
    print(f"Medians of {args.rounds} rounds, with the range of the CPU per token")
    headings = ["", "first token", *(f"CPU/token, {streams} at a time" for streams in args.streams)]
    rows = [
        [
            name,
            f"{median(measured.first_token) * 1e3:.2f} ms",
            *(_microseconds(measured.cpu_per_token[streams]) for streams in args.streams),
        ]
        for name, measured in times.items()
    ]
    ours = times.pop("Affix")
    for name, rival in times.items():
        shares = (
            1 - median(ours.cpu_per_token[streams]) / median(rival.cpu_per_token[streams])
            for streams in args.streams
        )
        seconds = median(rival.first_token) - median(ours.first_token)
        rows.append(
            [f"saved over {name}", f"{seconds * 1e3:.2f} ms", *map("{:.0%}".format, shares)]
        )
    print(aligned([headings, *rows], labels=1))


def _measure(loads: list[int], tokens: int, rounds: int) -> dict[str, "CarrierTimes"]:
    os.environ.update(_SERVE_ENVIRONMENT)
    with local_ray():
        from ray import serve
        from uvicorn.loops.auto import auto_loop_factory

        from affix.bench.transport.carriers import PacedReplica
        from affix.bench.transport.rounds import time_carriers

        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno > logging.INFO)
        serve.start(proxy_location="Disabled")
        deployment = serve.deployment(PacedReplica).options(
            max_ongoing_requests=1000, logging_config={"enable_access_log": False}
        )
        replica = serve.run(deployment.bind(), route_prefix=None)
        # The event loop that an ingress has.
        with asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
            return runner.run(time_carriers(replica, loads, tokens, rounds))


def _microseconds(samples: list[float]) -> str:
    return f"{median(samples) * 1e6:.0f} µs ({min(samples) * 1e6:.0f}-{max(samples) * 1e6:.0f})"
