"""`affix bench policies`: how fast the simulator replays and the router decides, in CPU time."""

import argparse
import gc
import statistics
import time
from collections import deque
from pathlib import Path
from random import Random

from affix.engine.requests.cache_keys import CacheDemand
from affix.kvstore.entries import CacheEntry
from affix.policies.routing import DEFAULT_ROUTING, Fleet, Ticket, make_router
from affix.policies.simulator import Case, read_trace
from affix.policies.simulator.cluster import sweep
from affix.policies.simulator.trace import Trace

_CAPACITY = 5000
_DECISIONS = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, help="any file that `affix simulate` reads")


def run(args: argparse.Namespace) -> None:
    started = time.process_time()
    trace = read_trace(args.trace)
    print(f"read {trace.accesses:,} accesses in {time.process_time() - started:.2f} s")
    for policy in "lru", "adaptive":
        taken = statistics.median(_replay_seconds(trace, policy) for _ in range(3))
        print(f"{policy} at {_CAPACITY:,} blocks: {trace.accesses / taken:,.0f} accesses/s")
    del trace
    gc.collect()
    for replicas in 10, 100, 1000:
        spans, chat = (_decision_seconds(replicas, *shape) * 1000 for shape in ((3, 2), (0, 256)))
        print(
            f"routing over {replicas:,} replicas: {spans:.2f} ms for three spans, "
            f"{chat:.2f} ms for a 4,096-token opening that all of them hold"
        )


def _replay_seconds(trace: Trace, policy: str) -> float:
    started = time.process_time()
    list(sweep(trace, [Case(policy, _CAPACITY)]))
    return time.process_time() - started


def _decision_seconds(replicas: int, spans: int, pages: int) -> float:
    """The median time to route, with each replica holding the opening and 100 of 2,000 spans."""
    random = Random(0)
    library = [CacheEntry(random.randbytes(32), 1024) for _ in range(2000)]
    opening = [CacheEntry(random.randbytes(32), 16) for _ in range(pages)]
    stored = {item.key: [(str(random.randrange(-(-replicas // 8))), "host")] for item in library}
    fleet = Fleet(
        make_router(DEFAULT_ROUTING), report_lag=0, holders=lambda key: stored.get(key, ())
    )
    for index in range(replicas):
        fleet.join(str(index), node=str(index // 8))
        keys = {item.key for item in opening + random.sample(library, 100)}
        fleet.report_changes(str(index), 0, keys, set())
    running: deque[Ticket] = deque()
    times = []
    for _ in range(_DECISIONS):
        demand = CacheDemand(random.sample(library, spans), opening, 16 * pages + 32)
        started = time.process_time()
        running.append(fleet.route(demand))
        times.append(time.process_time() - started)
        if len(running) > 8:
            fleet.finished(running.popleft())
    return statistics.median(times)
