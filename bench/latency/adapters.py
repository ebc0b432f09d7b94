"""How much longer a batch takes when its requests use several LoRA adapters."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from affix.bench.common import engine_options
from affix.bench.common.engine_options import describe_engine, open_engine, positive, print_results
from affix.bench.latency.contenders import check_model, milliseconds
from affix.engine import Engine, Layout, Lora, Request, Reuse, Sampling, inspect_adapter
from affix.engine.models.spec import DEFAULT_MODEL, ModelSpec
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
            cases[name] = [_random_adapter(engine.spec, rank, folder) for folder in folders]
        # In turns, so that a machine's slow spells fall on all. The first turn warms up.
        turns = [
            [_time(engine, own, args) for own in cases.values()] for _ in range(args.repeats + 1)
        ]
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


def _time(
    engine: Engine, adapters: list[Lora | None], args: argparse.Namespace
) -> tuple[float, float]:
    """Until every request has a token, and the median step after that."""
    sampling, reuse = Sampling(max_tokens=args.batch + _STEPS, ignore_eos=True), Reuse(cache=False)
    layout = Layout.of_tokens([at % engine.info.vocab_size for at in range(args.prompt_tokens)])
    own = (adapters[each % len(adapters)] for each in range(args.batch))
    waiting = set(engine.add_all([Request(layout, sampling, reuse, adapter=each) for each in own]))
    prefill, steps = 0.0, []
    while engine.busy:
        started, outputs = time.perf_counter(), engine.step()
        seconds = time.perf_counter() - started
        for error in filter(None, (output.error for output in outputs)):
            raise error
        if waiting:
            prefill += seconds
        elif len(outputs) == args.batch:
            steps.append(seconds)
        waiting -= {output.request_id for output in outputs}
    if not steps:
        raise ValueError("the batch never decoded together: lower --batch or --prompt-tokens")
    return prefill, statistics.median(steps)


def _random_adapter(spec: ModelSpec, rank: int, folder: Path) -> Lora:
    """On all seven projections of each layer, as QLoRA trains them."""
    names, width = spec.names, spec.hidden_size
    if (len(names.qkv), len(names.up)) != (3, 2) or spec.experts or not spec.uniform_cache:
        raise ValueError(f"this benchmark needs layers like Llama's, which {spec.name} lacks")
    queries, keys, inner = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim, spec.mlp_size
    modules = *names.qkv, *names.up, names.out, names.down
    outputs, inputs = (
        (queries, keys, keys, inner, inner, width, width),
        [width] * 5 + [queries, inner],
    )
    tensors = {
        f"base_model.model.{names.layer}.{index}.{module}.lora_{part}.weight": torch.randn(shape)
        / 99
        for index in range(spec.layers)
        for module, rows, columns in zip(modules, outputs, inputs, strict=True)
        for part, shape in (("A", (rank, columns)), ("B", (rows, rank)))
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return inspect_adapter(folder)
