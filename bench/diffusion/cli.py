"""`affix bench diffusion`: shared spans with anchors, against the same engine reusing nothing."""

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from affix.bench.common import engine_options
from affix.bench.common.engine_options import listed, positive
from affix.bench.common.random_models import shape_folder
from affix.bench.diffusion import runs
from affix.bench.diffusion.runs import DiffusionCase, PlainLoop, sized_layouts
from affix.bench.quality import datasets
from affix.bench.quality.datasets import Task
from affix.bench.quality.prompts import FewShotPrompts
from affix.engine.engine import Engine
from affix.engine.requests.request import Denoising, Reuse, Sampling
from affix.utils.option_types import integer, number, one_of
from affix.utils.sizes import format_size
from affix.utils.tables import aligned

Json = dict[str, Any]

_LAYOUTS = ("prefix", "infix", "suffix")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    fraction, counts = number(0, 1), listed(integer(1))
    add = parser.add_argument
    add("--layouts", type=listed(one_of(*_LAYOUTS)), help="default: all three; the grid: prefix")
    add("--batches", type=counts, help="default: 1,16; the grid: 1,4,16")
    add("--span-tokens", type=positive, default=1024, metavar="N")
    add("--query-tokens", type=positive, default=64, metavar="N")
    add("--max-tokens", type=positive, metavar="N", help="default: 128; the grid: 256")
    add("--block-length", type=positive, default=32, metavar="N")
    add("--anchor-ratio", type=fraction, default=0.2, metavar="R")
    pace = parser.add_mutually_exclusive_group().add_argument
    pace("--steps-per-block", type=positive, default=8, metavar="N", help="default: 8")
    pace("--confidence-threshold", type=fraction, metavar="P", help="in place of fixed passes")
    add("--repeats", type=positive, metavar="N", help="default: 3 at batch 1, and otherwise 1")
    passes = "time N passes of a plain transformers loop, and scale them (default: 2; 0: none)"
    add("--transformers-passes", type=integer(0), default=2, metavar="N", help=passes)
    add("--shape", choices=["llada-8b", "dream-7b"], help="random weights, in place of --model")
    add("--json", action="store_true")
    add = parser.add_argument_group(
        "the ACache paper's grid, in place of the fixed sizes"
    ).add_argument
    add("--gsm8k", type=Path, metavar="FILE")
    add("--mbpp", type=Path, metavar="FILE")
    add("--shots", type=counts, default="1,2,4", help="default: %(default)s")
    engine_options.add_engine_options(parser, "answerdotai/ModernBERT-base")


def run(args: argparse.Namespace) -> None:
    files = {name: path for name, path in [("gsm8k", args.gsm8k), ("mbpp", args.mbpp)] if path}
    tasks = {
        f"{name}, {shots}-shot": datasets.sample(datasets.read_few_shot(name, path, shots), None, 0)
        for name, path in files.items()
        for shots in args.shots
    }
    with tempfile.TemporaryDirectory() as scratch:
        corpus = {q.text + q.answers[0] for task in tasks.values() for q in task.questions}
        shape = shape_folder(args.shape, Path(scratch), sorted(corpus)) if args.shape else None
        with engine_options.open_engine(args, shape) as engine:
            if not engine.spec.diffusion:
                raise ValueError(f"{args.model} is causal; `affix bench ttft` times such models")
            facts = engine_options.describe_engine(engine)
            if shape:
                facts["model"] = f"{args.shape} with random weights"
            results = _measure(engine, _cases(engine, tasks, args), args)
    if args.json:
        print(json.dumps({**facts, "results": results}, indent=1))
        return
    print("{model}, {dtype}, {device}, {threads} threads. No reuse -> reuse.".format_map(facts))
    print(aligned(_table(results)))
    if "transformers_tokens_per_second" in results[0]:
        print(f"transformers: scaled from {args.transformers_passes} of its passes, all of a size.")


def _cases(engine: Engine, tasks: dict[str, Task], args: argparse.Namespace) -> list[DiffusionCase]:
    sampling = Sampling(max_tokens=args.max_tokens or (256 if tasks else 128), ignore_eos=True)
    pace = {"steps_per_block": args.steps_per_block}
    if args.confidence_threshold is not None:
        pace = {"confidence_threshold": args.confidence_threshold}
    denoising = Denoising(block_length=args.block_length, cache="dual", **pace)
    batches = args.batches or ([1, 4, 16] if tasks else [1, 16])
    count = max(batches)

    workloads = {}
    for layout in args.layouts or (_LAYOUTS[:1] if tasks else _LAYOUTS):
        for name, task in tasks.items():
            if len(task.questions) < count:
                raise ValueError(
                    f"{name} has {len(task.questions)} questions for a batch of {count}"
                )
            prompts = FewShotPrompts(engine.prompts, task.shots)
            workloads[name, layout] = [prompts.layout(q, layout) for q in task.questions[:count]]
        if not tasks:
            sizes = args.span_tokens, args.query_tokens
            layouts = sized_layouts(engine.prompts, layout, *sizes, count)
            workloads["{} + {} tokens".format(*sizes), layout] = layouts
    return [
        DiffusionCase(name, layout, layouts[:batch], sampling, denoising)
        for (name, layout), layouts in workloads.items()
        for batch in batches
    ]


def _measure(engine: Engine, cases: list[DiffusionCase], args: argparse.Namespace) -> list[Json]:
    for case in cases:
        runs.check_room(engine, case)
    reuse = Reuse(anchor_ratio=args.anchor_ratio)
    runs.warm_up(engine, max(cases, key=lambda case: sum(map(len, case.layouts))), reuse)
    # transformers can't run LLaDA or Dream without their own code.
    has_loop = engine.spec.masked_lm and args.transformers_passes and not args.confidence_threshold
    loop = PlainLoop(engine.spec, engine.info.device, engine.info.dtype) if has_loop else None
    loop_rates: dict[tuple[str, int], float] = {}
    results = []
    for case in tqdm(cases, "Timing", unit="case"):
        batch = len(case.layouts)
        comparison = runs.compare(engine, case, reuse, args.repeats or (3 if batch == 1 else 1))
        result = {"workload": case.workload, "layout": case.layout, "batch": batch}
        results.append(result | asdict(comparison))
        if loop and case.denoising.steps_per_block:
            # Its work is the same wherever the span sits.
            if (key := (case.workload, batch)) not in loop_rates:
                loop_rates[key] = loop.tokens_per_second(case, args.transformers_passes)
            results[-1]["transformers_tokens_per_second"] = loop_rates[key]
    return results


def _table(results: list[Json]) -> list[list[str]]:
    header = ["Workload", "Layout", "Batch", "Encoding", "Recompute, ms", "Tokens/s", "Peak KV"]
    lines = []
    for result in results:
        before, after = result["no_reuse"], result["reuse"]
        recompute, rate, peak = (
            (before[key], after[key])
            for key in ("recompute_seconds", "tokens_per_second", "peak_kv_bytes")
        )
        line = [
            *(str(result[key]) for key in ("workload", "layout", "batch")),
            f"{result['encoding_seconds']:.2f} s",
            f"{recompute[0] * 1e3:.1f} -> {recompute[1] * 1e3:.1f} ({_change(*recompute)})",
            f"{rate[0]:.1f} -> {rate[1]:.1f} ({rate[1] / rate[0]:.2f}x)",
            f"{format_size(peak[0])} -> {format_size(peak[1])} ({_change(*peak)})",
        ]
        if plain := result.get("transformers_tokens_per_second"):
            line.append(f"{plain:.2f} -> {rate[1]:.1f} ({rate[1] / plain:.1f}x)")
        lines.append(line)
    return [[*header, "From transformers, tokens/s"][: len(lines[0])], *lines]


def _change(before: float, after: float) -> str:
    return f"{after / before - 1:+.0%}"
