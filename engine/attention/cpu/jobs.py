"""Regroups a read map by what is read, so that a shared span leaves memory once per batch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from affix.engine.attention.interface import KVRun, Read

# A shorter span costs less to read again than a separate partial result costs to merge.
_SHORTEST_CASCADED_RUN = 32


class QueryRows(NamedTuple):
    """Consecutive query rows of one request, and runs that they read."""

    row: int
    rows: int
    runs: Sequence[KVRun]


AttentionJob = Sequence[QueryRows]
"""Queries that are multiplied together: one reader with any runs, or several readers with one run
each, all over the same slots. A row's result is merged from all the jobs that it is in."""


def plan_jobs(reads: Sequence[Read], max_rows: int, few_rows: int) -> list[AttentionJob]:
    """Jobs of at most `max_rows` rows that together cover every query's every run.

    Only readers of at most `few_rows` rows are cascaded. More fill a product by themselves.
    """
    spans: defaultdict[tuple[int, int], list[QueryRows]] = defaultdict(list)
    readers = list(_readers(reads, max_rows))
    for reader in readers:
        if reader.rows <= few_rows:
            for run in filter(_can_cascade, reader.runs):
                spans[run.slot, run.length].append(QueryRows(reader.row, reader.rows, (run,)))
    shared = {slots: sharers for slots, sharers in spans.items() if len(sharers) > 1}
    jobs = [job for sharers in shared.values() for job in _cascades(sharers, max_rows)]
    for reader in readers:
        runs = reader.runs
        if shared and reader.rows <= few_rows:
            runs = [run for run in runs if not (_can_cascade(run) and run[:2] in shared)]
        if runs:
            jobs.append([QueryRows(reader.row, reader.rows, runs)])
    return jobs


def cut(run: KVRun, start: int, end: int) -> KVRun:
    """The keys [start, end) of a run."""
    if end - start == run.length:
        return run
    positions = None if run.positions is None else run.positions[start:end]
    return KVRun(
        run.slot + start,
        end - start,
        run.position + start if positions is None else int(positions[0]),
        run.shift,
        positions,
        None if run.hidden is None else run.hidden[start:end],
        run.moved,
    )


def _can_cascade(run: KVRun) -> bool:
    return run.positions is None and run.length >= _SHORTEST_CASCADED_RUN


def _readers(reads: Sequence[Read], max_rows: int) -> Iterator[QueryRows]:
    row = 0
    for read in reads:
        for start in range(0, read.rows, max_rows):
            yield QueryRows(row + start, min(max_rows, read.rows - start), read.runs)
        row += read.rows


def _cascades(readers: list[QueryRows], max_rows: int) -> Iterator[AttentionJob]:
    start = rows = 0
    for index, reader in enumerate(readers):
        if rows + reader.rows > max_rows:
            yield readers[start:index]
            start, rows = index, 0
        rows += reader.rows
    yield readers[start:]
