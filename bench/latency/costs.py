"""Measures the cost profile from which `affix simulate` models latencies."""

import argparse
import tempfile
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from statistics import linear_regression, median

import torch

from affix.bench.common.documents import real_tokens
from affix.bench.common.engine_options import add_engine_options, open_engine, positive
from affix.bench.common.machine import empty_page_cache, hardware_name
from affix.bench.latency.contenders import check_model, decode, first_token
from affix.engine import Engine, Layout, Request
from affix.engine.models.spec import DEFAULT_MODEL
from affix.kvstore.device.pool import KVPool
from affix.kvstore.entries import CacheEntry
from affix.kvstore.tiers.store import LocalStore
from affix.kvstore.transfer.transfers import Transfers
from affix.policies.costs import Costs
from affix.utils.tables import aligned

_ROUNDS = 3
_SHORT_PROMPT_TOKENS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_options(parser, DEFAULT_MODEL)
    add = parser.add_argument
    add("--output", type=Path, default=Path("costs.json"), help="default: %(default)s")
    add("--tokens", type=positive, default=1024, help="a typical prompt (default: %(default)s)")
    add("--folder", type=Path, help="on the disk to measure (default: the temporary folder)")


def run(args: argparse.Namespace) -> None:
    if args.tokens < 4 * _SHORT_PROMPT_TOKENS:
        raise ValueError(f"--tokens must be at least {4 * _SHORT_PROMPT_TOKENS}")
    if not args.output.parent.is_dir():
        raise ValueError(f"--output: there is no folder {args.output.parent}")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder, open_engine(args) as engine:
        check_model(engine)
        costs = measure_costs(engine, args.tokens, Path(folder))
    costs.save(args.output)
    shown = {
        name: f"{v:.3g}" if isinstance(v, float) else str(v) for name, v in asdict(costs).items()
    }
    shown["network_bytes_per_second"] += " (assumed)"
    print(aligned([list(line) for line in shown.items()]))
    print(f"Saved for `affix simulate --costs {args.output}`.")


def measure_costs(engine: Engine, length: int, folder: Path) -> Costs:
    info, tokens = engine.info, real_tokens(engine.prompts.tokenizer, None, length)
    lengths = [_SHORT_PROMPT_TOKENS, length]
    seconds = [
        median(first_token(engine, Layout.of_tokens(tokens[:n]), 0) for _ in range(_ROUNDS))
        for n in lengths
    ]
    slope, intercept = linear_regression(lengths, seconds)
    room = 2 * length * info.kv_bytes_per_token + (1 << 20)
    hardware = hardware_name(torch.device(info.device))
    return Costs(
        source=f"{engine.spec.name}, {info.dtype}, {torch.get_num_threads()} threads, {hardware}",
        kv_bytes_per_token=info.kv_bytes_per_token,
        request_seconds=max(0.0, intercept),
        prefill_seconds_per_token=slope if slope > 0 else seconds[-1] / length,
        decode_seconds_per_token=decode(engine, [Request(Layout.of_tokens(tokens))]).next_token,
        host_bytes_per_second=_load_rate(engine, length, LocalStore(room), folder),
        disk_bytes_per_second=_load_rate(engine, length, LocalStore(0, room, folder), folder),
    )


def _load_rate(engine: Engine, tokens: int, store: LocalStore, folder: Path) -> float:
    """Bytes a second from a store into device pages. Files are read from the disk itself."""
    info = engine.info
    count = -(-tokens // info.page_size)
    shape = engine.spec.kv_shape(info.kv_dtype)
    pool = KVPool(shape, count, info.page_size, torch.device(info.device))
    pool.kv.view(torch.uint8).random_()
    item, pages, samples = CacheEntry(bytes(32), tokens, ("span",)), range(count), []
    with closing(store), closing(Transfers(pool, store)) as transfers:
        transfers.write_through([(item, pages)]).stored.result()
        for _ in range(_ROUNDS):
            empty_page_cache(folder)
            started = time.perf_counter()
            found = transfers.fetch([item], None).result().get(item.key)
            if not (found and transfers.restore([(found, pages)]).result()):
                raise OSError(f"KV could not be stored and read back; is {folder.parent} full?")
            samples.append(time.perf_counter() - started)
            del found
    return tokens * info.kv_bytes_per_token / median(samples)
