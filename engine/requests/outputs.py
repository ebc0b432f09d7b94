"""What comes back from the engine. All of it crosses the link from a replica."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length"]
Source = Literal["device", "host", "disk", "computed"]


@dataclass(frozen=True, slots=True)
class Logprob:
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, slots=True)
class SpanUse:
    id: str
    tokens: int
    source: Source
    excerpt: tuple[int, int] | None = None
    """If it is part of a document, which of its characters."""


@dataclass(frozen=True, slots=True)
class KeptUse:
    """Tokens that were read where an earlier request had left their KV."""

    request: str
    start: int
    tokens: int
    source: Source


@dataclass(frozen=True, slots=True)
class ReuseReport:
    """Where the KV of a request's prompt came from."""

    prompt_tokens: int
    cached_tokens: int
    """Tokens whose KV existed before the request. Anchors count only in an exact prefix."""
    prefix_tokens: int
    """How many of the first private tokens came from the exact prefix cache."""
    anchors: tuple[int, ...]
    """The span tokens that were recomputed, as rising indices into `layout.tokens`."""
    spans: tuple[SpanUse, ...]
    cached_anchors: int = 0
    """How many of the first anchors came from the exact prefix cache, as in a later turn."""
    kept: tuple[KeptUse, ...] = ()

    @property
    def recomputed(self) -> tuple[int, ...]:
        """The anchors that this request computed."""
        return self.anchors[self.cached_anchors :]


@dataclass(frozen=True, slots=True)
class DraftCounts:
    """Tokens that were guessed ahead, and verified."""

    accepted: int = 0
    rejected: int = 0

    def __add__(self, other: "DraftCounts") -> "DraftCounts":
        return DraftCounts(self.accepted + other.accepted, self.rejected + other.rejected)


class Timing(NamedTuple):
    """Unix times, on the clock of the engine's machine."""

    arrived: float
    admitted: float
    """When it was first given its pages."""
    first_output: float
    last_output: float


@dataclass(slots=True)
class Output:
    """A request's progress since its last output."""

    request_id: str
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    report: ReuseReport | None = None
    """On a request's first output."""
    prompt_logprobs: list[Logprob] | None = None
    """On the first output, if asked for: one for each prompt token but the first."""
    replica: str = ""
    timing: Timing | None = field(default=None, compare=False)
    """Of the request so far."""
    error: Exception | None = None
    """Ends a request that failed. Only `Engine.step` returns one; every other caller raises it."""
    drafts: DraftCounts = field(default=DraftCounts(), compare=False)
    predicted: DraftCounts = field(default=DraftCounts(), compare=False)
    """Those of `drafts` that came from the request's `prediction`."""
    stop_string: str | None = field(default=None, compare=False)
    """The one that ended the answer."""

    @property
    def final(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def extend(self, later: "Output") -> None:
        """Takes in the same request's next output."""
        self.tokens += later.tokens
        self.text += later.text
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason
        self.stop_string = later.stop_string
        self.replica = later.replica
        self.timing = later.timing
        self.error = later.error
        self.drafts += later.drafts
        self.predicted += later.predicted


class OutputBuffer:
    """Outputs that wait for their reader, merged into one for each request."""

    def __init__(self) -> None:
        self._outputs: dict[str, Output] = {}

    def __bool__(self) -> bool:
        return bool(self._outputs)

    def put(self, outputs: Iterable[Output]) -> None:
        """Takes them over: a request's first is extended in place."""
        for output in outputs:
            earlier = self._outputs.setdefault(output.request_id, output)
            if earlier is not output:
                earlier.extend(output)

    def take(self) -> list[Output]:
        """In the order in which the requests were first heard from."""
        outputs, self._outputs = self._outputs, {}
        return list(outputs.values())
