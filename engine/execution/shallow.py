"""Rows that stop at some depth: anchors that keep their span's KV in the later layers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from affix.engine.attention.int8_kv import narrowed, widened
from affix.engine.attention.interface import AttentionKind
from affix.engine.attention.probe import turned
from affix.engine.attention.read_map import Indices
from affix.engine.execution.plan import Chunk, ShallowRows


def split_shallow(chunk: Chunk, kv: Tensor, kinds: Sequence[AttentionKind]) -> list[Chunk]:
    """Copies the KV that shallow rows don't compute, and gives plain chunks that do the rest.

    The first stops at their depth. The second takes the other rows through every layer, so the few
    that lie among the shallow ones are computed twice. In return, no model needs to know of this.
    """
    shallow = chunk.shallow
    if shallow is None or (chunk.depth or len(kinds)) <= shallow.depth:
        return [chunk]
    rows = shallow.rows - chunk.start
    _copy_later_layers(shallow, chunk.slots[rows], kv, kinds)
    lower = _rows_of(chunk, np.arange(rows[-1] + 1))._replace(readouts=(), depth=shallow.depth)
    deep = np.delete(np.arange(len(chunk.tokens)), rows)
    if not len(deep):
        return [lower]
    readouts = [
        readout._replace(rows=chunk.start + deep.searchsorted(readout.rows - chunk.start))
        for readout in chunk.readouts
    ]
    return [lower, _rows_of(chunk, deep)._replace(readouts=readouts)]


def _rows_of(chunk: Chunk, rows: Indices) -> Chunk:
    return chunk._replace(
        tokens=chunk.tokens[rows],
        positions=chunk.positions[rows],
        slots=chunk.slots[rows],
        shallow=None,
    )


def _copy_later_layers(
    shallow: ShallowRows, slots: Indices, kv: Tensor, kinds: Sequence[AttentionKind]
) -> None:
    packed = np.stack((slots, shallow.sources, shallow.shifts))
    targets, sources, shifts = torch.from_numpy(packed).to(kv.device)
    for layer, kind in zip(kv[shallow.depth :], kinds[shallow.depth :], strict=True):
        copied = layer.index_select(2, sources)
        copied[:1] = narrowed(turned(widened(copied[:1]), shifts[:, None], kind), kv.dtype)
        layer.index_copy_(2, targets, copied)
