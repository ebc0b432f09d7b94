"""Finds the runs that several short reads share, so that their queries go over each together."""

from collections import defaultdict
from collections.abc import Sequence
from heapq import nlargest
from typing import NamedTuple

from affix.engine.attention.read_map import KVRun, Read

# Writing a lane's part and merging it moves as many bytes as reading two keys.
_LEAST_KEYS_PER_LANE = 8
_LEAST_KEYS = 32
# A read's lanes, times the stacks that it joins. It bounds the memory of the parts.
_MOST_STACKED_LANES = 256


class Stack(NamedTuple):
    slot: int
    length: int
    readers: list[tuple[int, KVRun]]
    """Each read's index, and the run as it has it."""


def find_stacks(reads: Sequence[Read], group: int, widest: int) -> list[Stack]:
    """Among the reads of at most `widest` lanes. Wider ones fill a tile by themselves."""
    readers: defaultdict[tuple[int, int], list[tuple[int, KVRun]]] = defaultdict(list)
    for index, (rows, runs) in enumerate(reads if len(reads) > 1 else ()):
        if not 0 < (lanes := rows * group) <= widest:
            continue
        shortest = max(_LEAST_KEYS, _LEAST_KEYS_PER_LANE * lanes)
        long = [run for run in runs if run.length >= shortest and run.positions is None]
        if len(long) > (most := _MOST_STACKED_LANES // lanes):
            long = nlargest(most, long, lambda run: run.length)
        for run in long:
            readers[run.slot, run.length].append((index, run))
    return [Stack(*place, own) for place, own in readers.items() if len(own) > 1]
