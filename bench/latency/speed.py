"""Affix beside other engines and the machine's limit."""

import argparse
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from affix.bench.common import engine_options
from affix.bench.common.documents import Documents
from affix.bench.common.engine_options import listed, open_engine, positive, print_results
from affix.bench.common.machine import Limits, measure_machine
from affix.bench.latency.contenders import Transformers, check_model, milliseconds
from affix.bench.latency.race import LIMIT, OURS, Race, Seconds
from affix.bench.latency.rivals import BATCH_ANSWER_TOKENS, SETTINGS, connect, started_rivals
from affix.bench.latency.sweep import CONTEXTS, plot_sweep, sweep
from affix.engine.engine import Engine
from affix.engine.models.checkpoint import fetch_weights
from affix.engine.models.spec import DEFAULT_MODEL
from affix.utils.tables import aligned


def add_arguments(parser: argparse.ArgumentParser) -> None:
    engine_options.add_engine_options(parser, DEFAULT_MODEL)
    add = parser.add_argument
    add("--text", type=Path, help="a text file (default: Python's language reference)")
    add("--spans", type=positive, default=4, help="default: %(default)s")
    add("--span-tokens", type=positive, default=1024, help="default: %(default)s")
    add("--question-tokens", type=positive, default=32, help="default: %(default)s")
    add("--batch", type=positive, default=16, help="concurrent requests (default: %(default)s)")
    add("--rounds", type=positive, default=3, help="of full prefills (default: %(default)s)")
    add("--warm-only", action="store_true", help="skip Affix's cold prefill, and reordering")
    add("--json", action="store_true", help="print JSON")
    add("--openvino", action="store_true", help="also time OpenVINO GenAI, if MODEL is a GGUF file")
    http = parser.add_argument_group("through HTTP")
    add = http.add_mutually_exclusive_group().add_argument
    add("--url", help="a server of the same model (default: start `affix serve`)")
    add("--no-http", action="store_true", help="in process only, without Ray")
    http.add_argument("--api-key", default=os.environ.get("AFFIX_API_KEY"), help="for --url")
    peer = parser.add_argument_group("llama.cpp")
    add = peer.add_mutually_exclusive_group().add_argument
    add("--llama-url", help="a running llama-server, on the same weights")
    add("--llama-server", metavar="BINARY", help="started with each of the settings")
    add = peer.add_argument
    add("--gguf", type=Path, action="append", help="its weights, unless MODEL is a GGUF file")
    settings = f"options to try; may be repeated (default: {', '.join(map(repr, SETTINGS))})"
    add("--llama-settings", action="append", metavar="OPTIONS", help=settings)
    add = parser.add_argument_group("first token by context and cached share").add_argument
    add("--plot", type=Path, metavar="FILE", help="measure it, and draw it here")
    add("--contexts", type=listed(positive), default=CONTEXTS, help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    path = Path(args.model).expanduser()
    is_gguf = path.is_file() or (":" in args.model and not path.exists())
    _check_options(args, is_gguf)
    with open_engine(args) as engine:
        check_model(engine)
        sizes = args.spans, args.span_tokens, args.question_tokens
        needed = sizes[0] * sizes[1] + sizes[2] + BATCH_ANSWER_TOKENS + args.batch
        if needed > (limit := engine.info.max_model_len):
            raise ValueError(f"this run needs {needed} positions, and the model has {limit}")
        documents = Documents(engine.prompts.tokenizer, args.text, *sizes)
        machine = measure_machine(torch.device(engine.info.device), bool(engine.spec.integer_bits))
        setup = engine_options.describe_engine(engine) | {
            "hardware": machine.name,
            "kernels": engine.info.kernels,
            "gflop_per_second": round(machine.flops / 1e9),
            "gb_per_second": round(machine.bandwidth() / 1e9),
            "cached_tokens": documents.cached_tokens,
            "new_tokens": documents.question_tokens,
        }
        baseline = None if is_gguf else Transformers(engine, ["float32", engine.info.dtype])
        setup |= {"transformers_dtype": baseline.dtype} if baseline else {}
        race = Race(engine, documents, Limits(machine, engine.spec, engine.info.kv_bytes_per_token))
        files = fetch_weights(engine.spec)[:1] if is_gguf else args.gguf
        with started_rivals(args, files, needed + BATCH_ANSWER_TOKENS) as rivals:
            race.alone(rivals, baseline, args.rounds, cold=not args.warm_only)
            setup |= {} if args.warm_only else race.reordered(rivals, args.batch)
        if args.url or not (args.no_http or is_gguf):
            with _server(args, engine) as url, connect(url, args.api_key) as http:
                race.served(http, args.rounds)
        # Before the sweep, which takes long.
        print_results(args, setup, {"seconds": race.seconds}, _table(race.seconds))
        if args.plot and baseline:
            curves = sweep(engine, baseline, args.text, args.contexts, args.question_tokens)
            title = f"{Path(engine.spec.name).name}, {setup['threads']} threads of {machine.name}"
            plot_sweep(curves, title, args.plot)


def _check_options(args: argparse.Namespace, is_gguf: bool) -> None:
    """Before minutes of measuring."""
    if is_gguf:
        if args.gguf or args.plot:
            raise ValueError("--gguf and --plot don't go with a GGUF file as the model")
    elif args.openvino:
        raise ValueError("--openvino needs a GGUF file as the model")
    elif bool(args.llama_server) != bool(args.gguf):
        raise ValueError("--llama-server and --gguf go together")
    if args.llama_server and not shutil.which(args.llama_server):
        raise ValueError(f"--llama-server: {args.llama_server} is not a program")
    if missing := [path for path in args.gguf or () if not path.is_file()]:
        raise ValueError(f"--gguf: {missing[0]} is not a file")
    if args.plot and not (args.plot.parent.is_dir() and args.plot.suffix in (".png", ".svg")):
        raise ValueError("--plot must name a .png or .svg file in a folder that exists")


@contextmanager
def _server(args: argparse.Namespace, engine: Engine) -> Iterator[str]:
    """That of `--url`, or else an `affix serve` with the engine's settings."""
    if args.url:
        yield args.url
        return
    from affix.bench.common.server_process import ServerProcess

    options = engine_options.engine_settings(args) | {"dtype": engine.info.dtype}
    options["threads"] = torch.get_num_threads()
    kernels = {name: value for name, value in os.environ.items() if name.startswith("AFFIX_NATIVE")}
    with ServerProcess(args.model, environ=kernels, **options) as server:
        yield server.url


def _table(seconds: Seconds) -> str:
    def cell(case: dict[str, float], name: str) -> str:
        beside_ours = name != OURS and OURS in case
        ratio = f" ({case.get(name, 0) / case[OURS]:.2f}x)" if beside_ours else ""
        return milliseconds(case[name]) + ratio if name in case else "-"

    names = dict.fromkeys([OURS, LIMIT, *(name for case in seconds.values() for name in case)])
    rows = ([title, *(cell(case, name) for name in names)] for title, case in seconds.items())
    return aligned([["Case", *names], *rows])
