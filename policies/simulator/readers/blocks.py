"""A row for each request, with the ids of its prompt's blocks: Mooncake and Qwen-Bailian."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from affix.policies.interface import Entry, Key
from affix.policies.simulator.readers import cells
from affix.policies.simulator.readers.interface import Clock, Reading, TraceReader
from affix.policies.simulator.trace import BLOCK_TOKENS, Trace, TraceRequest
from affix.utils.records import Record

_LIKELY_SIZES = [2**power for power in range(15)]
# A block size explains a file if it fits this share of its prompts' lengths.
_MOST = 0.9


class PrefixTree:
    """Some traces hash each block on its own. Behind other text, the same id is other KV."""

    def __init__(self, block_tokens: int, key_for: Callable[[Key], Key] = lambda id: id) -> None:
        self._block_tokens = block_tokens
        self._key_for = key_for
        self._first: dict[Key, Entry] = {}
        self.forks: dict[tuple[Key, Key], Entry] = {}
        """By parent and id: blocks whose id was first seen behind another parent."""

    def request(
        self, time: float | None, ids: Sequence[Key], prompt_tokens: int | None, output_tokens: int
    ) -> TraceRequest:
        entries, size = self._chain(ids), self._block_tokens
        covered = len(entries) * size
        tokens = covered if prompt_tokens is None else prompt_tokens
        if tokens < covered - size:
            # The blocks aren't of the size given. Hits stand, and tokens are shared out.
            entries = [entry._replace(cost=tokens // len(entries) or 1) for entry in entries]
        elif tokens < covered:
            entries[-1] = entries[-1]._replace(cost=max(1, tokens - covered + size))
        other = max(0, tokens - covered)
        return TraceRequest(time, tuple(entries), len(entries), other, output_tokens)

    def _chain(self, ids: Sequence[Key]) -> list[Entry]:
        entries, first, parent = [], self._first, None
        for id in ids:
            entry = first.get(id)
            if entry is None:
                entry = first[id] = Entry(self._key_for(id), 1, self._block_tokens, parent)
            elif entry.parent != parent and (entry := self.forks.get((parent, id))) is None:
                key = self._key_for(("fork", len(self.forks)))
                entry = self.forks[parent, id] = Entry(key, 1, self._block_tokens, parent)
            entries.append(entry)
            parent = entry.key
        return entries


class BlockPrompt(NamedTuple):
    ids: list[Key]
    tokens: int | None
    output_tokens: int


class MooncakeReader(TraceReader):
    description = "Mooncake requests"
    _usual_block_tokens = BLOCK_TOKENS
    _time_unit: str | None = None

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self._clock = Clock(reading, "timestamp", self._time_unit)
        self._prompts: list[BlockPrompt] = []

    def add(self, row: Record) -> None:
        ids = cells.identifiers(row, self.reading.key_column or "hash_ids")
        tokens = cells.optional_count(row, "input_length")
        self._prompts.append(BlockPrompt(ids, tokens, cells.count(row, "output_length", 0)))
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


def block_size(prompts: list[BlockPrompt], usual: int, reading: Reading) -> int:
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
