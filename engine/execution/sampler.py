"""From logits to tokens and log probabilities. The random numbers come with the plan."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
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
    """One row for each draw. Changes `logits`."""
    # Log probabilities are the model's own, from before penalties and temperature.
    raw = logits.clone() if any(draw.top_logprobs is not None for draw in draws) else logits
    for index, draw in enumerate(draws):
        if draw.penalties:
            _penalize(logits[index], draw.penalties)
        if draw.bias:
            _add(logits[index], draw.bias)
        if draw.allowed is not None:
            _constrain(logits[index], draw.allowed)
    tokens = choose(logits, [draw.distribution for draw in draws], [draw.uniform for draw in draws])
    sampled = []
    for index, (draw, token) in enumerate(zip(draws, tokens.tolist(), strict=True)):
        logprob = None
        if draw.top_logprobs is not None:
            [logprob] = _logprobs(raw[index : index + 1], [token], draw.top_logprobs)
        sampled.append(Sampled(token, logprob))
    return sampled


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
    return Scored(_logprobs(logits, readout.tokens[part].tolist(), readout.top_logprobs))


def choose(logits: Tensor, settings: Sequence[Distribution], uniforms: Sequence[float]) -> Tensor:
    """One token for each row, given its settings and its draw from [0, 1)."""
    if logits.is_cpu and len(logits) > _ROWS_IN_CACHE:
        parts = (slice(at, at + _ROWS_IN_CACHE) for at in range(0, len(logits), _ROWS_IN_CACHE))
        return torch.cat([choose(logits[part], settings[part], uniforms[part]) for part in parts])
    groups: dict[Distribution, list[int]] = {}
    for row, distribution in enumerate(settings):
        groups.setdefault(distribution, []).append(row)
    if len(groups) == 1:
        return _choose_alike(logits, settings[0], uniforms)
    tokens = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    for rows in groups.values():
        tokens[rows] = _choose_alike(logits[rows], settings[rows[0]], [uniforms[r] for r in rows])
    return tokens


def _penalize(row: Tensor, penalties: Penalties) -> None:
    if len(penalties.seen):
        seen = _beside(row, penalties.seen)
        values, penalty = row[seen], penalties.repetition
        row[seen] = torch.where(values > 0, values / penalty, values * penalty)
    if len(penalties.generated) and (penalties.presence or penalties.frequency):
        amounts = penalties.presence + penalties.frequency * _beside(row, penalties.counts)
        row[_beside(row, penalties.generated)] -= amounts


def _add(logits: Tensor, bias: Offsets) -> None:
    logits[..., _beside(logits, bias.tokens)] += _beside(logits, bias.amounts)


def _constrain(row: Tensor, allowed: bytes) -> None:
    bits = np.unpackbits(np.frombuffer(allowed, np.uint8), count=len(row), bitorder="little")
    row.masked_fill_(_beside(row, bits == 0), -torch.inf)


def _beside(logits: Tensor, array: NDArray[np.generic]) -> Tensor:
    return torch.from_numpy(array).to(logits.device)


def _logprobs(logits: Tensor, tokens: Sequence[int], top: int) -> list[Logprob]:
    scores = logits.log_softmax(-1)
    chosen = scores.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    best = scores.topk(top)
    return [
        Logprob(token, logprob, tuple(zip(ids, values, strict=True)))
        for token, logprob, ids, values in zip(
            tokens, chosen, best.indices.tolist(), best.values.tolist(), strict=True
        )
    ]


def _choose_alike(logits: Tensor, sampling: Distribution, uniforms: Sequence[float]) -> Tensor:
    if sampling.greedy:
        if logits.is_cpu:  # NumPy's is vectorized; torch's takes ten times as long.
            return torch.from_numpy(logits.numpy().argmax(-1))
        return logits.argmax(-1)
    weights = (logits / min(sampling.temperature, 1e30)).softmax(-1)
    if 0 < sampling.top_k < weights.shape[1]:
        weights.masked_fill_(weights < weights.topk(sampling.top_k).values[:, -1:], 0)
    if sampling.top_p < 1:
        weights.masked_fill_(weights < _nucleus_floor(weights, sampling.top_p), 0)
    if sampling.min_p > 0:
        weights.masked_fill_(weights < sampling.min_p * weights.amax(-1, keepdim=True), 0)
    # In order of id rather than of rank, so that rounding can't reorder near ties.
    reach = weights.cumsum(-1, dtype=torch.float64)
    targets = reach.new_tensor(uniforms)[:, None] * reach[:, -1:]
    return torch.searchsorted(reach, targets, right=True)[:, 0].clamp_(max=weights.shape[1] - 1)


def _nucleus_floor(weights: Tensor, top_p: float) -> Tensor:
    """Each row's least weight among the fewest tokens that hold `top_p` of its total."""
    wanted = top_p * weights.sum(-1, keepdim=True)
    ranked = None
    if weights.is_cpu and weights.shape[1] > NUCLEUS_GUESS:
        ranked = weights.topk(NUCLEUS_GUESS).values
    if ranked is None or (ranked.sum(-1, keepdim=True) < wanted).any():
        ranked = weights.sort(descending=True).values
    last = torch.searchsorted(ranked.cumsum(-1), wanted).clamp_(max=ranked.shape[1] - 1)
    return ranked.gather(1, last)
