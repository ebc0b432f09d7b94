"""`affix simulate`: compares eviction and routing policies on a trace."""

import argparse
import contextlib
import itertools
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from affix.policies import parameters
from affix.policies.costs import Costs
from affix.policies.eviction import EVICTION_POLICIES, policy_class
from affix.policies.eviction.belady import Belady, Future
from affix.policies.interface import PolicyError
from affix.policies.plugins import construct, name_test
from affix.policies.routing import DEFAULT_ROUTING, ROUTING_POLICIES, make_router
from affix.policies.simulator import Case, generate, read_trace, report
from affix.policies.simulator.cluster import RECORDED_ROUTING, Figures, Mapper, steps, sweep
from affix.policies.simulator.generators import GENERATORS
from affix.policies.simulator.readers import TRACE_FORMATS
from affix.policies.simulator.readers.interface import ASSUMED_BLOCK_TOKENS, TIME_UNITS
from affix.policies.simulator.trace import Trace
from affix.utils import option_types as types
from affix.utils.sizes import parse_size

# About a minute on one core. Below that, starting Ray wouldn't repay itself.
_RAY_STEPS = 25_000_000
_DEFAULT_CAPACITIES = ("1%", "3%", "10%", "30%")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "trace",
        metavar="TRACE",
        help="a trace file, a folder of conversations, or a generator with any options, like "
        f"rag:documents=500,skew=0.8 (generators: {', '.join(GENERATORS)})",
    )
    _add_trace_arguments(parser.add_argument_group("trace").add_argument)
    _add_sweep_arguments(
        parser.add_argument_group("sweep (each is a comma-separated list)").add_argument
    )
    _add_model_arguments(parser.add_argument_group("model").add_argument)
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--output", type=types.path, metavar="FILE", help="also write a .json, .csv or .parquet")
    add("--plot", type=types.path, metavar="FILE", help="plot hit rates to a .png, .svg or .pdf")
    add(
        "--ray",
        choices=("auto", "always", "never"),
        default="auto",
        help="run the cases as tasks on a local Ray cluster (default: if the sweep is large)",
    )


def _add_trace_arguments(add: Callable[..., object]) -> None:
    def add_whole(flag: str, least: int, default: int, meaning: str) -> None:
        help = f"{meaning} (default: {default})"
        add(flag, type=types.integer(least), default=default, metavar="N", help=help)

    formats = f"{', '.join(TRACE_FORMATS)} (default: told from the content)"
    add("--trace-format", type=types.one_of(*TRACE_FORMATS), metavar="FORMAT", help=formats)
    add("--key-column", metavar="COLUMN", help="the keys' column, by heading or by number from 1")
    units = f"of the file's times: {', '.join(TIME_UNITS)} (default: the format's)"
    add("--time-unit", type=types.one_of(*TIME_UNITS), metavar="UNIT", help=units)
    block = "tokens in a block, unless the file shows it"
    add_whole("--block-tokens", 1, ASSUMED_BLOCK_TOKENS, block)
    add_whole("--requests", 1, 10_000, "how many requests a generator makes")
    add_whole("--seed", 0, 0, "for a generator, or for interleaving conversations")


def _add_sweep_arguments(add_argument: Callable[..., object]) -> None:
    def add(flag: str, read: Callable[[str], object], meaning: str) -> None:
        each = types.argument_type(lambda text: [read(name) for name in types.names(text) or [""]])
        add_argument(flag, type=each, action="extend", metavar="LIST", help=meaning)

    add(
        "--policy",
        str,
        f"{', '.join(EVICTION_POLICIES)}, all or module:Class, with any parameters, like "
        "s3fifo:small=0.1,0.2,promote=1 (default: lru,adaptive)",
    )
    add(
        "--capacity", str, "of a device: blocks, a size like 8GiB, or a share of the trace like 5%%"
    )
    add("--host-capacity", str, "of a node's host tier, likewise (default: 0)")
    add("--disk-capacity", str, "of a node's disk tier, likewise (default: 0)")
    add("--replicas", types.integer(1, 100_000), "how many replicas (default: 1, or as recorded)")
    add(
        "--routing",
        str,
        f"{', '.join(ROUTING_POLICIES)}, all or module:Class (default: ttft, or recorded)",
    )
    add("--reuse", types.one_of("any", "prefix"), "any: spans at any position (default); prefix")
    add(
        "--admission",
        types.one_of("classic", "engine"),
        "classic: each access on its own (default); engine: a request holds its entries, and "
        "chains go tail first (default for a recorded trace)",
    )


def _add_model_arguments(add: Callable[..., object]) -> None:
    add("--costs", type=types.path, metavar="FILE", help="a profile from `affix bench costs`")
    speedup = "make requests arrive X times as fast"
    add("--speedup", type=types.number(1e-6, 1e6), default=1.0, metavar="X", help=speedup)
    sharing = "replicas that share a host and a disk tier (default: 8)"
    add("--replicas-per-node", type=types.integer(1), default=8, metavar="N", help=sharing)


def run(args: argparse.Namespace) -> None:
    # All that can be checked is, before the long part.
    _check_destination("--output", args.output, report.RESULT_FORMATS, args.trace)
    _check_destination("--plot", args.plot, report.PLOT_FORMATS, args.trace)
    policies = _specs(
        args.policy or ["lru", "adaptive"], "eviction", EVICTION_POLICIES, _check_policy
    )
    routers = _specs(args.routing or [], "routing", ROUTING_POLICIES, _check_router)
    costs = Costs.load(args.costs) if args.costs else Costs()
    trace = _load(args).sped_up(args.speedup)
    if trace.recording:
        costs = replace(costs, kv_bytes_per_token=trace.recording.kv_bytes_per_token)
    cases = _cases(args, trace, policies, routers, costs)
    if trace.notes:
        print(report.reading(trace.notes), file=sys.stderr if args.json else sys.stdout, flush=True)

    large = len(cases) > 1 and (os.cpu_count() or 1) > 1 and steps(trace, cases) > _RAY_STEPS
    on_ray = args.ray == "always" or (args.ray == "auto" and large)
    # What a plug-in prints mustn't end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr), _mapper(on_ray) as mapper:
        replays = sweep(trace, cases, costs, mapper)
        bar = tqdm(replays, total=len(cases), unit="case", delay=2, leave=False, disable=None)
        results = list(bar)

    if args.output:
        report.write(results, args.output)
    if args.json:
        print(report.to_json(results))
    else:
        print(
            f"{results[0]['requests']:,} requests, {results[0]['accesses']:,} accesses to "
            f"{trace.footprint:,} blocks of {trace.block_tokens} tokens\n"
        )
        print(report.table(results))
    if args.plot:
        report.plot(results, args.plot, Path(args.trace).name, trace.block_tokens)


def _check_destination(flag: str, path: Path | None, suffixes: Sequence[str], trace: str) -> None:
    if path is None:
        return
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{flag} {path.name}: the name must end in {' or '.join(suffixes)}")
    if path.exists() and os.path.exists(trace) and path.samefile(trace):
        raise ValueError(f"{flag} {path.name} would overwrite the trace")
    path.parent.mkdir(parents=True, exist_ok=True)


def _specs(
    given: list[str], kind: str, built_in: Collection[str], check: Callable[[str], object]
) -> list[str]:
    """Each policy with each setting of its parameters."""
    swept = parameters.sweep(given, name_test(kind, [*built_in, "all", RECORDED_ROUTING]))
    specs = [spec for item in swept for spec in (built_in if item == "all" else [item])]
    with contextlib.redirect_stdout(sys.stderr):
        for spec in specs:
            check(spec)
    return specs


def _check_policy(spec: str) -> None:
    cls = policy_class(spec)
    construct(spec, cls, *((1, Future([])) if issubclass(cls, Belady) else (1,)))


def _check_router(name: str) -> None:
    if name != RECORDED_ROUTING:
        make_router(name)


def _load(args: argparse.Namespace) -> Trace:
    path = Path(args.trace).expanduser()
    options = {name: getattr(args, name) for name in ("trace_format", "key_column", "time_unit")}
    if args.trace.partition(":")[0] in GENERATORS and not path.is_file():
        if any(options.values()):
            raise ValueError("--trace-format, --key-column and --time-unit are for files")
        return generate(args.trace, args.requests, args.seed)
    if not path.exists():
        raise ValueError(
            f"{args.trace} is neither a file nor a generator ({', '.join(GENERATORS)})"
        )
    return read_trace(path, args.block_tokens, seed=args.seed, **options)


def _cases(
    args: argparse.Namespace, trace: Trace, policies: list[str], routers: list[str], costs: Costs
) -> list[Case]:
    def blocks(flag: str, texts: Sequence[str], least: int) -> list[int]:
        return [_blocks(flag, text, least, trace, costs) for text in texts]

    recorded = [str(trace.recording.pages)] if trace.recording else None
    grid: list[Sequence[Any]] = [
        policies,
        blocks("--capacity", args.capacity or recorded or _DEFAULT_CAPACITIES, 1),
        blocks("--host-capacity", args.host_capacity or ["0"], 0),
        blocks("--disk-capacity", args.disk_capacity or ["0"], 0),
        args.replicas or [trace.replicas],
        routers or [RECORDED_ROUTING if recorded and not args.replicas else DEFAULT_ROUTING],
        args.reuse or ["any"],
        args.admission or ["engine" if recorded else "classic"],
        [args.replicas_per_node],
    ]
    return list(dict.fromkeys(itertools.starmap(Case, itertools.product(*grid))))


def _blocks(flag: str, text: str, least: int, trace: Trace, costs: Costs) -> int:
    blocks = -1
    if re.fullmatch(r"0|[1-9][0-9_]*", text):
        blocks = int(text.replace("_", ""))
    elif re.fullmatch(r"[0-9]*\.?[0-9]+ *%", text):
        blocks = max(least, round(trace.footprint * float(text[:-1]) / 100))
    elif text.lower().endswith(("b", "i")):
        with contextlib.suppress(ValueError):
            blocks = parse_size(text) // (trace.block_tokens * costs.kv_bytes_per_token)
    if blocks < least:
        raise ValueError(
            f"{flag} {text!r}: expected {least} or more blocks, written like 5000 (commas separate "
            "values), as a size like 8GiB, or as a share of the trace like 5%"
        )
    return blocks


@contextlib.contextmanager
def _mapper(on_ray: bool) -> Iterator[Mapper]:
    if not on_ray:
        yield map
        return
    from affix.cluster.launch.ray_local import local_ray

    with local_ray(object_store_memory=1 << 30):
        yield _ray_map


def _ray_map(function: Callable[[Case], Figures], cases: Sequence[Case]) -> Iterator[Figures]:
    import ray

    def call(function: Callable[[Case], Figures], case: Case) -> Figures | PolicyError:
        try:
            return function(case)
        except PolicyError as error:
            return error  # Raised, it would arrive wrapped in a traceback.

    # The function holds the trace, which this way is sent once.
    task, shared = ray.remote(call), ray.put(function)
    for pending in [task.remote(shared, case) for case in cases]:
        result = ray.get(pending)
        if isinstance(result, PolicyError):
            raise result
        yield result
