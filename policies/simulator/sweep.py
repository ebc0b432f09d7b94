"""Replays many cases, here or wherever a map function sends them."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from affix.policies.costs import Costs
from affix.policies.simulator.cluster import Case, Result, replay
from affix.policies.simulator.trace import Trace

Mapper = Callable[[Callable[[Case], Result], Sequence[Case]], Iterable[Result]]
"""Like `map`: results come in the order of the cases."""


def sweep(
    trace: Trace, cases: Sequence[Case], costs: Costs | None = None, mapper: Mapper = map
) -> Iterator[Result]:
    # The trace outlives every replay, so the garbage collector needn't keep walking it.
    gc.freeze()
    try:
        yield from mapper(partial(replay, trace, costs=costs), cases)
    finally:
        gc.unfreeze()


def steps(trace: Trace, cases: Sequence[Case]) -> int:
    """A measure of a sweep's work, where a step is an access or a look at a replica."""
    accesses = trace.accesses
    return sum(accesses + len(trace.calls) * (case.replicas - 1) for case in cases)
