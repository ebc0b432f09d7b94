"""Everything an engine knows about one request."""

import hashlib
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np

from affix.engine.attention.interface import Indices
from affix.engine.decoding.grammar import Constraint
from affix.engine.decoding.passes import Context, ForwardPass, Grants, Program
from affix.engine.errors import RequestError
from affix.engine.execution.plan import (
    Denoise,
    Distribution,
    Logits,
    Offsets,
    Penalties,
    Propose,
    Sample,
)
from affix.engine.requests.arrangement import Arrangement, PreparedRequest
from affix.engine.requests.cache_keys import AnchorChoice, PrefixChain
from affix.engine.requests.kept import KeptKV
from affix.engine.requests.layout import Shared
from affix.engine.requests.outputs import Logprob, Output, Timing
from affix.engine.requests.request import Request, Sampling
from affix.engine.status import Counters
from affix.engine.text.tokenizer import TextStream
from affix.kvstore.device.cache import CachedBlock, PageTable
from affix.kvstore.entries import CacheEntry

if TYPE_CHECKING:
    from affix.engine.text.tokenizer import Tokenizer

# Enough of the prompt for a tokenizer to know whether the first token starts with a space.
CONTEXT_TOKENS = 4


def stop_tokens(sampling: Sampling, tokenizer: "Tokenizer") -> set[int]:
    return {*sampling.stop_token_ids, *(() if sampling.ignore_eos else tokenizer.stop_tokens)}


class Answer:
    def __init__(self, request: Request, tokenizer: "Tokenizer") -> None:
        sampling, prompt = request.sampling, request.layout.prompt
        self.tokens: list[int] = []
        self.max_tokens = sampling.max_tokens or 0
        self.finished = False
        self.pending = Output(request.id)
        """What the caller has yet to be given."""
        self._stop_tokens = stop_tokens(sampling, tokenizer)
        self._min_tokens = sampling.min_tokens
        self._text = TextStream(
            tokenizer,
            stop=sampling.stop,
            skip_special_tokens=sampling.skip_special_tokens,
            context=prompt[-1].tokens[-CONTEXT_TOKENS:] if prompt else (),
            drop_space=request.layout.drops_first_space,
            stop_after=sampling.stop_after,
            stop_after_opener=sampling.stop_after_opener,
        )
        # Text is a function of the tokens, so replaying them finds what was already sent.
        for token in request.resume.tokens:
            self.push(token)
        self.pending = Output(request.id, finish_reason=self.pending.finish_reason)

    def push(self, token: int, logprob: Logprob | None = None, *, last: bool = False) -> None:
        self.tokens.append(token)
        self.pending.tokens.append(token)
        if logprob:
            self.pending.logprobs.append(logprob)
        if token in self._stop_tokens:
            last = True
        else:
            self._text.may_stop = len(self.tokens) > self._min_tokens
            self.pending.text += self._text.push(token)
        if last or self._text.stopped or len(self.tokens) >= self.max_tokens:
            self.finish(stopped=last)

    def finish(self, *, stopped: bool = False) -> None:
        self.finished = True
        self.pending.text += self._text.finish()
        self.pending.stop_string = self._text.stop_string
        self.pending.finish_reason = "stop" if stopped or self._text.stopped else "length"

    def take(self) -> Output | None:
        output = self.pending
        if not (output.tokens or output.final):
            return None
        self.pending = Output(output.request_id)
        return output


# Finite, since a grammar may allow nothing else.
_LAST_RESORT = -1e9


def keyed_uniform(*key: int) -> float:
    """A number in [0, 1) that is a function of the key alone."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


class SamplingState:
    """A request's draws are keyed, so batching and restarts never change one."""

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

    def noise(self, place: int, step: int, length: int, vocab_size: int) -> Indices:
        """Random tokens for the canvas at that place of the answer."""
        return self._generator(0, place, step).integers(vocab_size, size=length)

    def denoise(self, rows: Indices, place: int, step: int, temperature: float) -> Denoise:
        uniforms = self._generator(1, place, step).random(len(rows))
        return Denoise(rows, temperature, self._distribution, uniforms, self._bias)

    def _generator(self, *key: int) -> np.random.Generator:
        """A greedy answer needs noise too, but doesn't depend on its seed."""
        own = (0, 0) if self._distribution.greedy else self._key
        return np.random.default_rng([each % 2**64 for each in (*own, *key)])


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


@dataclass
class Scoring:
    """Asks for logits in place of an answer."""

    continuation: Sequence[int]
    logits: Sequence[Logits] = ()


@dataclass(eq=False, frozen=True)
class Submission:
    """Sequences that one caller sent together, such as a request's choices. They take one turn."""

    tenant: str
    warming: bool = False
    """They only bring their spans to the device."""
    background: bool = False
    """They are computed only in steps that nothing else wants, and count in no load."""


@dataclass(eq=False)
class SequenceState:
    request: PreparedRequest
    answer: Answer
    sampling: SamplingState
    chain: PrefixChain
    anchors: AnchorChoice
    pages: PageTable
    """Its private pages. Empty unless it runs."""
    submission: Submission
    excerpts: Mapping[bytes, Mapping[int, CacheEntry]]
    """By encoding and number, the pages that will do in its place if it is in a lower tier."""
    kept: KeptKV | None = None
    planned_at: int | None = None
    """The version of the histories that `kept` was chosen from."""
    discoverable_tokens: int = 0
    scoring: Scoring | None = None
    reported: bool = False
    arrival: int = 0
    """On the device cache's clock."""
    last_step: int = 0
    preemptions: int = 0
    arrived_at: float = field(default_factory=time.time)
    admitted_at: float | None = None
    first_output_at: float | None = None

    # The rest is what it has while it runs. Preemption drops it all.
    spans: dict[bytes, CachedBlock] = field(default_factory=dict)
    encodings: list[ForwardPass] = field(default_factory=list)
    """The passes that were filling its spans when it was admitted."""
    prefix: list[CachedBlock] = field(default_factory=list)
    """The cache entries among `pages`, which are always the first."""
    reused_pages: int | None = None
    """How many it was admitted with, on models that may have to compute a cached page again."""
    borrowed: dict[bytes, CachedBlock] = field(default_factory=dict)
    """The single pages of `kept` and `excerpts`, and the recurrent state that it goes on from."""
    context: Context | None = None
    program: Program[None] | None = None
    current_pass: ForwardPass | None = None

    @property
    def arrangement(self) -> Arrangement:
        return self.request.arrangement

    @property
    def as_of(self) -> float:
        """What has been deleted since then is not to be cached for it."""
        return self.request.reuse.as_of or self.arrived_at

    @property
    def warming(self) -> bool:
        return self.submission.warming

    @property
    def background(self) -> bool:
        return self.submission.background

    @property
    def held(self) -> list[CachedBlock]:
        return [*self.spans.values(), *self.prefix, *self.borrowed.values()]

    @property
    def kept_pages(self) -> list[CacheEntry]:
        return self.kept.rows.pages if self.kept else []

    def blocks_of(self, span: Shared) -> tuple[list[CachedBlock], int]:
        """Those that hold a slice, and the token of its encoding that they begin with."""
        if block := self.spans.get(key := self.arrangement.keys[span]):
            return [block], 0
        size = self.pages.page_size
        numbers = range(span.start // size, -(-span.end // size))
        return [self.borrowed[self.excerpts[key][n].key] for n in numbers], numbers[0] * size

    @property
    def awaited_passes(self) -> list[ForwardPass]:
        """Its own pass, or the encodings that it can't begin without."""
        if self.current_pass:
            return [self.current_pass]
        return [encoding.runnable for encoding in self.encodings if encoding.rows]

    def stamp(self) -> Timing:
        """Its times, for an output that is made now."""
        now = time.time()
        self.first_output_at = self.first_output_at or now
        return Timing(self.arrived_at, self.admitted_at or now, self.first_output_at, now)


class DecodingMode(Protocol):
    """All that the scheduler knows about how a model generates."""

    def decode(self, sequence: SequenceState) -> Program[None]:
        """Yields the passes that finish an admitted sequence, from whatever it has generated."""

    def encode(self, pages: PageTable, tokens: Indices, positions: Indices) -> ForwardPass:
        """The pass that fills a span's pages."""

    def reserved_tokens(self, sequence: SequenceState) -> int:
        """How many tokens of its answer a sequence needs slots for, to be admitted."""

    def spare_pages(self, running: int) -> int:
        """The pages that admission leaves for that many running sequences to grow into."""

    def fill_step(self, running: Sequence[SequenceState], budget: int) -> Grants:
        """Divides a step's tokens among the passes that `running`, oldest first, wait for."""

    def count_step(self, grants: Grants, seconds: float, counters: Counters) -> None:
        """Adds a finished step to the counters that are particular to this mode."""
