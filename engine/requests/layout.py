"""A prompt as the engine sees it: shared spans and private tokens, in order."""

import hashlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, replace


@dataclass(frozen=True, slots=True)
class ImageFile:
    """A replica's vision tower reads it, and only if some of its KV has to be computed."""

    data: bytes = field(repr=False, compare=False)
    identity: bytes
    """Hashes its pixels and their preprocessing."""
    grid: tuple[int, int] | None = None
    """The rows and columns of its tokens, if RoPE goes by them."""
    bidirectional: bool = False


@dataclass(frozen=True, slots=True)
class InputRange:
    """What decides the KV of some consecutive tokens, besides their ids."""

    start: int
    length: int
    identity: bytes
    """Such as a hash of an adapter, or of pixels and their preprocessing. It enters the keys."""
    embeddings: bytes = field(default=b"", repr=False)
    """If given, float32 [length, hidden_size] in place of the tokens' own, as those are scaled."""
    adapter: bytes = b""
    """If given, the executor's name for the adapter that acts from `start` on."""
    image: ImageFile | None = None
    """Gives the embeddings, from its token `first` on."""
    first: int = 0

    @property
    def embedded(self) -> bool:
        return bool(self.embeddings or self.image)

    @property
    def end(self) -> int:
        return self.start + self.length

    @property
    def digest(self) -> bytes:
        facts = self.start, self.length, self.identity, bool(self.embeddings)
        return hashlib.sha256(repr(facts).encode()).digest()


def clipped(
    inputs: Iterable[InputRange], start: int, end: int, to: int = 0
) -> tuple[InputRange, ...]:
    """What lies in [start, end), moved so that `start` is at `to`."""
    kept = []
    for each in inputs:
        low, high = max(0, start - each.start), min(each.length, end - each.start)
        if low < high:
            row = len(each.embeddings) // each.length
            identity = repr((each.identity, low)).encode() if low else each.identity
            own = each.embeddings[low * row : high * row]
            moved = replace(each, start=each.start + low - start + to, length=high - low)
            kept.append(replace(moved, identity=identity, embeddings=own, first=each.first + low))
    return tuple(kept)


@dataclass(frozen=True, slots=True)
class Encoding:
    """Tokens whose KV is computed together, once. Requests read slices of it."""

    tokens: tuple[int, ...] = field(repr=False, compare=False)
    head: int = 0
    """How many leading tokens are the model's fixed opening, which no request reads."""
    lead_in: "Encoding | None" = field(default=None, repr=False, compare=False)
    """What the tokens are encoded behind, whose KV is kept apart from theirs. Causal only."""
    tail: int = field(default=0, compare=False)
    """How many trailing tokens are the model's fixed ending, which no request reads either."""
    inputs: tuple[InputRange, ...] = field(default=(), repr=False, compare=False)
    """They count from its first token."""
    digest: bytes = field(init=False)
    token_range: tuple[int, int] = field(init=False, repr=False, compare=False)
    """The lowest and highest id, so that a request is checked without reading its spans."""

    def __post_init__(self) -> None:
        packed = array("I", (self.head, *self.tokens)).tobytes()
        if self.lead_in:
            packed = b"behind " + self.lead_in.digest + packed
        for each in self.inputs:
            packed = b"with " + each.digest + packed
        object.__setattr__(self, "digest", hashlib.sha256(packed).digest())
        bounds = min(self.tokens, default=0), max(self.tokens, default=0)
        object.__setattr__(self, "token_range", bounds)

    @property
    def text_tokens(self) -> int:
        return len(self.tokens) - self.head - self.tail

    @property
    def offset(self) -> int:
        """The position at which the first token is encoded."""
        return len(self.lead_in.tokens) if self.lead_in else 0


@dataclass(frozen=True, slots=True)
class Shared:
    """`encoding.tokens[start:end]`, never empty, placed with its first token at `position`."""

    encoding: Encoding
    start: int
    end: int
    position: int
    span_id: str
    """The public id. Slices of one span, as around a parameter, have the same."""
    union: str | None = None
    """Names the PML union that this span is a member of."""
    excerpt: tuple[int, int] | None = None
    """The characters of a document that this slice and its neighbours were matched to."""

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.encoding.tokens[self.start : self.end]

    @property
    def shift(self) -> int:
        """How far the tokens sit from where they were encoded."""
        return self.position - self.start - self.encoding.offset

    def __len__(self) -> int:
        return self.end - self.start


@dataclass(frozen=True, slots=True)
class Private:
    """Tokens, at least one, that a request computes for itself from `position` on."""

    tokens: tuple[int, ...]
    position: int

    def __len__(self) -> int:
        return len(self.tokens)


Segment = Shared | Private


@dataclass(frozen=True, slots=True)
class Layout:
    """Segments in rising order of position. Gaps are allowed, overlaps are not."""

    prompt: tuple[Segment, ...]
    suffix: tuple[Segment, ...] = ()
    """Diffusion only. Its positions count from 0 at the end of the generated region."""
    alternatives: tuple[Shared, ...] = ()
    """The other members of this prompt's unions, which idle room may prefetch."""
    drops_first_space: bool = field(default=False, kw_only=True)
    """A space that opens the answer is the chat template's or the tokenizer's, and not its text."""
    inputs: tuple[InputRange, ...] = field(default=(), kw_only=True)
    """By position. An identity may cover spans and the answer; embeddings, only private tokens."""

    @classmethod
    def of_tokens(cls, tokens: tuple[int, ...] | list[int]) -> "Layout":
        return cls((Private(tuple(tokens), 0),) if tokens else ())

    @property
    def segments(self) -> tuple[Segment, ...]:
        return self.prompt + self.suffix

    @property
    def shared(self) -> list[Shared]:
        return [segment for segment in self.segments if isinstance(segment, Shared)]

    @property
    def tokens(self) -> list[int]:
        return [token for segment in self.segments for token in segment.tokens]

    @property
    def prompt_end(self) -> int:
        """The position of the first generated token."""
        return _end(self.prompt)

    @property
    def extent(self) -> int:
        """The positions taken, gaps included and generated tokens aside."""
        return _end(self.prompt) + _end(self.suffix)

    def __len__(self) -> int:
        return sum(map(len, self.segments))


def last_tokens(layout: Layout, count: int) -> Layout:
    """With only the end of its prompt, moved to position 0."""
    kept: list[Segment] = []
    for segment in reversed(layout.prompt):
        if count <= 0:
            break
        if (cut := len(segment) - count) > 0:
            segment = (
                replace(segment, start=segment.start + cut, position=segment.position + cut)
                if isinstance(segment, Shared)
                else Private(segment.tokens[cut:], segment.position + cut)
            )
        kept.append(segment)
        count -= len(segment)
    if sum(map(len, kept)) == sum(map(len, layout.prompt)):
        return layout
    origin = kept[-1].position
    moved = (replace(segment, position=segment.position - origin) for segment in reversed(kept))
    inputs = clipped(layout.inputs, origin, max((each.end for each in layout.inputs), default=0))
    return replace(layout, prompt=tuple(moved), inputs=inputs)


def _end(segments: tuple[Segment, ...]) -> int:
    return segments[-1].position + len(segments[-1]) if segments else 0
