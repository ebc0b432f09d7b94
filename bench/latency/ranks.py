"""What dividing a model among ranks gains in time, and saves each rank in memory."""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median
from typing import NamedTuple

from affix.bench.common.documents import real_tokens
from affix.bench.common.engine_options import add_engine_options, listed, open_engine, positive
from affix.bench.common.machine import peak_memory
from affix.bench.latency.contenders import decode, milliseconds
from affix.engine import Layout, Request, Reuse
from affix.engine.models.spec import DEFAULT_MODEL
from affix.utils.tables import aligned


class RankFigures(NamedTuple):
    prefill_seconds: float
    next_token_seconds: float
    peak_bytes: int
    """The host memory of the rank that took most, loading included."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser, DEFAULT_MODEL)
    parser.set_defaults(threads=1)
    add = parser.add_argument
    add("--sizes", type=listed(positive), default=[1, 2], help="default: %(default)s")
    add("--tokens", type=positive, default=512, help="in the prompt (default: %(default)s)")
    add("--rounds", type=positive, default=3, help="default: %(default)s")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    results: dict[int, RankFigures] = {}
    for size in args.sizes:
        # A process of its own, since a peak of memory can't be lowered again.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            results[size] = process.submit(_measure, args, size).result()
    if args.json:
        print(json.dumps({size: own._asdict() for size, own in results.items()}, indent=2))
        return
    first = results[args.sizes[0]]
    rows = [
        [
            str(size),
            *(f"{milliseconds(own[at])} ({first[at] / own[at]:.2f}x)" for at in (0, 1)),
            f"{own.peak_bytes / 2**30:.2f} GiB ({own.peak_bytes / first.peak_bytes:.0%})",
        ]
        for size, own in results.items()
    ]
    print(aligned([["Ranks", "Prefill", "Next token", "A rank's peak memory"], *rows]))


def _measure(args: argparse.Namespace, size: int) -> RankFigures:
    import psutil

    with open_engine(args, tensor_parallel_size=size) as engine:
        if engine.info.diffusion:
            raise ValueError("this benchmark needs a causal model")
        layout = Layout.of_tokens(real_tokens(engine.prompts.tokenizer, None, args.tokens))
        request = Request(layout, reuse=Reuse(cache=False))
        rounds = [decode(engine, [request]) for _ in range(args.rounds)]
        ranks = [psutil.Process(), *psutil.Process().children()]
        return RankFigures(
            median(each.first_token for each in rounds),
            median(each.next_token for each in rounds),
            max(peak_memory(rank.pid) for rank in ranks),
        )
