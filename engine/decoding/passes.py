"""The unit of work. Decoding is written as generators that yield passes and are resumed after."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from affix.engine.attention.interface import Indices, KVRun
from affix.engine.execution.image_rows import rotary_positions
from affix.engine.execution.plan import (
    Adapted,
    Chunk,
    Embeddings,
    Floats,
    Reading,
    Readout,
    Score,
    ShallowRows,
)
from affix.engine.requests.layout import ImageFile, InputRange
from affix.kvstore.device.cache import PageTable

ReadingT = TypeVar("ReadingT", bound=Reading)
Result = TypeVar("Result")


@dataclass(eq=False)
class Context:
    """Private rows in rising order of position, and the shared runs that they read beside.

    Row i lives in slot i of `pages`. The table is its owner's, who grows it ahead of each pass.
    """

    pages: PageTable
    tokens: Indices
    positions: Indices
    causal: bool
    shared: Sequence[KVRun] = ()
    computed: int = 0
    """How many of the first rows have their final KV in every layer."""
    shallow: ShallowRows | None = None
    block: int = 1
    """A causal row sees to the end of its block of positions."""
    embeddings: Sequence[Embeddings] = ()
    images: Sequence[InputRange] = ()
    """In rising order of position. It need have no rows in them."""
    features: dict[bytes, Floats] = field(default_factory=dict)
    """By identity, the embeddings of those images that are ready."""
    adapters: Sequence[Adapted] = ()

    def rows_read(self, end: int) -> int:
        """How many rows those before `end` attend to."""
        if not self.causal:
            return len(self.tokens)
        if self.block == 1 or not end:
            return end
        return self.block_row(int(self.positions[end - 1]) + self.block)

    def block_row(self, position: int) -> int:
        """The first row that can see a position, if the context is causal."""
        return self.row_at(position - position % self.block)

    def slots(self, start: int, end: int) -> Indices:
        ranges = self.pages.slot_ranges(start, end)
        return np.concatenate([np.arange(slot, slot + length) for slot, length in ranges])

    def runs(self, rows: int) -> list[KVRun]:
        """The shared runs, and the first `rows` private rows."""
        runs = list(self.shared)
        row = 0
        for slot, length in self.pages.slot_ranges(0, rows):
            positions = self.positions[row : row + length]
            scattered = positions[-1] - positions[0] >= length
            runs.append(KVRun(slot, length, int(positions[0]), 0, positions if scattered else None))
            row += length
        return runs

    def row_at(self, position: int) -> int:
        """The first row at or after a position."""
        return int(self.positions.searchsorted(position))


@dataclass(eq=False)
class ForwardPass:
    """Computes rows [start, end) of a context. A causal one may take several steps."""

    context: Context
    start: int
    end: int
    readouts: Sequence[Readout] = ()
    depth: int | None = None
    after: "ForwardPass | None" = None
    """A pass that must finish first, since this one reads what it writes."""
    _readings: list[Reading] = field(default_factory=list, init=False)

    @property
    def rows(self) -> int:
        """How many are left."""
        return self.end - self.start

    @property
    def runnable(self) -> "ForwardPass":
        """This pass, or the one that it waits for."""
        return self.after if self.after and self.after.rows else self

    @property
    def slots_needed(self) -> int:
        return self.context.rows_read(self.end)

    def missing_images(self) -> list[ImageFile]:
        features, images = self.context.features, (image for _, image, _ in self._images(self.end))
        return [image for image in dict.fromkeys(images) if image.identity not in features]

    def computable(self, rows: int) -> int:
        """About that many: none of an image that isn't ready, and all or none of a block."""
        for _, image, own in self._images(self.end):
            if own.start >= self.start + rows:
                break
            if image.identity not in self.context.features:
                return own.start - self.start
            if image.bidirectional and own.stop > self.start + rows:
                return own.start - self.start or len(own)
        return rows

    def _images(self, end: int) -> Iterator[tuple[InputRange, ImageFile, range]]:
        """Those that it has rows of before `end`, with those rows."""
        positions = self.context.positions[self.start : end]
        for each in self.context.images if len(positions) else ():
            if each.image and each.end > positions[0]:
                low, high = (self.start + positions.searchsorted((each.start, each.end))).tolist()
                if low < high:
                    yield each, each.image, range(low, high)

    def next_chunk(self, rows: int) -> Chunk:
        context, start, end = self.context, self.start, self.start + rows
        embeddings, blocks = [*context.embeddings], []
        for each, image, _ in self._images(end):
            values = context.features[image.identity][each.first : each.first + each.length]
            embeddings.append(Embeddings(each.start, values))
            if image.bidirectional:
                blocks.append((each.start, each.end))
        reach = int(context.positions[start]), int(context.positions[end - 1]) + 1
        return Chunk(
            start,
            context.tokens[start:end].copy(),  # Decoding writes to them.
            context.positions[start:end],
            context.slots(start, end),
            context.runs(context.rows_read(end)),
            list(_within(self.readouts, start, end)),
            self.depth,
            context.shallow and context.shallow.within(start, end),
            [own for each in embeddings if (own := each.within(*reach))],
            rotary=rotary_positions(context.images, context.positions[start:end]),
            blocks=blocks,
            adapters=context.adapters,
        )

    def advance(self, rows: int, readings: Sequence[Reading]) -> None:
        """Takes the result of `next_chunk`."""
        self.start += rows
        self._readings += readings
        if self.depth is None and self.context.causal:
            self.context.computed = self.start

    def readings(self, kind: type[ReadingT]) -> list[ReadingT]:
        return [reading for reading in self._readings if isinstance(reading, kind)]


Program = Generator[ForwardPass, None, Result]
Grants = Mapping[ForwardPass, int]
"""The passes of one step, each with how many of its rows it computes."""


def embeddings_of(inputs: Iterable[InputRange], shift: int = 0) -> list[Embeddings]:
    return [
        Embeddings(each.start + shift, np.frombuffer(given, "<f4").reshape(each.length, -1))
        for each in inputs
        if (given := each.embeddings)
    ]


def images_of(inputs: Iterable[InputRange], shift: int = 0) -> list[InputRange]:
    return [replace(each, start=each.start + shift) for each in inputs if each.image]


def _within(readouts: Sequence[Readout], start: int, end: int) -> Iterator[Readout]:
    for readout in readouts:
        low, high = readout.rows.searchsorted((start, end)).tolist()
        if low == high:
            continue
        if high - low == len(readout.rows):
            yield readout
        elif isinstance(readout, Score):
            yield readout._replace(rows=readout.rows[low:high], tokens=readout.tokens[low:high])
        else:
            yield readout._replace(rows=readout.rows[low:high])
