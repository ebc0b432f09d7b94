"""What the scheduler asks of the executor in one step, and what it gets back.

All of it is plain data: numbers, tuples and NumPy arrays. A plan says everything that its step
needs, so an executor keeps nothing between steps but KV and states, and may be in another process.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from affix.engine.attention.interface import Indices, KVRun, Scan
from affix.engine.requests.outputs import Logprob

Floats = NDArray[np.floating]
SlotRanges = Sequence[tuple[int, int]]
"""The first slot and the length of each of some runs of the pool."""

# A step with fewer rows is bound by reading the weights, and says little about prefill.
PREFILL_ROWS = 64
# Below this, dividing by the temperature overflows, and the result is the likeliest token anyway.
_GREEDY_BELOW = 1e-5


class Distribution(NamedTuple):
    """How logits become probabilities."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW


class Offsets(NamedTuple):
    """Amounts to add to the logits of some distinct tokens."""

    tokens: Indices
    amounts: Floats


class Penalties(NamedTuple):
    repetition: float
    seen: Indices
    """The distinct tokens that `repetition` applies to."""
    presence: float
    frequency: float
    generated: Indices
    """The distinct tokens that the other two apply to."""
    counts: Indices


# A readout is something to measure while a chunk is computed. Its `rows` rise, and count from the
# start of the sequence.


class Sample(NamedTuple):
    """Draws the token that follows one row. Gives `Sampled`."""

    rows: Indices
    distribution: Distribution
    uniform: float
    bias: Offsets | None
    penalties: Penalties | None
    allowed: bytes | None
    """A grammar's mask: a bit for each token, lowest first."""
    top_logprobs: int | None


class Score(NamedTuple):
    """Finds how likely each row makes a given token. Gives `Scored`."""

    rows: Indices
    tokens: Indices
    top_logprobs: int


class Propose(NamedTuple):
    """Draws a token, other than the mask, for each row. Gives `Proposed`."""

    rows: Indices
    distribution: Distribution
    uniforms: Sequence[float]
    bias: Offsets | None
    mask_token: int


class Denoise(NamedTuple):
    """Draws a token for each row of a canvas. Gives `Denoised`."""

    rows: Indices
    temperature: float
    """Divides the logits, for all that is measured."""
    distribution: Distribution
    """For the draws, after that."""
    uniforms: Floats
    bias: Offsets | None


class ReadLogits(NamedTuple):
    """Gives the rows' `Logits`."""

    rows: Indices


class MeasureAttention(NamedTuple):
    """Sums the attention that consecutive rows give each key of `spans`. Gives `SpanScores`."""

    rows: Indices
    spans: Sequence[KVRun]


class MeasureDeviation(NamedTuple):
    """Compares the KV of `spans` with what the chunk reads at their positions, in its last layer.

    Its one row is the last that this needs. Gives `SpanScores`.
    """

    rows: Indices
    spans: Sequence[KVRun]


LogitReadout = Sample | Score | Propose | Denoise | ReadLogits
Readout = LogitReadout | MeasureAttention | MeasureDeviation


class ShallowRows(NamedTuple):
    """Rows that are computed only in the first `depth` layers, and copy their KV in the others."""

    rows: Indices
    """They rise, count from the start of the sequence, and have no readouts."""
    sources: Indices
    """The slot that each copies from."""
    shifts: Indices
    moved: Indices
    """Both as in the `KVRun` that each copies from."""
    depth: int

    def within(self, start: int, end: int) -> "ShallowRows | None":
        low, high = self.rows.searchsorted((start, end)).tolist()
        rows, sources, shifts, moved = (each[low:high] for each in self[:4])
        return ShallowRows(rows, sources, shifts, moved, self.depth) if low < high else None


class Embeddings(NamedTuple):
    """They stand for the tokens at consecutive positions."""

    position: int
    values: Floats
    """[positions, hidden_size]. Each further `hidden_size` is added after one more layer."""

    def within(self, start: int, end: int) -> "Embeddings | None":
        low, high = max(0, start - self.position), min(len(self.values), end - self.position)
        return Embeddings(self.position + low, self.values[low:high]) if low < high else None


class Adapted(NamedTuple):
    """The executor's adapter of this name acts from a position on."""

    name: bytes
    start: int = 0


class Chunk(NamedTuple):
    """Consecutive rows of one sequence, from row `start`."""

    start: int
    tokens: Indices
    positions: Indices
    slots: Indices
    """The slot mapping: the slot that takes each row's key and value."""
    runs: Sequence[KVRun]
    """The read map: all that the rows attend to, themselves included."""
    readouts: Sequence[Readout]
    """Those that need logits come in the order of their rows, and share none."""
    depth: int | None
    """Stop once this many layers have written their KV."""
    shallow: ShallowRows | None = None
    """Causal models only."""
    embeddings: Sequence[Embeddings] = ()
    scans: Sequence[Scan] = ()
    """The rows' way through the recurrent layers' state slots."""
    rotary: Indices | None = None
    """M-RoPE's time, height and width of each row, if they aren't all its position."""
    blocks: Sequence[tuple[int, int]] = ()
    """Ranges of positions whose tokens see each other. None goes on beyond the chunk's rows."""
    guesses: Floats | None = None
    """Makes the rows a canvas, and is their `Denoised.embeddings` from its last step, or zeros."""
    adapters: Sequence[Adapted] = ()


class StateCopy(NamedTuple):
    """Between a state slot and pages."""

    slot: int
    ranges: SlotRanges
    is_transition: bool = False
    """One that is loaded from no ranges is the identity."""


class SpanEffect(NamedTuple):
    """Stores what a span does to any state, from what it did to one. Spoils `transition`."""

    state: StateCopy
    transition: StateCopy
    origin: SlotRanges
    """The state before it, unless that was zeros."""


class StepPlan(NamedTuple):
    chunks: Sequence[Chunk]
    loads: Sequence[StateCopy] = ()
    """They come before the chunks, and the rest after."""
    saves: Sequence[StateCopy | SpanEffect] = ()
    moves: Sequence[tuple[int, int]] = ()
    """Whole pages, each with the thin page that it is copied to."""

    @property
    def rows(self) -> int:
        return sum(len(chunk.tokens) for chunk in self.chunks)


class Sampled(NamedTuple):
    token: int
    logprob: Logprob | None


class Scored(NamedTuple):
    logprobs: list[Logprob]


class Proposed(NamedTuple):
    tokens: Indices
    confidence: Floats
    """Each token's probability under the model."""


class Denoised(NamedTuple):
    drawn: Indices
    likeliest: Indices
    entropy: Floats
    embeddings: Floats
    """float32 [rows, hidden_size]: every token's, weighted by its probability."""


class Logits(NamedTuple):
    values: Floats
    """float32 [rows, vocab]"""


class SpanScores(NamedTuple):
    values: Floats
    """One for each span token."""


Reading = Sampled | Scored | Proposed | Denoised | Logits | SpanScores


class StepResult(NamedTuple):
    readings: Sequence[Sequence[Reading]]
    """Each chunk's. A readout of many rows may give several, in the order of those rows."""
    seconds: float
