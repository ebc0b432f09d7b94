"""What a request's draws depend on. They are keyed, so batching and restarts never change one."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import copy

import numpy as np

from affix.engine.attention.read_map import Indices
from affix.engine.decoding.grammar import Constraint
from affix.engine.errors import RequestError
from affix.engine.execution.plan import Distribution, Offsets, Penalties, Propose, Sample
from affix.engine.requests.request import Request

# Finite, since a grammar may allow nothing else.
_LAST_RESORT = -1e9


def keyed_uniform(*key: int) -> float:
    """A number in [0, 1) that is a function of the key alone."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


class SamplingState:
    def __init__(
        self, request: Request, constraint: Constraint | None, ends: Collection[int] = ()
    ) -> None:
        self.complete = False
        """The grammar allows nothing more."""
        self._settings = settings = request.sampling
        self._key = settings.seed, request.choice
        self._constraint = constraint
        self._recorded = 0
        self._distribution = Distribution(
            settings.temperature, settings.top_k, settings.top_p, settings.min_p
        )
        self._bias = self._early_bias = _offsets(settings.logit_bias)
        if settings.min_tokens:
            self._early_bias = _offsets(
                {**settings.logit_bias, **dict.fromkeys(ends, _LAST_RESORT)}
            )
        self._penalties = _first_penalties(request)

    def for_choice(self, choice: int) -> "SamplingState":
        """A copy, for another choice of the same request."""
        other = copy(self)
        other._key = self._settings.seed, choice
        other._constraint = self._constraint and self._constraint.copy()
        return other

    def record(self, token: int) -> None:
        self._recorded += 1
        if self._penalties:
            self._penalties = _with_token(self._penalties, token)
        if self._constraint:
            self.complete = self._constraint.advance(token)

    def sample(self, row: int) -> Sample:
        """The draw of the token after those recorded. Raises `RequestError` if a grammar fails."""
        return Sample(
            np.array([row]),
            self._distribution,
            keyed_uniform(*self._key, self._recorded),
            self._early_bias if self._recorded < self._settings.min_tokens else self._bias,
            self._penalties,
            self._constraint.allowed() if self._constraint else None,
            self._settings.logprobs,
        )

    def samples_along(self, draft: Sequence[int], row: int) -> list[Sample]:
        """The draw after each drafted token, the first in `row`, as far as a grammar allows."""
        if not draft:
            return []
        ahead, samples = self.for_choice(self._key[1]), list[Sample]()
        allowed = ahead._constraint.allowed() if ahead._constraint else None
        # If the real answer gets that far, it fails there.
        with suppress(RequestError):
            for token in draft:
                if allowed is not None and not allowed[token // 8] >> token % 8 & 1:
                    break
                ahead.record(token)
                if ahead.complete:
                    break
                samples.append(ahead.sample(row + len(samples)))
                allowed = samples[-1].allowed
        return samples

    def propose(self, rows: Indices, places: Sequence[int], step: int, mask_token: int) -> Propose:
        """The draws of one denoising step, for these places of the answer."""
        uniforms = [0.0] * len(places)
        if not self._distribution.greedy:
            uniforms = [keyed_uniform(*self._key, place, step) for place in places]
        return Propose(rows, self._distribution, uniforms, self._bias, mask_token)


def _offsets(bias: Mapping[int, float]) -> Offsets | None:
    return (
        Offsets(np.array(list(bias)), np.array(list(bias.values()), np.float32)) if bias else None
    )


def _first_penalties(request: Request) -> Penalties | None:
    settings, none = request.sampling, np.empty(0, np.int64)
    repeats = settings.repetition_penalty != 1
    if not (repeats or settings.presence_penalty or settings.frequency_penalty):
        return None
    return Penalties(
        repetition=settings.repetition_penalty,
        seen=np.unique(request.layout.tokens) if repeats else none,
        presence=settings.presence_penalty,
        frequency=settings.frequency_penalty,
        generated=none,
        counts=none,
    )


def _with_token(penalties: Penalties, token: int) -> Penalties:
    """Makes new arrays, since a plan may still hold the old."""
    seen, generated, counts = penalties.seen, penalties.generated, penalties.counts
    if penalties.repetition != 1 and token not in seen:
        seen = np.append(seen, token)
    if token not in generated:
        generated, counts = np.append(generated, token), np.append(counts, 0)
    return penalties._replace(seen=seen, generated=generated, counts=counts + (generated == token))
