"""Threads for copies and checksums, which release the GIL.

Not torch's: a second OpenMP team would spin on the cores that the forward pass needs.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
WORKERS = min(8, _CORES or 1)
_BYTES_PER_WORKER = 1 << 20
_threads = ThreadPoolExecutor(WORKERS, "affix-kv-worker")


def spread(work: Callable[[Task], Result], jobs: Sequence[Task], size: int) -> list[Result]:
    """Maps jobs of like size, `size` bytes in all, over as many threads as are worth waking."""

    def run(start: int) -> list[Result]:
        return [work(job) for job in jobs[start : start + share]]

    share = max(1, -(-len(jobs) // min(WORKERS, 1 + size // _BYTES_PER_WORKER)))
    others = {start: _threads.submit(run, start) for start in range(share, len(jobs), share)}
    try:
        own = run(0)
    finally:
        # A worker may be stuck on a failing disk, so what none has begun is done here.
        rest = [run(start) if other.cancel() else other.result() for start, other in others.items()]
    return list(chain(own, *rest))
