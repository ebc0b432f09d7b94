"""Everything an engine knows about one request."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from affix.engine.decoding.answer import Answer
from affix.engine.decoding.context import Context
from affix.engine.decoding.passes import Pass, Program
from affix.engine.execution.sampling import Sampler
from affix.engine.requests.arrangement import Arrangement, PreparedRequest
from affix.engine.requests.cache_keys import PrefixChain
from affix.engine.requests.outputs import Timing
from affix.kvstore.device.cache import Resident
from affix.kvstore.shape import Item


@dataclass
class Scoring:
    """Asks for logits in place of an answer."""

    continuation: Sequence[int]
    logits: list[Tensor] = field(default_factory=list)


@dataclass(eq=False)
class Job:
    request: PreparedRequest
    arrangement: Arrangement
    chain: PrefixChain
    answer: Answer
    sampler: Sampler
    arrival: int
    """On the device cache's clock."""
    anchors: tuple[int, ...] | None = None
    scoring: Scoring | None = None
    warming: bool = False
    """It only brings its spans to the device."""
    reported: bool = False
    arrived_at: float = field(default_factory=time.time)
    admitted_at: float | None = None
    first_output_at: float | None = None

    # The rest is what it has while it runs. Preemption drops it all.
    spans: dict[bytes, Resident] = field(default_factory=dict)
    prefix: list[Resident] = field(default_factory=list)
    """The cache entries among `pages`, which are always the first."""
    pages: list[int] = field(default_factory=list)
    context: Context | None = None
    program: Program[None] | None = None
    work: Pass | None = None
    last_step: int = 0

    @property
    def held(self) -> list[Resident]:
        return [*self.spans.values(), *self.prefix]

    def stamp(self) -> Timing:
        """Its times, for an output that is made now."""
        now = time.time()
        self.first_output_at = self.first_output_at or now
        return Timing(self.arrived_at, self.admitted_at or now, self.first_output_at, now)

    def reusable_prefix(self) -> list[Item]:
        """The pages that may come from the cache: the last known token has to be computed."""
        return self.chain.before(self.arrangement.private_tokens + len(self.answer.tokens) - 1)
