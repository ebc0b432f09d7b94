"""Turns a prompt's block ids into entries that stand for everything up to them."""

from collections.abc import Callable, Sequence

from affix.policies.interface import Entry, Key
from affix.policies.simulator.trace import TraceRequest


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
