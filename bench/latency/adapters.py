"""How much longer a batch takes when its requests use several LoRA adapters."""

import argparse
import statistics
import tempfile
from itertools import cycle, islice
from pathlib import Path

from affix.bench.common import engine_options
from affix.bench.common.engine_options import describe_engine, open_engine, positive, print_results
from affix.bench.common.random_models import random_adapter
from affix.bench.latency.contenders import check_model, decode, milliseconds
from affix.engine import Layout, Lora, Request, Reuse
from affix.engine.models.spec import DEFAULT_MODEL
from affix.utils.tables import aligned

_STEPS = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    engine_options.add_engine_options(parser, DEFAULT_MODEL)
    add = parser.add_argument
    add("--adapters", type=positive, default=4, help="default: %(default)s")
    add("--ranks", type=engine_options.listed(positive), default=[8, 16], help="default: 8,16")
    add("--batch", type=positive, default=8, help="default: %(default)s")
    add("--prompt-tokens", type=positive, default=64, help="default: %(default)s")
    add("--repeats", type=positive, default=5, help="default: %(default)s")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    with open_engine(args) as engine, tempfile.TemporaryDirectory() as scratch:
        check_model(engine)
        cases: dict[str, list[Lora | None]] = {"none": [None]}
        for rank in args.ranks:
            folders = (Path(scratch, f"{rank}-{each}") for each in range(args.adapters))
            name = f"{args.adapters} of rank {rank}"
            cases[name] = [random_adapter(engine.spec, rank, folder) for folder in folders]
        layout = Layout.of_tokens([at % engine.info.vocab_size for at in range(args.prompt_tokens)])

        def timed(adapters: list[Lora | None]) -> tuple[float, float]:
            own = islice(cycle(adapters), args.batch)
            requests = [Request(layout, reuse=Reuse(cache=False), adapter=each) for each in own]
            prefill, token, _ = decode(engine, requests, _STEPS)
            return prefill, token * args.batch

        # In turns, so that a machine's slow spells fall on all. The first turn warms up.
        turns = [[*map(timed, cases.values())] for _ in range(args.repeats + 1)]
        setup = describe_engine(engine) | {"batch": args.batch}
    figures = {
        name: [statistics.median(times) for times in zip(*runs, strict=True)]
        for name, *runs in zip(cases, *turns[1:], strict=True)
    }
    rows = [["Adapters", "Prefill", "Ratio", "A decoding step", "Ratio"]]
    for name, own in figures.items():
        pairs = zip(own, figures["none"], strict=True)
        rows.append([name, *(x for a, b in pairs for x in (milliseconds(a), f"{a / b:.2f}x"))])
    print_results(args, setup, {"prefill_and_step_seconds": figures}, aligned(rows))
