"""Divides a read map into jobs for the attention kernels. It runs on the host, once a step."""

from collections import defaultdict
from collections.abc import Sequence
from heapq import nlargest
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from affix.engine.attention.interface import Indices, KVRun, Read
from affix.engine.attention.triton.launch import Gpu, Tiling, fitting
from affix.engine.attention.triton.tables import (
    ABSENT,
    CASCADE_FIELDS,
    ENTRY_FIELDS,
    JOB_FIELDS,
    MERGE_FIELDS,
    RUN_FIELDS,
    Heap,
    Table,
)

# Writing a lane's part and merging it moves as many bytes as reading two keys.
_LEAST_KEYS_PER_LANE = 8
_LEAST_KEYS = 32
# A read's lanes, times the cascades that it joins. It bounds the memory of the parts.
_MOST_CASCADED_LANES = 256


class Cascade(NamedTuple):
    slot: int
    length: int
    readers: list[tuple[int, KVRun]]
    """Each read's index, and the run as it has it."""


def find_cascades(reads: Sequence[Read], group: int, widest: int) -> list[Cascade]:
    """Among the reads of at most `widest` lanes. Wider ones fill a tile by themselves."""
    readers: defaultdict[tuple[int, int], list[tuple[int, KVRun]]] = defaultdict(list)
    for index, (rows, runs) in enumerate(reads if len(reads) > 1 else ()):
        if not 0 < (lanes := rows * group) <= widest:
            continue
        shortest = max(_LEAST_KEYS, _LEAST_KEYS_PER_LANE * lanes)
        long = [run for run in runs if run.length >= shortest and run.positions is None]
        if len(long) > (most := _MOST_CASCADED_LANES // lanes):
            long = nlargest(most, long, lambda run: run.length)
        for run in long:
            readers[run.slot, run.length].append((index, run))
    return [Cascade(*place, own) for place, own in readers.items() if len(own) > 1]


_MOST_SPLITS = 64
# A narrow tile over more keys would still be at work when the others had finished.
_MOST_NARROW_KEYS = 4096
_TURNS_A_ROW, _TURNS_IN_A_GRAPH = 64, 4096


class Heads(NamedTuple):
    query_count: int
    kv_count: int
    size: int
    kv_dtype: torch.dtype

    @property
    def group(self) -> int:
        return self.query_count // self.kv_count


class Grid(NamedTuple):
    tiling: Tiling
    jobs: int


class Shape(NamedTuple):
    """All that the launches depend on. Batches of one shape differ only in their tables."""

    rows: int
    turns: int
    merges: int
    parts: int
    cascades: Grid
    tiles: tuple[Grid, ...]

    @property
    def table_sizes(self) -> list[int]:
        """Of all but the heap."""
        fixed = [
            self.rows,
            self.turns,
            self.turns,
            self.merges * MERGE_FIELDS,
            self.cascades.jobs * CASCADE_FIELDS,
        ]
        return fixed + [grid.jobs * JOB_FIELDS for grid in self.tiles]


class Work:
    """`tables`: the queries' positions, the turns' two, the merges, each grid's jobs, the heap."""

    def __init__(self, reads: Sequence[Read], positions: Indices, heads: Heads, gpu: Gpu) -> None:
        self._reads, self._positions, self._heads, self._gpu = reads, positions, heads, gpu
        self._rows = [0, *accumulate(read.rows for read in reads)]
        masks = [run.hidden for read in reads for run in read.runs if run.hidden is not None]
        self._heap = Heap(masks)
        self._turns: dict[tuple[int, int], int] = defaultdict(count().__next__)
        """The index of each distinct `shift` and `moved`."""

        cascade_tiling = gpu.cascade_tiling(heads.size, heads.kv_dtype)
        cascades = self._cascades(cascade_tiling)
        self._places, self._keys = self._list_runs(cascades)
        tilings = self._tilings()
        self._splits = self._split(tilings)
        pieces = self._pieces(cascades, cascade_tiling)
        parts = self._splits.copy()
        for cascade, own in zip(cascades, pieces, strict=True):
            for index, _ in cascade.readers:
                parts[index] += len(own)
        self._parts = [each if each > 1 else 0 for each in parts]
        """For each of a read's rows, or 0 if one job computes it whole."""
        sizes = (read.rows * each for read, each in zip(reads, self._parts, strict=True))
        self._first_parts = [0, *accumulate(sizes)]

        cascade_jobs = self._cascade_jobs(cascades, pieces, cascade_tiling.lanes)
        jobs = [self._tile_jobs(indices, tiling.lanes) for tiling, indices in tilings.items()]
        merges, turns = self._merges(), np.array([*self._turns], np.int32).reshape(-1, 2)
        self.tables: list[NDArray[np.integer]] = [positions, *turns.T, merges, cascade_jobs, *jobs]
        self.tables.append(self._heap.joined())
        self.shape = Shape(
            len(positions),
            len(turns),
            len(merges),
            self._first_parts[-1],
            Grid(cascade_tiling, len(cascade_jobs)),
            tuple(Grid(tiling, len(own)) for tiling, own in zip(tilings, jobs, strict=True)),
        )

    def padded_shape(self, rows: int) -> Shape:
        """One of a few shapes, which holds this work and that of batches like it."""

        def padded(grid: Grid) -> Grid:
            full = self._gpu.jobs(grid.tiling, self._heads.kv_count)
            return Grid(grid.tiling, _doubled_past(full, grid.jobs))

        shape = self.shape
        cascades, *tiles = grids = [padded(grid) for grid in (shape.cascades, *shape.tiles)]
        rows_met = (min(rows, grid.tiling.lanes // self._heads.group + 2) for grid in grids)
        most_parts = sum(grid.jobs * met for grid, met in zip(grids, rows_met, strict=True))
        parts = _doubled_past(min(most_parts, rows * _MOST_SPLITS // 4), shape.parts)
        turns = _doubled_past(min(_TURNS_A_ROW * rows, _TURNS_IN_A_GRAPH), shape.turns)
        return Shape(rows, turns, shape.merges and rows, parts, cascades, tuple(tiles))

    def _cascades(self, tiling: Tiling) -> list[Cascade]:
        cascades = find_cascades(self._reads, self._heads.group, tiling.lanes // 2)
        saved = sum(
            cascade.length * (len(cascade.readers) - self._cascade_tiles(cascade, tiling))
            for cascade in cascades
        )
        return cascades if self._gpu.worth_cascading(saved * self._heads.kv_count) else []

    def _lanes(self, cascade: Cascade) -> int:
        return self._heads.group * sum(self._reads[index].rows for index, _ in cascade.readers)

    def _cascade_tiles(self, cascade: Cascade, tiling: Tiling) -> int:
        return -(-self._lanes(cascade) // tiling.lanes)

    def _list_runs(self, cascades: Sequence[Cascade]) -> tuple[list[int], list[int]]:
        """Where each read's without_cascade runs start in the heap, and how many keys they have."""
        cascaded = {(index, id(run)) for cascade in cascades for index, run in cascade.readers}
        fields: list[int] = []
        starts, keys = [0], []
        for index, read in enumerate(self._reads):
            own = [run for run in read.runs if run.length and (index, id(run)) not in cascaded]
            for run in own:
                fields += self._run_fields(run)
            starts.append(len(fields))
            keys.append(sum(run.length for run in own))
        place = self._heap.add(np.array(fields, np.int32))
        return [place + start for start in starts], keys

    def _run_fields(self, run: KVRun) -> tuple[int, ...]:
        first, last, listed = run.position, run.position + run.length - 1, ABSENT
        if run.positions is not None:
            first, last, listed = run.positions[0], run.positions[-1], self._heap.add(run.positions)
        turn, mask = self._turns[run.shift, run.moved], self._heap.mask(run.hidden)
        return run.slot, run.length, first, last, turn, listed, mask

    def _tilings(self) -> dict[Tiling, list[int]]:
        """Decodes get the narrowest tile, and the other reads one that suits the widest."""
        choices = self._gpu.tilings(self._heads.size, self._heads.kv_dtype)
        lanes = [read.rows * self._heads.group for read in self._reads]
        wide = fitting(choices, max(lanes))
        tilings: dict[Tiling, list[int]] = {wide: [], choices[0]: []}
        for index, own in enumerate(lanes):
            if own:
                tilings[wide if own > choices[0].lanes else choices[0]].append(index)
        return {tiling: indices for tiling, indices in tilings.items() if indices}

    def _split(self, tilings: dict[Tiling, list[int]]) -> list[int]:
        """How many jobs share each read's keys, so that all jobs get about as many."""
        splits, group = [1] * len(self._reads), self._heads.group
        for tiling, indices in tilings.items():
            tiles = [-(-self._reads[index].rows * group // tiling.lanes) for index in indices]
            keys = sum(own * self._keys[index] for own, index in zip(tiles, indices, strict=True))
            share = self._share(keys, tiling)
            if tiling.lanes <= 16:
                share = min(share, _MOST_NARROW_KEYS)
            for index in indices:
                splits[index] = _ways_to_split(self._keys[index], share)
        return splits

    def _share(self, keys: int, tiling: Tiling) -> float:
        return max(self._gpu.least_keys, keys / self._gpu.jobs(tiling, self._heads.kv_count))

    def _pieces(self, cascades: Sequence[Cascade], tiling: Tiling) -> list[range]:
        """Where each piece of each cascade's keys starts. They are whole blocks."""
        keys = sum(cascade.length * self._cascade_tiles(cascade, tiling) for cascade in cascades)
        share, pieces = self._share(keys, tiling), []
        for cascade in cascades:
            ways = _ways_to_split(cascade.length, share)
            pieces.append(
                range(0, cascade.length, -(-cascade.length // (ways * tiling.keys)) * tiling.keys)
            )
        return pieces

    def _cascade_jobs(
        self, cascades: Sequence[Cascade], pieces: Sequence[range], lanes: int
    ) -> Table:
        jobs, taken = [], self._splits.copy()
        for cascade, starts in zip(cascades, pieces, strict=True):
            place, end = self._list_entries(cascade, len(starts), taken), self._lanes(cascade)
            for piece, key in enumerate(starts):
                keys = cascade.slot, key, min(key + starts.step, cascade.length), piece
                jobs += [(at, min(at + lanes, end), place, *keys) for at in range(0, end, lanes)]
        return np.array(jobs, np.int32).reshape(-1, CASCADE_FIELDS)

    def _list_entries(self, cascade: Cascade, pieces: int, taken: list[int]) -> int:
        """An entry for each row in a cascade. `taken` counts each read's parts so far."""
        fields: list[int] = []
        for index, run in cascade.readers:
            turn, mask = self._turns[run.shift, run.moved], self._heap.mask(run.hidden)
            part = self._first_parts[index] + taken[index]
            taken[index] += pieces
            for row in range(self._rows[index], self._rows[index + 1]):
                fields += row, -run.position, turn, mask, part
                part += self._parts[index]
        entries = np.array(fields, np.int32).reshape(-1, ENTRY_FIELDS)
        entries[:, 1] += self._positions[entries[:, 0]]
        return self._heap.add(entries)

    def _tile_jobs(self, indices: Sequence[int], lanes: int) -> Table:
        fields: list[int] = []
        group = self._heads.group
        for index in indices:
            row, end, parts = self._rows[index], self._rows[index + 1] * group, self._parts[index]
            place, splits = self._places[index], self._splits[index]
            runs = place, (self._places[index + 1] - place) // RUN_FIELDS
            part = self._first_parts[index] - row * parts
            # Last rows first: under a causal mask they take longest.
            for lane in reversed(range(row * group, end, lanes)):
                for split in range(splits):
                    fields += (
                        lane,
                        min(lane + lanes, end),
                        *runs,
                        split,
                        splits,
                        part + split,
                        parts,
                    )
        return np.array(fields, np.int32).reshape(-1, JOB_FIELDS)

    def _merges(self) -> Table:
        parts = np.repeat(self._parts, [read.rows for read in self._reads])
        table = np.stack([np.arange(len(parts)), parts.cumsum() - parts, parts], 1, dtype=np.int32)
        merged: Table = table[parts > 0]
        return merged


def _ways_to_split(keys: int, share: float) -> int:
    return max(1, min(_MOST_SPLITS, int(keys / share)))


def _doubled_past(start: int, least: int) -> int:
    """0 stays 0."""
    return least and start << ((least - 1) // start).bit_length()
