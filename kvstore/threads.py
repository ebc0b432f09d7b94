"""Threads for copies and checksums, and for calls that may never return, as on a dying disk."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

from affix.kvstore.status import StoreError

log = logging.getLogger(__name__)


Result = TypeVar("Result")

DISK_SECONDS = 5.0
REST_SECONDS = 10.0
_SLOWEST_BYTES_PER_SECOND = 20e6
# A blocked thread can't be ended, so their number is what must be bounded.
_MOST_STUCK = 16


class StalledError(StoreError):
    """A call ran out of time, and may still be running."""


def allowance(seconds: float, size: int) -> float:
    """The time that a call may take, if it also moves `size` bytes."""
    return seconds + size / _SLOWEST_BYTES_PER_SECOND


class Deadline:
    """After a stall, calls are refused for a while, so that only the first caller waits."""

    def __init__(self, what: str, seconds: float) -> None:
        self.failing = False
        """Whether a call has stalled, and none has returned since."""
        self._what = what
        self._seconds = seconds
        self._resting_until = 0.0
        self._stuck: list[threading.Thread] = []

    def run(self, work: Callable[[], Result], size: int = 0) -> Result:
        """`work` moves `size` bytes. Raises `StoreError`, or what `work` does."""

        def attempt() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        self._stuck = [thread for thread in self._stuck if thread.is_alive()]
        if time.monotonic() < self._resting_until or len(self._stuck) >= _MOST_STUCK:
            raise StoreError(f"{self._what} is failing")
        outcome: Future[Result] = Future()
        thread = threading.Thread(target=attempt, name="affix-kv-call", daemon=True)
        thread.start()
        thread.join(seconds := allowance(self._seconds, size))
        if not outcome.done():
            self._stuck.append(thread)
            self.stalled()
            raise StalledError(f"{self._what} didn't answer in {seconds:.0f} s")
        self.failing = False
        return outcome.result()

    def stalled(self) -> None:
        log.warning("%s has stalled, and is left alone for %.0f s", self._what, REST_SECONDS)
        self.failing, self._resting_until = True, time.monotonic() + REST_SECONDS


Task = TypeVar("Task")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
WORKERS = min(8, _CORES or 1)
_BYTES_PER_WORKER = 1 << 20
# Not torch's: a second OpenMP team would spin on the cores that the forward pass needs.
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
