"""Scores span tokens as anchors: by the attention that they draw, or by their KV's error."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from affix.engine.attention.cpu.backend import NativeProbe
from affix.engine.attention.interface import AttentionKind, Indices, KVRun, Read
from affix.engine.attention.quantized_kv import KEYS, widened, widened_parts
from affix.engine.kernels.library import native_library

# The most scores held at once. A longer probe takes its rows in turns.
MAX_SCORES = 1 << 23


class Probe:
    """Sums, over layers, heads and asking rows, one softmax over the span keys that a row sees."""

    def __init__(self, runs: Sequence[KVRun], at: Indices, device: torch.device) -> None:
        """`at` are the asking rows' positions."""
        self.weights = torch.zeros(sum(run.length for run in runs), device=device)
        self._runs = runs
        self._at = at
        self._library = native_library() if device.type == "cpu" else None
        self._native: dict[tuple[int, int], NativeProbe] = {}
        self._on_gpu = None
        if device.type == "cuda":
            from affix.engine.attention.triton.probe import TritonProbe

            self._on_gpu = TritonProbe(runs, at, device)

    def observe(self, queries: Tensor, keys: Tensor, kind: AttentionKind) -> None:
        """`queries` are the asking rows' in some layer, and `keys` is that layer of the pool."""
        at = self._at
        if self._on_gpu:
            self.weights += self._on_gpu.drawn(queries, keys, kind)
            return
        if self._library:
            read, heads = Read(len(at), self._runs), (queries.shape[1], len(keys))
            if heads not in self._native:
                self._native[heads] = NativeProbe(self._library, read, at, heads)
            self.weights += self._native[heads].drawn(queries, keys, kind)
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


def deviation(
    kv: Tensor, spans: Sequence[KVRun], fresh_runs: Sequence[KVRun], kind: AttentionKind
) -> Tensor:
    """The squared distance between each span token's KV and the fresh KV at its position.

    `kv` is one layer of the pool. `fresh_runs` hold each of those positions once, unshifted.
    """
    slots = np.concatenate([run.slot + np.arange(run.length) for run in fresh_runs])
    held, wanted = (
        np.concatenate([run.key_positions() for run in runs]) for runs in (fresh_runs, spans)
    )
    order = held.argsort()
    slots = slots[order[held.searchsorted(wanted, sorter=order)]]
    fresh = widened_parts(kv[:, :, torch.from_numpy(slots).to(kv.device)])
    cached = []
    for run in spans:
        keys, *values = widened_parts(kv[:, :, run.slot : run.slot + run.length])
        cached.append(torch.stack((turned(keys, run.shift, kind), *values)))
    distances = (fresh - torch.cat(cached, 2)).square().sum((0, 1, 3))
    # Rounding noise must not rank tokens that don't deviate at all: those tie.
    noise = 1e-8 * fresh.square().sum((0, 1, 3))
    return torch.where(distances > noise, distances, 0)


def turned(vectors: Tensor, positions: int | Tensor, kind: AttentionKind) -> Tensor:
    """Rotated queries or keys, moved by a number of positions, or by a column of them."""
    if kind.frequencies is None or (isinstance(positions, int) and not positions):
        return vectors
    angles = kind.frequencies.double() * positions
    cos, sin = angles.cos().to(vectors), angles.sin().to(vectors)
    first, second = vectors.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def _scores(queries: Tensor, at: Indices, keys: Tensor, run: KVRun, kind: AttentionKind) -> Tensor:
    """[heads, rows, run.length]. Asking rows of a causal model come after every span."""
    heads, rows, width = queries.shape
    grouped = turned(queries, -run.shift, kind).reshape(len(keys), -1, width)
    read = widened(keys[:, run.slot : run.slot + run.length], KEYS)
    scores = (grouped @ read.transpose(1, 2)).view(heads, rows, run.length)
    if kind.window is None and kind.slopes is None:
        return scores
    distance = torch.from_numpy(abs(at[:, None] - run.key_positions())).to(scores.device)
    if kind.slopes is not None:
        scores -= kind.slopes.to(scores.device)[:, None, None] * distance
    if kind.window is not None:
        scores.masked_fill_(distance >= kind.window, -torch.inf)
    return scores
