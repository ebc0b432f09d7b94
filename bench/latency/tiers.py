"""First token with the same KV on the device, in Ray's Plasma store, and on disk."""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from affix.bench.common import engine_options
from affix.bench.common.engine_options import describe_engine, positive, print_results
from affix.bench.common.machine import empty_page_cache
from affix.cluster.launch.ray_local import local_ray
from affix.engine.engine import Engine
from affix.engine.models.checkpoint import inspect_model
from affix.engine.models.hardware import resolve_device, resolve_dtype, resolve_kv_dtype
from affix.engine.models.spec import DEFAULT_MODEL
from affix.engine.requests.layout import Layout, Private, Segment
from affix.engine.requests.request import Request, Sampling
from affix.kvstore.entries import CacheEntry
from affix.kvstore.status import Place
from affix.kvstore.tiers.block import Block
from affix.kvstore.tiers.store import Store
from affix.utils.tables import aligned

QUESTION_TOKENS = 32
COLD = "disk, not in the page cache"
CASES = {"host": "host", "disk": "disk", COLD: "disk", "device": "device"}
# Room on the device for each span's head and last page, and for the question.
_SPARE_TOKENS = 128


class BothTiers:
    """Writes to a host-only and a disk-only store, and reads from whichever is chosen."""

    def __init__(self, stores: dict[str, Store], folder: Path) -> None:
        self.chosen = "host"
        self._stores = stores
        self.folder = folder

    def places(self, key: bytes) -> list[Place]:
        return self._stores[self.chosen].places(key) if self.chosen in self._stores else []

    def wants(self, item: CacheEntry, size: int) -> bool:
        return any(store.wants(item, size) for store in self._stores.values())

    def load(self, keys: Sequence[bytes], place: Place) -> list[Block | None]:
        return self._stores[place.tier].load(keys, place)

    def put(self, blocks: Sequence[Block]) -> None:
        for store in self._stores.values():
            store.put(blocks)

    def drop(self, span_ids: Sequence[str], tenant: str = "") -> None:
        for store in self._stores.values():
            store.drop(span_ids, tenant)


class TierBenchmark:
    """Token ids are random, since the time taken doesn't depend on them."""

    def __init__(self, engine: Engine, tiers: BothTiers, spans: int, span_tokens: int) -> None:
        self._engine = engine
        self._tiers = tiers
        self._random = random.Random(0)
        self._cached_tokens = spans * span_tokens
        # A lead-in is never loaded, and would only need room in the pool.
        framing = engine.prompts.framings.get("head")
        self._spans = [framing.span(self._tokens(span_tokens), str(n)) for n in range(spans)]
        self._prefix = self._tokens(self._cached_tokens)

    def spans(self, question_tokens: int = QUESTION_TOKENS) -> Layout:
        segments: list[Segment] = []
        for span in self._random.sample(self._spans, len(self._spans)):
            segments.append(replace(span, position=len(segments) * len(span)))
        question = Private(self._tokens(question_tokens), self._cached_tokens)
        return Layout((*segments, question))

    def prefix(self) -> Layout:
        return Layout.of_tokens(self._prefix + self._tokens(QUESTION_TOKENS))

    def fill_tiers(self) -> None:
        """A prefix is spilled when evicted, so a request that needs every page follows it."""
        info = self._engine.info
        self._first_token(self.prefix())
        taken = sum(-(-len(span.encoding.tokens) // info.page_size) for span in self._spans)
        self._first_token(self.spans((info.pages - taken) * info.page_size - 1))
        self._engine.clear()

    def medians(self, layout: Callable[[], Layout], rounds: int) -> dict[str, float]:
        """The tiers take turns, so that noise falls on all alike. One more round warms up."""
        cases = [case for case in CASES if case != COLD or hasattr(os, "posix_fadvise")]
        seconds = defaultdict(list)
        for _ in tqdm(range(rounds + 1), layout.__name__, leave=False, disable=None):
            for case in cases:
                seconds[case].append(self._measure(case, layout()))
        return {case: statistics.median(samples[1:]) for case, samples in seconds.items()}

    def _measure(self, case: str, layout: Layout) -> float:
        tier = self._tiers.chosen = CASES[case]
        if tier != "device":
            self._engine.clear()
        if case == COLD:
            empty_page_cache(self._tiers.folder)
        before = self._engine.stats().counters.hit_tokens[tier]
        seconds = self._first_token(layout)
        found = self._engine.stats().counters.hit_tokens[tier] - before
        if found <= self._cached_tokens - self._engine.info.page_size:
            raise ValueError(
                f"only {found} of {self._cached_tokens} tokens came from the {tier} tier: "
                "the rest were too many to spill at once, or the tier failed to store them"
            )
        return seconds

    def _first_token(self, layout: Layout) -> float:
        start = time.perf_counter()
        self._engine.generate(Request(layout, Sampling(max_tokens=1)))
        return time.perf_counter() - start

    def _tokens(self, count: int) -> tuple[int, ...]:
        return tuple(self._random.choices(range(self._engine.info.vocab_size), k=count))


def _node_store(scope: str, host: int, disk: int, folder: Path) -> AbstractContextManager[Store]:
    """The actor that `affix serve` uses. Ray is imported only once `local_ray` has set it up."""
    from affix.actors.node_store.actor import StoreSettings
    from affix.actors.node_store.client import StoreClient

    return closing(StoreClient(StoreSettings(scope, host, disk, folder)))


@contextmanager
def plasma_and_disk(size: int, parent: Path | None) -> Iterator[BothTiers]:
    with (
        tempfile.TemporaryDirectory(dir=parent) as folder,
        local_ray(object_store_memory=2 * size + (128 << 20)),
        _node_store("host", size, 0, Path(folder)) as host,
        _node_store("disk", 0, size, Path(folder)) as disk,
    ):
        yield BothTiers({"host": host, "disk": disk}, Path(folder))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    engine_options.add_engine_options(parser, DEFAULT_MODEL)
    add = parser.add_argument
    add("--spans", type=positive, default=4, help="default: %(default)s")
    add("--span-tokens", type=positive, default=1024, help="default: %(default)s")
    add("--rounds", type=positive, default=9, help="default: %(default)s")
    add("--folder", type=Path, help="on the disk to measure (default: the temporary folder)")
    add("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    spec = inspect_model(args.model, args.revision, args.quantization)
    if spec.diffusion or spec.position_encoding == "learned":
        raise ValueError("this benchmark needs a causal model whose spans can move")
    dtype = resolve_dtype(args.dtype, resolve_device(args.device), spec)
    token_bytes = spec.kv_shape(resolve_kv_dtype(args.kv_dtype, dtype, spec)).bytes_per_token
    tokens = args.spans * args.span_tokens
    pool_bytes = args.device_cache or (tokens + args.spans * _SPARE_TOKENS) * token_bytes
    options = engine_options.engine_settings(args) | {"device_cache": pool_bytes}
    with (
        plasma_and_disk(3 * pool_bytes, args.folder) as tiers,
        Engine(args.model, store=tiers, always_load=True, **options) as engine,
    ):
        bench = TierBenchmark(engine, tiers, args.spans, args.span_tokens)
        bench.fill_tiers()
        kinds = bench.spans, bench.prefix
        seconds = {kind.__name__: bench.medians(kind, args.rounds) for kind in kinds}
        setup = describe_engine(engine) | {"tokens": tokens, "kv_bytes": tokens * token_bytes}
    print_results(args, setup, {"first_token_seconds": seconds}, _table(seconds))


def _table(seconds: dict[str, dict[str, float]]) -> str:
    lines = [["First token from", *seconds]]
    for case in sorted(seconds["spans"], key=lambda case: case != "device"):
        times = [(kind[case], kind[case] / kind["device"]) for kind in seconds.values()]
        lines.append([case, *(f"{1000 * took:.0f} ms ({ratio:.2f}x)" for took, ratio in times)])
    return aligned(lines)
