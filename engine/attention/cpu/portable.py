"""Attention over the read map in torch operators, for any processor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from affix.engine.attention.cpu.jobs import AttentionJob, QueryRows, cut, plan_jobs
from affix.engine.attention.interface import AttentionKind, Indices, KVRun, Read
from affix.engine.attention.quantized_kv import KEYS, VALUES, widened
from affix.engine.kernels.library import multiplies_natively

_JOB_ROWS = 256
# Shorter runs are gathered into one block, since an operator call costs more than their copy.
_SHORTEST_IN_PLACE = 64
# With fewer queries than this, two plain products beat the flash operator.
_FEWEST_FLASH_QUERIES = 128
# Finite, so that a row that sees nothing of a block gets no weight there instead of NaN.
_UNSEEN = -1e30
_flash = getattr(torch, "_scaled_dot_product_flash_attention_for_cpu", None)


@dataclass(frozen=True, slots=True)
class _Block:
    """One product: some query rows against some slots."""

    rows: slice | Tensor
    slots: slice | Tensor
    turn: tuple[Tensor, Tensor] | None
    """Cosines and signed sines that turn the queries back, [rows or 1, 1, head_dim]."""
    moved: Tensor | None
    """[rows or 1, 1, 1]"""
    bias: Tensor | None
    """[1, rows * group, keys]"""
    distance: Tensor | None
    """ALiBi only: [rows, 1, keys]"""


class TorchPlan:
    def __init__(self, reads: Sequence[Read], positions: Indices) -> None:
        self._jobs = plan_jobs(reads, _JOB_ROWS, few_rows=_JOB_ROWS // 4)
        self._positions = positions
        self._blocks: dict[AttentionKind, list[_Block]] = {}

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        kind: AttentionKind,
        sinks: Tensor | None = None,
        correction: Tensor | None = None,
    ) -> Tensor:
        rows, heads, head_dim = queries.shape
        kv_heads = keys.shape[0]
        group = heads // kv_heads
        if kind not in self._blocks:
            self._blocks[kind] = [
                _block(readers, self._positions, kind, group)
                for job in self._jobs
                for readers in _products(job, self._positions, kind)
            ]
        dtype = keys.dtype if keys.is_floating_point() else queries.dtype
        dtype = dtype if multiplies_natively(dtype) else torch.float32
        grouped = (
            torch.unflatten(queries, 1, (kv_heads, group)).transpose(0, 1).float() * kind.scale
        )
        output = torch.zeros(kv_heads, rows, group, head_dim)
        log_total = torch.full((kv_heads, rows, group, 1), _UNSEEN)
        if sinks is not None:
            log_total[:] = sinks.view(kv_heads, 1, group, 1)
        for block in self._blocks[kind]:
            asking = grouped[:, block.rows]
            if block.turn is not None:
                asking = _turned(asking, block.turn)
            offset = None
            if correction is not None and block.moved is not None:
                own = block.moved * correction.flatten(1)[:, None, None]
                real, imaginary, offset = own.tensor_split([head_dim // 2, head_dim], -1)
                asking = _turned(asking, _factors(1 + real, imaginary))
            part, log_sum = _softmax_product(
                asking.flatten(1, 2).to(dtype),
                widened(keys[:, block.slots], KEYS, dtype),
                widened(values[:, block.slots], VALUES, dtype),
                _bias(block, kind, kv_heads),
            )
            log_sum = log_sum.reshape(kv_heads, -1, group, 1)
            part = part.reshape(asking.shape).float()
            before = log_total[:, block.rows]
            output[:, block.rows] = output[:, block.rows].lerp(
                part if offset is None else part + offset, torch.sigmoid(log_sum - before)
            )
            log_total[:, block.rows] = torch.logaddexp(before, log_sum)
        return output.transpose(0, 1).reshape(queries.shape).to(queries.dtype).contiguous()


def _factors(real: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor]:
    """Those of a query's component and its partner, in place of multiplying keys by these."""
    return torch.cat([real, real], -1), torch.cat([imaginary, -imaginary], -1)


def _turned(queries: Tensor, factors: tuple[Tensor, Tensor]) -> Tensor:
    return torch.addcmul(queries * factors[0], queries.roll(queries.shape[-1] // 2, -1), factors[1])


def _softmax_product(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Attention over these keys alone, and the log of each softmax's denominator."""
    if _flash is not None and queries.shape[1] >= _FEWEST_FLASH_QUERIES:
        mask = None if bias is None else bias[None]
        return tuple(_flash(queries[None], keys[None], values[None], attn_mask=mask, scale=1.0))
    scores = torch.bmm(queries, keys.mT).float()
    if bias is not None:
        scores += bias
    weights = scores.softmax(-1)
    # The largest weight is exp(largest score) over the denominator.
    return torch.bmm(weights.to(values.dtype), values), scores.amax(-1) - weights.amax(-1).log()


def _bias(block: _Block, kind: AttentionKind, kv_heads: int) -> Tensor | None:
    if block.distance is None or kind.slopes is None:
        return block.bias
    penalty = (block.distance * -kind.slopes.view(kv_heads, 1, -1, 1)).flatten(1, 2)
    return penalty if block.bias is None else penalty.add_(block.bias)


def _products(job: AttentionJob, positions: Indices, kind: AttentionKind) -> Iterator[AttentionJob]:
    """Splits a job into products that each have one turn per reader and no repeated row."""
    if len(job) > 1:
        pending = [reader for reader in job if any(_in_reach(reader, positions, kind))]
        while pending:
            distinct = {reader.row: reader for reader in pending}
            yield list(distinct.values())
            pending = [reader for reader in pending if distinct[reader.row] is not reader]
        return
    short: dict[tuple[int, int], list[KVRun]] = {}
    for run in _in_reach(job[0], positions, kind):
        if run.length < _SHORTEST_IN_PLACE:
            short.setdefault((run.shift, run.moved), []).append(run)
        else:
            yield [job[0]._replace(runs=[run])]
    for runs in short.values():
        yield [job[0]._replace(runs=runs)]


def _in_reach(reader: QueryRows, positions: Indices, kind: AttentionKind) -> Iterator[KVRun]:
    """The runs without the keys that are out of every query's range."""
    first, last = positions[reader.row], positions[reader.row + reader.rows - 1]
    reach = kind.window or 1 << 40
    bounds = (first - reach + 1, first, last + (1 if kind.causal else reach))
    for run in reader.runs:
        start, diagonal, end = np.searchsorted(run.key_positions(), bounds).tolist()
        # What lies before every query needs no causal mask.
        if kind.causal and min(diagonal - start, end - diagonal) >= _SHORTEST_IN_PLACE:
            yield cut(run, start, diagonal)
            start = diagonal
        if end > start:
            yield cut(run, start, end)


def _block(readers: AttentionJob, positions: Indices, kind: AttentionKind, group: int) -> _Block:
    rows = [(reader.row, reader.rows) for reader in readers]
    slots = [(run.slot, run.length) for run in readers[0].runs]
    bias = distance = None
    if kind.slopes is not None or any(_masked(reader, positions, kind) for reader in readers):
        behind, unseen = map(
            np.concatenate,
            zip(*(_geometry(reader, positions, kind) for reader in readers), strict=True),
        )
        if unseen.any():
            bias = torch.from_numpy(unseen.repeat(group, 0) * np.float32(_UNSEEN))[None]
        if kind.slopes is not None:
            distance = torch.from_numpy(np.abs(behind)).float()[:, None]
    runs = [each.runs[0] for each in readers for _ in range(each.rows if len(readers) > 1 else 1)]
    moved = torch.tensor([[[run.moved]] for run in runs]) if any(r.moved for r in runs) else None
    return _Block(_index(rows), _index(slots), _turn(runs, kind), moved, bias, distance)


def _masked(reader: QueryRows, positions: Indices, kind: AttentionKind) -> bool:
    return kind.window is not None or any(
        run.hidden is not None or (kind.causal and run.key_positions()[-1] > positions[reader.row])
        for run in reader.runs
    )


def _geometry(
    reader: QueryRows, positions: Indices, kind: AttentionKind
) -> tuple[Indices, np.typing.NDArray[np.bool_]]:
    """How far each key is behind each query, and whether it is out of that query's sight."""
    key_positions = np.concatenate([run.key_positions() for run in reader.runs])
    behind = positions[reader.row : reader.row + reader.rows, None] - key_positions
    unseen = behind < 0 if kind.causal else np.zeros(behind.shape, np.bool_)
    if kind.window is not None:
        unseen |= np.abs(behind) >= kind.window
    unseen |= np.concatenate(
        [
            np.zeros(run.length, np.bool_) if run.hidden is None else run.hidden
            for run in reader.runs
        ]
    )
    return behind, unseen


def _turn(runs: Sequence[KVRun], kind: AttentionKind) -> tuple[Tensor, Tensor] | None:
    shifts = [run.shift for run in runs]
    if kind.frequencies is None or not any(shifts):
        return None
    angles = torch.tensor(shifts)[:, None, None] * kind.frequencies.double()
    return _factors(angles.cos().float(), angles.sin().float())


def _index(ranges: list[tuple[int, int]]) -> slice | Tensor:
    """Selects (start, length) ranges, as a view where they follow one another."""
    start, total = ranges[0][0], 0
    for first, length in ranges:
        if first != start + total:
            return torch.from_numpy(np.concatenate([np.arange(s, s + n) for s, n in ranges]))
        total += length
    return slice(start, start + total)
