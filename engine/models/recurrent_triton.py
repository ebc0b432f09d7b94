# Triton reads annotations as its own types, so only compile-time constants carry one.
# mypy: allow-incomplete-defs, allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls
"""The scans of `recurrent.py`. A program takes some channels, or columns, through a chain."""

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from affix.engine.attention.triton.launch import Launch
from affix.engine.models.recurrent import UNIT_EPS, Recurrent

_CHANNELS_AT_ONCE = 128
_VALUES_AT_ONCE = 32
CHUNK = tl.constexpr(16)
SCAN_FIELDS = tl.constexpr(7)
EPS = tl.constexpr(UNIT_EPS)


def scan_launches(
    layer: Recurrent, inputs: Tensor, rates: Tensor, states: Tensor, scans: Tensor, out: Tensor
) -> Iterator[Launch]:
    """All are float32 but the scans, and contiguous but for the rows of `inputs`."""
    sizes, mixed = layer.sizes, inputs.new_empty(inputs.shape)
    shared = {"mixed": mixed, "states": states, "scans": scans}
    shared_sizes = {"STATE": states.shape[1], "CHANNELS": sizes.channels}
    own = {
        "inputs": inputs,
        "weights": layer.conv,
        "bias": layer.conv_bias,
        "row_stride": inputs.stride(0),
        "TAPS": sizes.taps,
        "TAIL": 1 << sizes.taps.bit_length(),
        "WIDTH": _CHANNELS_AT_ONCE,
    }
    grid: tuple[int, ...] = len(scans), -(-sizes.channels // _CHANNELS_AT_ONCE)
    yield Launch(convolve_scans, grid, shared | shared_sizes | own, {})
    own = {
        "rates": rates,
        "decays": layer.decay,
        "step_biases": layer.step_bias,
        "skips": layer.skip,
        "out": out,
        "DELTA": sizes.delta_rule,
        "HEADS": sizes.heads,
        "KEY_HEADS": sizes.key_heads,
        "KEY_DIM": sizes.key_dim,
        "VALUE_DIM": sizes.value_dim,
        "DIMS": max(16, 1 << (sizes.key_dim - 1).bit_length()),
        "WIDTH": _VALUES_AT_ONCE,
    }
    grid = len(scans), sizes.heads, -(-sizes.value_dim // _VALUES_AT_ONCE)
    yield Launch(scan_heads, grid, shared | shared_sizes | own, {"num_warps": 8, "num_stages": 1})


@triton.jit
def convolve_scans(
    inputs, weights, bias, mixed, states, scans, row_stride,
    STATE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, TAIL: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    chain = scans + tl.program_id(0) * SCAN_FIELDS
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    real = channel < CHANNELS
    for link in range(tl.load(chain + 6)):
        scan = chain + link * SCAN_FIELDS
        first, rows, source = tl.load(scan), tl.load(scan + 1), tl.load(scan + 2)
        x, before = inputs + first * row_stride + channel, states + (source + 1) * STATE + channel
        for start in range(0, rows, CHUNK):
            row = start + tl.arange(0, CHUNK)[:, None]
            total, live = tl.zeros([CHUNK, WIDTH], tl.float32), (row < rows) & real
            if bias is not None:
                total += tl.load(bias + channel, real, 0)
            for tap in tl.static_range(TAPS):
                seen = _inputs(x, before, row + tap - TAPS + 1, live, source, row_stride, CHANNELS)
                total += seen * tl.load(weights + tap * CHANNELS + channel, real, 0)
            tl.store(mixed + (first + row) * CHANNELS + channel, total * tl.sigmoid(total), live)
        back = -1 - tl.arange(0, TAIL)[:, None]
        kept = (back > -TAPS) & real
        tail = _inputs(x, before, rows + back, kept, source, row_stride, CHANNELS)
        # The target may be the source, and may be the next scan's.
        tl.debug_barrier()
        tl.store(states + (tl.load(scan + 3) + 1) * STATE + back * CHANNELS + channel, tail, kept)
        tl.debug_barrier()


@triton.jit
def _inputs(x, state_end, row, live, source, row_stride, CHANNELS: tl.constexpr):
    """Rows before a scan's first are those that its source ends with."""
    earlier = tl.load(state_end + row * CHANNELS, live & (tl.where(source < 0, 0, row) < 0), 0)
    return earlier + tl.load(x + row * row_stride, live & (row >= 0), 0)


@triton.jit
def scan_heads(
    mixed, rates, decays, step_biases, skips, out, states, scans,
    STATE: tl.constexpr, CHANNELS: tl.constexpr, DELTA: tl.constexpr, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, DIMS: tl.constexpr,
    WIDTH: tl.constexpr,
):  # fmt: skip
    """WIDTH columns of one head's state stay in registers, while the rows pass in chunks."""
    chain, head = scans + tl.program_id(0) * SCAN_FIELDS, tl.program_id(1)
    dims, column = tl.arange(0, DIMS), tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :]
    corner = states + head * KEY_DIM * VALUE_DIM
    own = corner + dims[:, None] * VALUE_DIM + column
    real = (dims[:, None] < KEY_DIM) & (column < VALUE_DIM)
    RATES: tl.constexpr = 2 * HEADS if DELTA else HEADS
    index = tl.arange(0, CHUNK)
    # Each scan has two turns: any transition's, whose values are zero, and then the state's.
    for turn in range(2 * tl.load(chain + 6)):
        scan, blank = chain + turn // 2 * SCAN_FIELDS, turn % 2 == 0
        first, transition, prior = tl.load(scan), tl.load(scan + 4), tl.load(scan + 5)
        tracked = tl.where(prior < 0, transition, -1)
        source = tl.where(blank, tracked, tl.load(scan + 2))
        target = tl.where(blank, tracked, tl.load(scan + 3))
        end = first + tl.where(target < 0, 0, tl.load(scan + 1))
        state = tl.load(own + source * STATE, real & (column < _all_if(source >= 0, VALUE_DIM)), 0)
        if tl.where(blank, -1, prior) >= 0:
            mapping = corner + transition * STATE
            if DELTA:
                for part in range(0, KEY_DIM, CHUNK):
                    inner = part + index
                    has_map = (dims[:, None] < KEY_DIM) & (inner[None, :] < KEY_DIM)
                    has_prior = (inner[:, None] < KEY_DIM) & (column < VALUE_DIM)
                    earlier = corner + prior * STATE + inner[:, None] * VALUE_DIM + column
                    state += _dot(
                        tl.load(mapping + dims[:, None] * VALUE_DIM + inner[None, :], has_map, 0),
                        tl.load(earlier, has_prior, 0),
                    )
            else:
                state += tl.load(mapping) * tl.load(own + prior * STATE, real, 0)
        for start in range(first, end, CHUNK):
            row = start + index
            live, x = row < end, mixed + row[:, None] * CHANNELS
            keyed = x + head // (HEADS // KEY_HEADS) * KEY_DIM + dims[None, :]
            has_key = live[:, None] & (dims[None, :] < KEY_DIM)
            has_value = live[:, None] & (column < _all_if(turn % 2 == 1, VALUE_DIM))
            q, k = tl.load(keyed, has_key, 0), tl.load(keyed + KEY_HEADS * KEY_DIM, has_key, 0)
            v = tl.load(x + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column, has_value, 0)
            step = tl.load(rates + (row + 1) * RATES - HEADS + head, live, 0)
            step += tl.load(step_biases + head)
            step = tl.where(live, tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step))), 0)
            logs, after = step * tl.load(decays + head), index[:, None] > index[None, :]
            kept = tl.exp(tl.cumsum(logs, 0))[:, None]
            # Summed afresh for each pair, since the differences of large sums keep few digits.
            between = tl.exp(tl.cumsum(tl.where(after, logs[:, None], 0), 0))
            between = tl.where(index[:, None] >= index[None, :], between, 0)
            if DELTA:
                q *= tl.rsqrt((tl.sum(q * q, 1) + EPS) * KEY_DIM)[:, None]
                k *= tl.rsqrt(tl.sum(k * k, 1) + EPS)[:, None]
                strength = tl.sigmoid(tl.load(rates + row * RATES + head, live, 0))[:, None]
                overlaps = tl.where(after, strength * _dot(k, tl.trans(k)) * between, 0)
                added = strength * (v - kept * _dot(k, state))
                for done in range(tl.minimum(end - start, CHUNK) - 1):
                    solved = tl.sum(tl.where(index[:, None] == done, added, 0), 0)
                    taken = tl.sum(tl.where(index[None, :] == done, overlaps, 0), 1)
                    added -= taken[:, None] * solved[None, :]
            else:
                added = step[:, None] * v
            y = kept * _dot(q, state) + _dot(_dot(q, tl.trans(k)) * between, added)
            if skips is not None:
                y += tl.load(skips + head) * v
            tl.store(out + (row[:, None] * HEADS + head) * VALUE_DIM + column, y, has_value)
            left = tl.sum(tl.where(index[:, None] == CHUNK - 1, between, 0), 0)
            state = state * tl.exp(tl.sum(logs, 0)) + _dot(tl.trans(k), added * left[:, None])
        tl.debug_barrier()
        tl.store(own + target * STATE, state, real & (column < _all_if(target >= 0, VALUE_DIM)))
        tl.debug_barrier()


@triton.jit
def _all_if(wanted, COUNT: tl.constexpr):
    return tl.where(wanted, COUNT, 0)


@triton.jit
def _dot(a, b):
    return tl.dot(a, b, input_precision="ieee")
