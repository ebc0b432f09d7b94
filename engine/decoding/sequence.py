"""Everything an engine knows about one request."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from affix.engine.decoding.answer import Answer
from affix.engine.decoding.drafts import Drafter
from affix.engine.decoding.passes import Context, ForwardPass, Program
from affix.engine.decoding.sampling import SamplingState
from affix.engine.execution.plan import Logits
from affix.engine.requests.anchor_choice import AnchorChoice
from affix.engine.requests.arrangement import Arrangement, PreparedRequest
from affix.engine.requests.outputs import Timing
from affix.engine.requests.prefix_chain import PrefixChain
from affix.kvstore.device.allocator import PageTable
from affix.kvstore.device.cache import Resident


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
    scoring: Scoring | None = None
    drafter: Drafter | None = None
    reported: bool = False
    arrival: int = 0
    """On the device cache's clock."""
    last_step: int = 0
    preemptions: int = 0
    arrived_at: float = field(default_factory=time.time)
    admitted_at: float | None = None
    first_output_at: float | None = None

    # The rest is what it has while it runs. Preemption drops it all.
    spans: dict[bytes, Resident] = field(default_factory=dict)
    encodings: list[ForwardPass] = field(default_factory=list)
    """The passes that were filling its spans when it was admitted."""
    prefix: list[Resident] = field(default_factory=list)
    """The cache entries among `pages`, which are always the first."""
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
    def held(self) -> list[Resident]:
        return [*self.spans.values(), *self.prefix]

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
