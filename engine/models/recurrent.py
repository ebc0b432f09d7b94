"""Gated DeltaNet and Mamba-2, as one recurrence. For each head and token, in float32:

S = exp(step * decay) * S
S += key * strength * (value - key S)      Mamba-2: S += key * step * value
result = query S                           Mamba-2 adds skip * value

So some rows take any S to T S + C. Their transition T is what they make of an identity when their
values are zero. It has a state's slot, and lies in the corner of each head's matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn import functional

from affix.engine.attention.interface import Scan
from affix.engine.models import ops
from affix.engine.models.formats.interface import Linear, TensorSource
from affix.engine.models.matrices import MatrixReader
from affix.engine.models.spec import ModelSpec, Recurrence

_CHUNK_ROWS = 64
UNIT_EPS = 1e-6


@dataclass(slots=True)
class Recurrent:
    """Its tensors are float32. The layer's `qkv` gives its channels, and then its gates."""

    sizes: Recurrence
    rates: Linear
    """Gives each head's strength, if the rule has one, and then each one's step."""
    conv: Tensor
    """[taps, channels], the oldest input's first."""
    conv_bias: Tensor | None
    decay: Tensor
    """[heads], below zero."""
    step_bias: Tensor
    skip: Tensor | None
    norm: ops.Norm
    """Of each head before the gate, or in Mamba-2 of each key head's heads after it."""

    def __call__(self, projected: Tensor, x: Tensor, states: Tensor, scans: Tensor) -> Tensor:
        """`states` is the layer's [slots, size], and `scans` a `scan_table`."""
        sizes = self.sizes
        inputs, gates = projected.float().tensor_split([sizes.channels], 1)
        y = self._scan(inputs, self.rates(x).float(), states, scans)
        gates = functional.silu(gates)
        y = y if sizes.delta_rule else y * gates
        groups = y.view(len(y), sizes.heads if sizes.delta_rule else sizes.key_heads, -1)
        y = functional.rms_norm(groups, groups.shape[2:], eps=self.norm.eps).flatten(1)
        y *= self.norm.weight
        return (y * gates if sizes.delta_rule else y).to(x.dtype)

    def _scan(self, inputs: Tensor, rates: Tensor, states: Tensor, scans: Tensor) -> Tensor:
        if inputs.is_cuda:
            from affix.engine.models.recurrent_triton import scan_launches

            y = inputs.new_empty(len(inputs), self.sizes.value_size)
            for launch in scan_launches(self, inputs, rates, states, scans, y):
                launch.run(y.device)
            return y
        sizes, results = self.sizes, []
        for first, count, source, target, transition, prior, _ in scans.tolist():
            state = states[source].clone() if source >= 0 else torch.zeros_like(states[target])
            if prior >= 0:
                left = mapped(transition_in(states[transition], sizes), states[prior], sizes)
                matrices_in(state, sizes).add_(left)
            tracked = states[transition] if prior < 0 <= transition else None
            for start in range(first, first + count, _CHUNK_ROWS):
                rows = slice(start, min(start + _CHUNK_ROWS, first + count))
                results.append(self._advance(state, tracked, inputs[rows], rates[rows]))
            states[target] = state
        return torch.cat(results)

    def _advance(
        self, state: Tensor, transition: Tensor | None, inputs: Tensor, rates: Tensor
    ) -> Tensor:
        """Takes a state through some rows at once, in place."""
        sizes, rows = self.sizes, len(inputs)
        tail = state[sizes.key_dim * sizes.value_size :]
        window = torch.cat([tail.view(-1, sizes.channels), inputs])
        tail.copy_(window[rows:].flatten())
        mixed = (window.unfold(0, sizes.taps, 1) * self.conv.T).sum(2)
        mixed = functional.silu(mixed if self.conv_bias is None else mixed + self.conv_bias)

        # From here on, each is [heads, rows, ...].
        keyed = (
            mixed[:, : 2 * sizes.key_size].view(rows, 2, sizes.key_heads, -1).permute(1, 2, 0, 3)
        )
        if sizes.delta_rule:
            keyed = keyed * (keyed.square().sum(3, keepdim=True) + UNIT_EPS).rsqrt()
            keyed[0] *= sizes.key_dim**-0.5
        queries, keys = keyed.repeat_interleave(sizes.heads // sizes.key_heads, 1)
        values = mixed[:, 2 * sizes.key_size :].view(rows, sizes.heads, -1).transpose(0, 1)
        steps = functional.softplus(rates[:, -sizes.heads :] + self.step_bias).T[..., None]
        # In float64, since the differences of large sums would keep few digits.
        logs = (steps * self.decay[:, None, None]).double().cumsum(1)
        kept, between = logs.exp().float(), (logs - logs.mT).tril().exp().tril().float()

        def take(matrix: Tensor, values: Tensor) -> Tensor:
            added = steps * values
            if sizes.delta_rule:
                strengths = rates[:, : sizes.heads].sigmoid().T[..., None]
                overlaps = strengths * (keys @ keys.mT) * between
                wanted = strengths * (values - kept * (keys @ matrix))
                added = solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
            y: Tensor = kept * (queries @ matrix) + (queries @ keys.mT * between) @ added
            matrix.mul_(kept[:, -1:]).baddbmm_(keys.mT * between[:, -1:], added)
            return y

        if transition is not None:
            take(matrices_in(transition, sizes), torch.zeros_like(values))
        y = take(matrices_in(state, sizes), values)
        y = y if self.skip is None else y + self.skip[:, None, None] * values
        return y.transpose(0, 1).flatten(1)


def matrices_in(state: Tensor, sizes: Recurrence) -> Tensor:
    """A view, [heads, key_dim, value_dim]."""
    return state[: sizes.key_dim * sizes.value_size].view(sizes.heads, sizes.key_dim, -1)


def transition_in(state: Tensor, sizes: Recurrence) -> Tensor:
    """A view, [heads, transition_dim, transition_dim]."""
    return matrices_in(state, sizes)[:, : sizes.transition_dim, : sizes.transition_dim]


def mapped(transition: Tensor, state: Tensor, sizes: Recurrence) -> Tensor:
    """What a transition leaves of a state's matrices."""
    matrices = matrices_in(state, sizes)
    return transition @ matrices if sizes.delta_rule else transition * matrices


def scan_table(scans: Sequence[Scan], rows: int) -> Tensor:
    """int64 [scans, 7]: each one's first row, its fields, and how many scans its chain has.

    A chain is consecutive scans that share no slot with any others, so chains may run side by side.
    Only its first scan has that count, and the rest have 0.
    """
    if sum(scan.rows for scan in scans) != rows or min(scan.rows for scan in scans) < 1:
        raise ValueError("the scans must cover each row once, and none may be empty")
    last = {slot: index for index, scan in enumerate(scans) for slot in scan[1:] if slot >= 0}
    table: list[list[int]] = []
    row = chain = end = 0
    for index, scan in enumerate(scans):
        chain = index if index > end else chain
        end = max(end, index, *(last.get(slot, 0) for slot in scan[1:]))
        table.append([row, *scan, 0])
        table[chain][-1] += 1
        row += scan.rows
    return torch.tensor(table)


def read_recurrent(
    spec: ModelSpec, module: str, source: TensorSource, matrices: MatrixReader
) -> tuple[Linear, Recurrent]:
    """A layer's `qkv`, and the rest."""
    sizes, names = spec.recurrence, spec.names.recurrent
    assert sizes and names
    keys, values, heads, channels = sizes.key_size, sizes.value_size, sizes.heads, sizes.channels
    project_rows, rate_rows = [channels, values], [heads, heads]
    project_order = rate_order = None
    channel_order = torch.arange(channels)
    if not sizes.delta_rule:
        project_rows = rate_rows = [values + channels + heads]
        gate, x, b, c, rate_order = _stretches([values, values, keys, keys, heads])
        project_order, channel_order = torch.cat([c, b, x, gate]), torch.cat([c, b, x]) - values
    elif names.by_key_head:
        project_order = torch.cat(_stretches([keys, keys, values, values], sizes.key_heads))
        rate_order = torch.cat(_stretches(rate_rows, sizes.key_heads))

    def floats(name: str, *shape: int) -> Tensor:
        return source(f"{module}.{name}", shape).float()

    project, rates = ([f"{module}.{name}" for name in own] for own in (names.project, names.rates))
    if sizes.delta_rule:
        norm = floats("norm.weight", sizes.value_dim).repeat(heads)
    else:
        norm = floats("norm.weight", values)
    return matrices.product("recurrent", project, project_rows, project_order), Recurrent(
        sizes,
        rates=matrices.unrounded().product("recurrent", rates, rate_rows, rate_order),
        conv=floats("conv1d.weight", channels, 1, sizes.taps)[channel_order, 0].T.contiguous(),
        conv_bias=floats("conv1d.bias", channels)[channel_order] if "conv" in spec.biased else None,
        decay=-floats("A_log", heads).exp(),
        step_bias=floats("dt_bias", heads),
        skip=None if sizes.delta_rule else floats("D", heads),
        norm=ops.Norm(norm, None, spec.norm_eps, True),
    )


def _stretches(sizes: Sequence[int], groups: int = 1) -> list[Tensor]:
    """The rows of each part of a matrix, where each group holds its share of every part in turn."""
    rows = torch.arange(sum(sizes)).view(groups, -1)
    return [part.flatten() for part in rows.split_with_sizes([size // groups for size in sizes], 1)]
