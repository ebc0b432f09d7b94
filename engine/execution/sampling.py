"""From logits to tokens. Draws are keyed, so a result never depends on batching or restarts."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from affix.engine.decoding.grammar import Constraint
from affix.engine.requests.outputs import Logprob
from affix.engine.requests.request import Request, Sampling

# Below this, dividing by the temperature overflows, and the result is the likeliest token anyway.
GREEDY_BELOW = 1e-5
# Sorting a whole vocabulary takes milliseconds on a CPU, and a nucleus is nearly always small.
NUCLEUS_GUESS = 512


def keyed_uniform(*key: int) -> float:
    """A number in [0, 1) that is a function of the key alone."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


class Sampler:
    """A causal request's sampling state."""

    def __init__(self, request: Request, constraint: Constraint | None) -> None:
        self.sampling = sampling = request.sampling
        self.complete = False
        """The grammar allows nothing more."""
        self._choice = request.choice
        self._constraint = constraint
        self._counts: Counter[int] = Counter()
        self._generated = 0
        self._seen = set(request.layout.tokens) if sampling.repetition_penalty != 1 else None

    def record(self, token: int) -> None:
        self._counts[token] += 1
        self._generated += 1
        if self._seen is not None:
            self._seen.add(token)
        if self._constraint:
            self.complete = self._constraint.advance(token)

    def uniform(self) -> float:
        return keyed_uniform(self.sampling.seed, self._choice, self._generated)

    def adjust(self, logits: Tensor) -> None:
        """Applies penalties, biases and the grammar to one row, in place."""
        sampling, device = self.sampling, logits.device
        if self._seen:
            seen = torch.tensor(list(self._seen), device=device)
            values, penalty = logits[seen], sampling.repetition_penalty
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if self._counts and (sampling.presence_penalty or sampling.frequency_penalty):
            counts = torch.tensor(list(self._counts.values()), device=device)
            penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
            logits[torch.tensor(list(self._counts), device=device)] -= penalties
        add_bias(logits, sampling)
        if self._constraint:
            forbidden = torch.from_numpy(self._constraint.forbidden()).to(device)
            logits.masked_fill_(forbidden, -torch.inf)


def add_bias(logits: Tensor, sampling: Sampling) -> None:
    if sampling.logit_bias:
        tokens, biases = zip(*sampling.logit_bias.items(), strict=True)
        logits[..., torch.tensor(tokens, device=logits.device)] += logits.new_tensor(biases)


def choose(logits: Tensor, settings: Sequence[Sampling], uniforms: Sequence[float]) -> Tensor:
    """One token for each row, given its settings and its draw from [0, 1)."""
    groups: dict[tuple[float, int, float, float], list[int]] = {}
    for row, sampling in enumerate(settings):
        shape = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
        groups.setdefault(shape, []).append(row)
    if len(groups) == 1:
        return _choose_alike(logits, settings[0], uniforms)
    tokens = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    for rows in groups.values():
        tokens[rows] = _choose_alike(logits[rows], settings[rows[0]], [uniforms[r] for r in rows])
    return tokens


def logprobs_of(logits: Tensor, tokens: Sequence[int], top: int) -> list[Logprob]:
    scores = logits.log_softmax(-1)
    chosen = scores.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    best = scores.topk(top)
    return [
        Logprob(token, logprob, tuple(zip(ids, values, strict=True)))
        for token, logprob, ids, values in zip(
            tokens, chosen, best.indices.tolist(), best.values.tolist(), strict=True
        )
    ]


def _choose_alike(logits: Tensor, sampling: Sampling, uniforms: Sequence[float]) -> Tensor:
    if sampling.temperature < GREEDY_BELOW:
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
