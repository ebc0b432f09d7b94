"""A row for each request, with the ids of its prompt's blocks: Mooncake and Qwen-Bailian."""

from typing import NamedTuple

from affix.policies.interface import Key
from affix.policies.simulator.readers import cells
from affix.policies.simulator.readers.clock import Clock
from affix.policies.simulator.readers.interface import Reader, Reading
from affix.policies.simulator.readers.prefixes import PrefixTree
from affix.policies.simulator.trace import BLOCK_TOKENS, Trace
from affix.utils.records import Record

_LIKELY_SIZES = [2**power for power in range(15)]
# A block size explains a file if it fits this share of its prompts' lengths.
_MOST = 0.9


class Prompt(NamedTuple):
    ids: list[Key]
    tokens: int | None
    output_tokens: int


class MooncakeReader(Reader):
    description = "Mooncake requests"
    _usual_block_tokens = BLOCK_TOKENS
    _time_unit: str | None = None

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._clock = Clock(reading, "timestamp", self._time_unit)
        self._prompts: list[Prompt] = []

    def add(self, row: Record) -> None:
        ids = cells.identifiers(row, self.reading.key_column or "hash_ids")
        tokens = cells.optional_count(row, "input_length")
        self._prompts.append(Prompt(ids, tokens, cells.count(row, "output_length", 0)))
        self._clock.add(row)

    def finish(self) -> Trace:
        size = block_size(self._prompts, self._usual_block_tokens, self.reading)
        tree, times = PrefixTree(size), self._clock.seconds()
        calls = [tree.request(t, *prompt) for t, prompt in zip(times, self._prompts, strict=True)]
        if tree.forks:
            self.reading.note("ids aren't chained, so a block hits only behind the same blocks")
        return Trace(calls, size)


class BailianReader(MooncakeReader):
    description = "Qwen-Bailian requests"
    _usual_block_tokens = 16
    _time_unit = "s"


def block_size(prompts: list[Prompt], usual: int, reading: Reading) -> int:
    """The size given, else the one that the prompts' lengths show, else the usual one."""
    lengths = [(len(ids), tokens) for ids, tokens, _ in prompts if ids and tokens is not None]

    def fits(size: int) -> int:
        """A prompt's last, partial block may have an id or not."""
        return sum(abs(tokens - blocks * size) < size for blocks, tokens in lengths)

    given = reading.block_tokens_given
    size, reason = (reading.block_tokens, "as asked") if given else (usual, "assumed")
    if lengths and fits(size) >= _MOST * len(lengths):
        reason = "which fits the prompts' lengths"
    elif lengths:
        mean = sum(tokens for _, tokens in lengths) / sum(blocks for blocks, _ in lengths)
        nearest = sorted(_LIKELY_SIZES, key=lambda size: abs(size - mean))
        exact = mean.is_integer() and all(tokens == blocks * mean for blocks, tokens in lengths)
        best = int(mean) if exact and mean else max([*nearest, round(mean) or 1], key=fits)
        if fits(best) < _MOST * len(lengths):
            reason += ", though the prompts' lengths fit no one size"
        elif given:
            reason += f", though the prompts' lengths fit {best:,}"
        else:
            size, reason = best, "told from the prompts' lengths"
    reading.note(
        f"blocks of {size:,} tokens ({reason}{'' if given else '; --block-tokens overrides'})"
    )
    return size
