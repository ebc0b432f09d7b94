"""Tells a step that is stuck from one that is merely long, by the engine's own recent speed."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from affix.engine.execution.plan import StepPlan

_MARGIN = 10
_RECENT_STEPS = 32
_UNKNOWN_SECONDS = 60.0
# At about this length of context, a row's attention costs as much as the rest of it.
_BREAK_EVEN_TOKENS = 1024


class Pace:
    def __init__(self, least_seconds: float) -> None:
        self.patience = self._least = least_seconds
        """How long what the engine is doing now may take, in seconds. Any thread may read it."""
        self._recent = deque[float](maxlen=_RECENT_STEPS)
        self._largest_work = 0.0
        self._seconds_per_work = 0.0
        """In the largest step, where fixed costs count least."""

    @contextmanager
    def executing(self, plan: StepPlan) -> Iterator[None]:
        work = sum(
            len(chunk.tokens) * (1 + int(chunk.positions[-1]) / _BREAK_EVEN_TOKENS)
            for chunk in plan.chunks
        )
        slowest = max(self._recent, default=_UNKNOWN_SECONDS)
        self.patience = max(self._least, _MARGIN * max(slowest, work * self._seconds_per_work))
        started = time.monotonic()
        yield
        self._recent.append(seconds := time.monotonic() - started)
        if work >= self._largest_work:
            self._largest_work, self._seconds_per_work = work, seconds / work

    def rest(self) -> None:
        """Call it when a step is over."""
        self.patience = self._least
