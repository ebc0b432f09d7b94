"""What images change about a chunk's rows: where RoPE puts them, and what they attend to."""

from collections.abc import Iterable, Sequence

import numpy as np

from affix.engine.attention.interface import Indices, KVRun, Read
from affix.engine.requests.layout import InputRange


def lag(inputs: Iterable[InputRange], position: int) -> int:
    """Under M-RoPE, an image takes only as many rotary positions as its longer side has tokens."""
    grids = (each.image.grid for each in inputs if each.image and each.end <= position)
    return sum(rows * columns - max(rows, columns) for rows, columns in filter(None, grids))


def rotary_positions(images: Sequence[InputRange], positions: Indices) -> Indices | None:
    """[rows, 3]: time, height and width. None if all three are the `positions`."""
    grids = [(each, each.image.grid) for each in images if each.image and each.image.grid]
    if not grids:
        return None
    rotary = positions[:, None].repeat(3, 1)
    for each, (rows, columns) in grids:
        low, high = positions.searchsorted((each.start, each.end)).tolist()
        if low < high:
            place = positions[low:high] - each.start
            offsets = np.stack((0 * place, *np.divmod(place, columns)), 1)
            rotary[low:high] += offsets - place[:, None]
        rotary[high:] -= each.length - max(rows, columns)
    return rotary


def rotary_times(inputs: Sequence[InputRange], tokens: int) -> Indices:
    """The positions that a prompt's first tokens are rotated to, if they are text."""
    rotary = rotary_positions(inputs, positions := np.arange(tokens))
    return positions if rotary is None else rotary[:, 0]


def reads_within_blocks(
    runs: Sequence[KVRun], positions: Indices, blocks: Sequence[tuple[int, int]], window: int
) -> list[Read]:
    """A read map under which causal attention lets the rows of each block see all of that block.

    Some rows of a block read its keys, from the first of those rows on, as if they all stood there.
    They are no more than a window's worth, so every key still leaves the window when it should.
    """
    reads, row = list[Read](), 0
    for start, end in blocks:
        for first in range(start, end, window):
            low, high = positions.searchsorted((first, min(end, first + window))).tolist()
            if low < high:
                moved = [_gathered(run, first, end) for run in runs]
                reads += Read(low - row, runs), Read(high - low, moved)
                row = high
    return [read for read in (*reads, Read(len(positions) - row, runs)) if read.rows]


def _gathered(run: KVRun, start: int, end: int) -> KVRun:
    keys = run.key_positions()
    if not (inside := (keys > start) & (keys < end)).any():
        return run
    keys = np.where(inside, start, keys)
    return run._replace(position=int(keys[0]), positions=keys)
