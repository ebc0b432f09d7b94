"""All that the scheduler knows about how a model generates."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from affix.engine.attention.read_map import Indices
from affix.engine.decoding.passes import ForwardPass, Program
from affix.engine.decoding.sequence import SequenceState
from affix.engine.status import Counters
from affix.kvstore.device.allocator import PageTable

Grants = Mapping[ForwardPass, int]
"""The passes of one step, each with how many of its rows it computes."""


class DecodingMode(Protocol):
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
