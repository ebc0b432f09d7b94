"""`affix bench start`: a warm start of `affix serve`, beside loading a bare engine."""

import argparse
import statistics
import subprocess
import sys
import time

from affix.bench.common.server_process import ServerProcess
from affix.engine.models.spec import DEFAULT_MODEL
from affix.utils.option_types import integer

# It exits at once, since the server's time has no exit in it either.
_BARE = "import os, sys; from affix.engine import Engine; Engine(sys.argv[1]); os._exit(0)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=integer(1), default=3)


def run(args: argparse.Namespace) -> None:
    _bare_seconds(args.model)  # Downloads, compiles and fills the page cache.
    rounds = [(_bare_seconds(args.model), _served_seconds(args.model)) for _ in range(args.rounds)]
    bare, served = map(statistics.median, zip(*rounds, strict=True))
    print(f"a bare engine: {bare:.1f} s; affix serve: {served:.1f} s, or {served / bare:.2f}x")


def _bare_seconds(model: str) -> float:
    started = time.perf_counter()
    ended = subprocess.run([sys.executable, "-c", _BARE, model], capture_output=True, text=True)
    if ended.returncode:
        raise ValueError(ended.stderr.strip().rpartition("\n")[2] or "the engine was killed")
    return time.perf_counter() - started


def _served_seconds(model: str) -> float:
    started = time.perf_counter()
    with ServerProcess(model):
        return time.perf_counter() - started
