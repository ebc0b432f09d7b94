"""Affix beside other engines and the machine's limit."""

import argparse
import json
import shutil
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch

from affix.bench.common.documents import Documents
from affix.bench.common.engine_options import listed, open_engine, positive, print_results
from affix.bench.common.machine import Limits, measure_machine
from affix.bench.latency import same_file, ttft
from affix.bench.latency.contenders import InProcess, Served, Transformers, cached_first_token, race
from affix.bench.latency.rivals import SETTINGS, Best, race_peer
from affix.bench.latency.sweep import CONTEXTS, plot_sweep, sweep
from affix.utils.tables import aligned


@dataclass(frozen=True)
class SpeedRow:
    """In seconds."""

    case: str
    affix: float
    limit: float
    transformers: float | None = None
    llama_cpp: Best | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    ttft.add_arguments(parser)
    add = parser.add_argument
    add("--openvino", action="store_true", help="also time OpenVINO GenAI, if MODEL is a GGUF file")
    peer = parser.add_argument_group("llama.cpp")
    where = peer.add_mutually_exclusive_group()
    where.add_argument("--llama-url", help="a running llama-server, on the same weights")
    where.add_argument("--llama-server", metavar="BINARY", help="started with each of the settings")
    add = peer.add_argument
    add("--gguf", type=Path, action="append", help="its weights, unless MODEL is a GGUF file")
    settings = f"options to try; may be repeated (default: {', '.join(map(repr, SETTINGS))})"
    add("--llama-settings", action="append", metavar="OPTIONS", help=settings)
    add = parser.add_argument_group("first token by context and cached share").add_argument
    add("--plot", type=Path, metavar="FILE", help="measure it, and draw it here")
    add("--contexts", type=listed(positive), default=CONTEXTS, help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    _check_paths(args)
    with open_engine(args) as engine:
        documents = ttft.open_documents(args, engine)
        machine = measure_machine(torch.device(engine.info.device), bool(engine.spec.integer_bits))
        limits = Limits(machine, engine.spec, engine.info.kv_bytes_per_token)
        setup = ttft.describe_run(engine, documents) | {
            "kernels": engine.info.kernels,
            "gflop_per_second": round(machine.flops / 1e9),
            "gb_per_second": round(machine.bytes_per_second / 1e9, 1),
        }
        if _is_gguf(args.model):
            seconds = same_file.race(args, engine, documents, limits)
            print_results(args, setup, {"seconds": seconds}, aligned(same_file.table(seconds)))
            return
        baseline = Transformers(engine, ["float32", engine.info.dtype])
        setup["transformers_dtype"] = baseline.dtype

        def tokens(reorder: bool) -> list[int]:
            return engine.prompts.completion(documents.prompt(reorder)).tokens

        ours = race(engine, baseline, documents, args.rounds, args.batch)
        served = ttft.through_http(args, engine, documents)
        peer: dict[str, Best] = {}
        if args.llama_url or args.llama_server:
            # Ours keeps the documents' order too, or the peer would lose its prefix.
            in_order = partial(cached_first_token, engine, documents, reorder=False)
            peer, ratio = race_peer(args, tokens, in_order)
            setup["prefix_hit_ratio_in_turns"] = round(ratio, 2)
        rows = _rows(ours, served, peer, limits, documents, args.batch)
        if served:
            setup["http_overhead_ms"] = round(1000 * served.overhead, 1)
        if not args.json:
            print_results(args, setup, {}, _table(rows))  # Before the sweep, which takes long.
        curves = {}
        if args.plot:
            curves = sweep(engine, baseline, args.text, args.contexts, args.question_tokens)
            title = f"{Path(engine.spec.name).name}, {setup['threads']} threads of {machine.name}"
            plot_sweep(curves, title, args.plot)
    if args.json:
        cases = [asdict(row) for row in rows]
        print(json.dumps(setup | {"seconds": cases, "first_token_by_context": curves}, indent=2))


def _is_gguf(model: str) -> bool:
    path = Path(model).expanduser()
    return path.is_file() or (":" in model and not path.exists())


def _check_paths(args: argparse.Namespace) -> None:
    """Before minutes of measuring."""
    if _is_gguf(args.model):
        if args.gguf or args.plot or args.url:
            raise ValueError("--gguf, --plot and --url don't go with a GGUF file as the model")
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


def _rows(
    ours: InProcess,
    served: Served | None,
    peer: dict[str, Best],
    limits: Limits,
    documents: Documents,
    batch: int,
) -> list[SpeedRow]:
    cached, new = documents.cached_tokens, documents.question_tokens
    prefill, next_token, _ = ours.transformers
    least = limits.seconds(cached, new)
    hits = [("First token", ours.cached_first_token, "prefix_hit")]
    if served:
        hits.append(("First token through HTTP", served.first_token, "served_hit"))
        hits.append(("The same, reordered for llama.cpp too", served.first_token, "reordered"))
    cold, step = limits.seconds(0, cached + new), limits.seconds(cached + new, 1)
    batched = limits.seconds(cached + new, 1, batch) / batch
    return [
        *(SpeedRow(case, taken, least, prefill, peer.get(key)) for case, taken, key in hits),
        SpeedRow("Cold prefill", ours.uncached.first_token, cold, prefill, peer.get("cold")),
        SpeedRow("Next token", ours.alone.next_token, step, next_token, peer.get("next_token")),
        SpeedRow(f"Next token at batch {batch}, each", ours.batched.next_token, batched),
    ]


def _table(rows: list[SpeedRow]) -> str:
    def beside(theirs: float | None, ours: float) -> str:
        return f"{ttft.milliseconds(theirs)} ({theirs / ours:.2f}x)" if theirs else "-"

    lines = [["Case", "Affix", "Limit", "transformers", "llama.cpp", "Its best settings"]]
    for row in rows:
        peer, settings = row.llama_cpp or (None, "")
        times = map(ttft.milliseconds, (row.affix, row.limit))
        others = beside(row.transformers, row.affix), beside(peer, row.affix)
        lines.append([row.case, *times, *others, settings])
    gain = rows[-2].affix / rows[-1].affix
    return f"{aligned(lines)}\nThe batch decodes at {gain:.2f}x one request's token rate."
