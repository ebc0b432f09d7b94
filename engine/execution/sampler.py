"""From logits to tokens and log probabilities. The random numbers come with the plan."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from affix.engine.execution.plan import (
    Denoise,
    Denoised,
    Distribution,
    Logits,
    Offsets,
    Penalties,
    Propose,
    Proposed,
    Reading,
    ReadLogits,
    Sample,
    Sampled,
    Score,
    Scored,
)
from affix.engine.requests.outputs import Logprob

# Sorting a whole vocabulary takes milliseconds on a CPU, and a nucleus is nearly always small.
NUCLEUS_GUESS = 512
# Working copies of more rows would each be mapped afresh, which costs more than filling them.
_ROWS_IN_CACHE = 16


def sample(logits: Tensor, draws: Sequence[Sample]) -> list[Sampled]:
    """One row for each draw. Changes `logits`, in a fixed number of launches and one wait."""
    asking = [row for row, draw in enumerate(draws) if draw.top_logprobs is not None]
    # Log probabilities are the model's own, from before penalties and temperature.
    scores = logits[_beside(logits, asking)].log_softmax(-1) if asking else None
    _penalize(logits, {row: draw.penalties for row, draw in enumerate(draws) if draw.penalties})
    if biases := {row: draw.bias for row, draw in enumerate(draws) if draw.bias}:
        places, amounts = _gathered(logits, biases)
        logits[places] += amounts
    _constrain(logits, {r: d.allowed for r, d in enumerate(draws) if d.allowed is not None})
    tokens = choose(logits, [draw.distribution for draw in draws], [draw.uniform for draw in draws])
    if scores is None:
        return [Sampled(token, None) for token in tokens.tolist()]
    tops = [draws[row].top_logprobs or 0 for row in asking]
    table = _logprob_table(scores, tokens[_beside(logits, asking)], max(tops))
    chosen, rest = np.split(torch.cat((tokens, table.flatten())).cpu().numpy(), [len(draws)])
    logprobs = dict(zip(asking, map(_logprob, rest.reshape(table.shape), tops), strict=True))
    return [Sampled(int(token), logprobs.get(row)) for row, token in enumerate(chosen)]


def propose(logits: Tensor, readouts: Sequence[Propose]) -> list[Proposed]:
    """`logits` has all their rows, in order, and is changed. It waits for the device once."""
    counts = [len(readout.rows) for readout in readouts]
    ends = np.cumsum(counts)
    for readout, end in zip(readouts, ends, strict=True):
        if readout.bias:
            _add(logits[end - len(readout.rows) : end], readout.bias)
    scores = logits.log_softmax(-1)
    scores[:, readouts[0].mask_token] = -torch.inf
    settings = [readout.distribution for readout in readouts for _ in range(len(readout.rows))]
    tokens = choose(scores, settings, [each for readout in readouts for each in readout.uniforms])
    confidence = scores.gather(1, tokens[:, None])[:, 0].double().exp()
    parts = (np.split(each.cpu().numpy(), ends[:-1]) for each in (tokens, confidence))
    return [Proposed(*own) for own in zip(*parts, strict=True)]


def denoise(
    logits: Tensor, readout: Denoise, part: slice, embed: Callable[[Tensor], Tensor]
) -> Denoised:
    """`logits` are those of `readout.rows[part]`, and are changed."""
    if readout.bias:
        _add(logits, readout.bias)
    chances = logits.div_(readout.temperature).softmax(-1)
    drawn = choose(logits, [readout.distribution] * len(logits), readout.uniforms[part].tolist())
    likeliest = choose(logits, [Distribution()] * len(logits), [0.0] * len(logits))
    parts = drawn, likeliest, torch.special.entr(chances).sum(-1), embed(chances).float()
    return Denoised(*(each.cpu().numpy() for each in parts))


def read(logits: Tensor, readout: Score | ReadLogits, part: slice) -> Reading:
    """`logits` are those of `readout.rows[part]`."""
    if isinstance(readout, ReadLogits):
        return Logits(logits.cpu().numpy())
    tokens, top = _beside(logits, readout.tokens[part]), readout.top_logprobs
    table = _logprob_table(logits.log_softmax(-1), tokens, top)
    return Scored([_logprob(row, top) for row in table.cpu().numpy()])


def choose(logits: Tensor, settings: Sequence[Distribution], uniforms: Sequence[float]) -> Tensor:
    """One token for each row, given its settings and its draw from [0, 1)."""
    if logits.is_cpu and len(logits) > _ROWS_IN_CACHE:
        parts = (slice(at, at + _ROWS_IN_CACHE) for at in range(0, len(logits), _ROWS_IN_CACHE))
        return torch.cat([choose(logits[part], settings[part], uniforms[part]) for part in parts])
    drawing = [row for row, distribution in enumerate(settings) if not distribution.greedy]
    if len(drawing) == len(settings):
        return _draw(logits, settings, uniforms)
    # NumPy's is vectorized; torch's takes ten times as long on a CPU.
    tokens = torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    if drawing:
        rows, own = _beside(logits, drawing), [settings[row] for row in drawing]
        tokens[rows] = _draw(logits[rows], own, [uniforms[row] for row in drawing])
    return tokens


def _penalize(logits: Tensor, by_row: Mapping[int, Penalties]) -> None:
    if not by_row:
        return
    repeated, counted = {}, {}
    for row, own in by_row.items():
        repeated[row] = Offsets(own.seen, np.full(len(own.seen), own.repetition, np.float32))
        amounts = own.presence + own.frequency * own.counts.astype(np.float32)
        counted[row] = Offsets(own.generated, amounts)
    places, factors = _gathered(logits, repeated)
    values = logits[places]
    logits[places] = torch.where(values > 0, values / factors, values * factors)
    places, losses = _gathered(logits, counted)
    logits[places] -= losses


def _gathered(logits: Tensor, by_row: Mapping[int, Offsets]) -> tuple[tuple[Tensor, ...], Tensor]:
    """An index into `logits`, and the amount for each of its places."""
    tokens, amounts = map(np.concatenate, zip(*by_row.values(), strict=True))
    rows = np.repeat(list(by_row), [len(own.tokens) for own in by_row.values()])
    return _beside(logits, np.stack((rows, tokens))).unbind(), _beside(logits, amounts)


def _add(logits: Tensor, bias: Offsets) -> None:
    logits[..., _beside(logits, bias.tokens)] += _beside(logits, bias.amounts)


def _constrain(logits: Tensor, allowed: Mapping[int, bytes]) -> None:
    if not allowed:
        return
    size = -(-logits.shape[1] // 8)
    packed = np.full((len(logits), size, 1), 255, np.uint8)
    for row, mask in allowed.items():
        packed[row, :, 0] = np.frombuffer(mask.ljust(size, b"\0"), np.uint8, size)
    bits = _beside(logits, packed) & _beside(logits, 1 << np.arange(8, dtype=np.uint8))
    logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _beside(logits: Tensor, array: ArrayLike) -> Tensor:
    return torch.from_numpy(np.asarray(array)).to(logits.device, non_blocking=True)


def _logprob_table(scores: Tensor, tokens: Tensor, top: int) -> Tensor:
    """float64 [rows, 1 + top, 2]: each row's token and then its likeliest, with their scores."""
    listed = torch.cat((tokens[:, None], scores.topk(top).indices), 1)
    return torch.stack((listed.double(), scores.gather(1, listed).double()), 2)


def _logprob(row: NDArray[np.float64], top: int) -> Logprob:
    own, *best = ((int(token), score) for token, score in row[: 1 + top].tolist())
    return Logprob(*own, tuple(best))


def _draw(logits: Tensor, settings: Sequence[Distribution], uniforms: Sequence[float]) -> Tensor:
    size = logits.shape[1]
    table = [
        (min(own.temperature, 1e30), min(own.top_k, size) if own.top_k > 0 else size, *own[2:], u)
        for own, u in zip(settings, uniforms, strict=True)
    ]
    temperature, top_k, top_p, min_p, uniform = _beside(logits, table).T[..., None]
    weights = (logits / temperature.float()).softmax(-1)
    # How many of its likeliest tokens each row must rank.
    if widths := [k for _, k, p, _, _ in table if k < size or p < 1]:
        weights.masked_fill_(weights < _floor(weights, top_k.long(), top_p.float(), widths), 0)
    if any(own.min_p > 0 for own in settings):
        weights.masked_fill_(weights < min_p.float() * weights.amax(-1, keepdim=True), 0)
    # In order of id rather than of rank, so that rounding can't reorder near ties.
    reach = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(reach, uniform * reach[:, -1:], right=True)[:, 0].clamp_(max=size - 1)


def _floor(weights: Tensor, top_k: Tensor, top_p: Tensor, widths: Sequence[int]) -> Tensor:
    """Each row's least weight among its `top_k`, and the fewest of those with `top_p` of them."""
    size, width = weights.shape[1], max(widths)
    if weights.is_cpu and width == size:
        width = min(size, max(NUCLEUS_GUESS, *(each % size for each in widths)))
    while True:
        ranked = weights.topk(width).values
        least = ranked.gather(1, top_k.clamp(max=width) - 1) * (top_k < size)
        wanted = top_p * (weights * (weights >= least)).sum(-1, keepdim=True)
        last = torch.searchsorted(ranked.cumsum(-1), wanted)
        if width == max(widths) or not ((last == width) & (top_p < 1) & (top_k == size)).any():
            return least.maximum(ranked.gather(1, last.clamp_(max=width - 1)) * (top_p < 1))
        width = size
