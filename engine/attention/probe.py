"""Measures how much attention each span token draws, one layer at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from affix.engine.attention.cpu.native import NativeProbe
from affix.engine.attention.interface import AttentionKind
from affix.engine.attention.read_map import Indices, KVRun, Read
from affix.engine.kernels.library import native_library

# The most scores held at once. A longer probe takes its rows in turns.
MAX_SCORES = 1 << 23


class Probe:
    """Sums, over layers, heads and asking rows, one softmax over the span keys that a row sees."""

    def __init__(self, runs: Sequence[KVRun], asking: range, device: torch.device) -> None:
        self.asking = asking
        self.weights = torch.zeros(sum(run.length for run in runs), device=device)
        self._runs = runs
        self._library = native_library() if device.type == "cpu" else None
        self._native: dict[bytes, NativeProbe] = {}

    def observe(self, queries: Tensor, at: Indices, keys: Tensor, kind: AttentionKind) -> None:
        """`queries` are asking rows at positions `at`; `keys` is their layer of the pool."""
        if self._library:
            if (chunk := at.tobytes()) not in self._native:
                heads = queries.shape[1], len(keys)
                self._native[chunk] = NativeProbe(
                    self._library, Read(len(at), self._runs), at, heads
                )
            self.weights += self._native[chunk].drawn(queries, keys, kind)
            return
        turn = max(1, MAX_SCORES // (queries.shape[1] * len(self.weights)))
        for first in range(0, len(at), turn):
            self._add(queries[first : first + turn], at[first : first + turn], keys, kind)

    def _add(self, queries: Tensor, at: Indices, keys: Tensor, kind: AttentionKind) -> None:
        queries = queries.transpose(0, 1).float() * kind.scale
        scores, places = [], []
        token = 0
        for run in self._runs:
            low, high = 0, run.length
            if kind.window is not None:
                low = max(low, int(at[0]) - kind.window + 1 - run.position)
                high = min(high, int(at[-1]) + kind.window - run.position)
            if low < high:
                visible = KVRun(run.slot + low, high - low, run.position + low, run.shift)
                scores.append(_scores(queries, at, keys, visible, kind))
                places.append(self.weights[token + low : token + high])
            token += run.length
        if not scores:
            return
        shares = (scores[0] if len(scores) == 1 else torch.cat(scores, -1)).softmax(-1)
        if kind.window is not None:
            shares.nan_to_num_(0)  # A row that sees no span key adds nothing.
        totals = torch.split(shares.sum((0, 1)), [len(place) for place in places])
        for place, total in zip(places, totals, strict=True):
            place += total


def turned(vectors: Tensor, positions: int, kind: AttentionKind) -> Tensor:
    """Rotated queries or keys, moved by a number of positions."""
    if kind.frequencies is None or not positions:
        return vectors
    angles = kind.frequencies.double() * positions
    cos, sin = angles.cos().to(vectors), angles.sin().to(vectors)
    first, second = vectors.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def _scores(queries: Tensor, at: Indices, keys: Tensor, run: KVRun, kind: AttentionKind) -> Tensor:
    """[heads, rows, run.length]. Asking rows of a causal model come after every span."""
    heads, rows, width = queries.shape
    grouped = turned(queries, -run.shift, kind).reshape(len(keys), -1, width)
    read = keys[:, run.slot : run.slot + run.length].float()
    scores = (grouped @ read.transpose(1, 2)).view(heads, rows, run.length)
    if kind.window is None and kind.slopes is None:
        return scores
    distance = torch.from_numpy(abs(at[:, None] - run.key_positions())).to(scores.device)
    if kind.slopes is not None:
        scores -= kind.slopes.to(scores.device)[:, None, None] * distance
    if kind.window is not None:
        scores.masked_fill_(distance >= kind.window, -torch.inf)
    return scores
