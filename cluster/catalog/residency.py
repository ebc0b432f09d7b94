"""Which tiers hold declared text, going by the keys that a request would look up."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from cachetools import LRUCache

from affix.actors.registry.interface import Declaration
from affix.cluster.routing.interface import Backend
from affix.engine.errors import RequestError
from affix.engine.requests.cache_keys import span_items
from affix.engine.requests.layout import Shared
from affix.engine.requests.request import Reuse
from affix.engine.text.builder import PromptBuilder
from affix.kvstore.status import TierContents

T = TypeVar("T")
R = TypeVar("R")

TIERS = ("device", "host", "disk")

_KEYS_KEPT = 1_000_000
_TEXTS_AT_ONCE = 256

Tiers = tuple[str, ...]


class Residency:
    """It asks no replica or store. A text is tokenized when its key is first needed."""

    def __init__(self, backend: Backend, prompts: PromptBuilder) -> None:
        self._backend = backend
        self._prompts = prompts
        # Its own, so that a corpus can't hold up the tokenizing of prompts.
        self._thread = ThreadPoolExecutor(1, "affix-corpus")
        self._keys: LRUCache[tuple[str, str, str | None, str], bytes] = LRUCache(_KEYS_KEPT)

    async def each(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Maps on the thread, a few at a time, so that callers take turns."""
        loop, results = asyncio.get_running_loop(), list[R]()
        for start in range(0, len(items), _TEXTS_AT_ONCE):
            some = map(work, items[start : start + _TEXTS_AT_ONCE])
            results += await loop.run_in_executor(self._thread, list[R], some)
        return results

    def span(self, text: str, lead_in: str | None) -> Shared | None:
        # The row may have been declared while another model was served.
        return self._prompts.span(
            text, lead_in=None if self._prompts.spec.bidirectional else lead_in
        )

    async def spans(self, rows: Sequence[Declaration], lead_in: str | None) -> list[Shared]:
        return [*filter(None, await self.each(lambda row: self.span(row.text, lead_in), rows))]

    async def of_rows(
        self, rows: Sequence[Declaration], salt: str, collection: Declaration | None = None
    ) -> list[Tiers]:
        """The rows are spans, or else the collection's documents."""
        contents = self._backend.contents()
        return await self.each(
            lambda row: _holding(contents, self._key(row, (collection or row).lead_in, salt)), rows
        )

    async def of_spans(self, spans: Sequence[tuple[Shared, Reuse]]) -> list[Tiers]:
        contents = self._backend.contents()
        return await self.each(lambda pair: _holding(contents, self._key_of(*pair)), spans)

    def capacity_bytes(self) -> int:
        """The most KV that can be held at once. A span goes to each of its node's tiers."""
        devices, nodes = 0, defaultdict[str, int](int)
        for each in self._backend.contents():
            if each.tier == "device":
                devices += each.capacity_bytes
            else:
                nodes[each.node] = max(nodes[each.node], each.capacity_bytes)
        return max(devices, sum(nodes.values()))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _key(self, row: Declaration, lead_in: str | None, salt: str) -> bytes:
        """Empty if this model can't encode it."""
        if not row.span_ids:
            return b""
        inputs = (row.tenant, salt, lead_in, row.span_ids[0])
        if (key := self._keys.get(inputs, b"")) == b"":
            with suppress(RequestError):
                if span := self.span(row.text, lead_in):
                    key = self._key_of(span, Reuse(salt=salt, tenant=row.tenant))
                    self._keys[inputs] = key
        return key

    def _key_of(self, span: Shared, reuse: Reuse) -> bytes:
        return span_items([span], reuse, self._backend.info)[0].key


def _holding(contents: Sequence[TierContents], key: bytes) -> Tiers:
    held = {each.tier for each in contents if key in each.keys}
    return tuple(tier for tier in TIERS if tier in held) if held else ()
