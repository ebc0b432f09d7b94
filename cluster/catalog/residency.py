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
from affix.utils.images import read_data_url

T = TypeVar("T")
R = TypeVar("R")

TIERS = ("device", "host", "disk")

_KEYS_KEPT = 1_000_000
_TEXTS_AT_ONCE = 256

Tiers = tuple[str, ...]
Keys = tuple[bytes, ...]


class Residency:
    """It asks no replica or store. A text is tokenized when its key is first needed."""

    def __init__(self, backend: Backend, prompts: PromptBuilder) -> None:
        self._backend = backend
        self._prompts = prompts
        # Its own, so that a corpus can't hold up the tokenizing of prompts.
        self._thread = ThreadPoolExecutor(1, "affix-corpus")
        self._keys: LRUCache[tuple[str, str, str | None, str], Keys] = LRUCache(_KEYS_KEPT)

    async def each(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Maps on the thread, a few at a time, so that callers take turns."""
        loop, results = asyncio.get_running_loop(), list[R]()
        for start in range(0, len(items), _TEXTS_AT_ONCE):
            some = map(work, items[start : start + _TEXTS_AT_ONCE])
            results += await loop.run_in_executor(self._thread, list[R], some)
        return results

    def windows(self, row: Declaration, lead_in: str | None) -> list[Shared]:
        # The row may have been declared while another model was served.
        framing = self._prompts.framings.declared(None, None, lead_in)
        if not row.image:
            return self._prompts.windows(row.text, framing, self._backend.info.max_model_len)
        try:
            image = self._prompts.images.read(read_data_url(row.text), row.tenant)
        except ValueError as error:
            raise RequestError(f"the image {error}") from error
        return [framing.image(image)]

    async def spans(self, rows: Sequence[Declaration], lead_in: str | None) -> list[Shared]:
        each = await self.each(lambda row: self.windows(row, lead_in), rows)
        return [span for windows in each for span in windows]

    async def of_rows(
        self, rows: Sequence[Declaration], salt: str, collection: Declaration | None = None
    ) -> list[Tiers]:
        """The rows are spans, or else the collection's documents."""
        contents = self._backend.contents()
        return await self.each(
            lambda row: _holding(contents, self._row_keys(row, (collection or row).lead_in, salt)),
            rows,
        )

    async def of_spans(self, spans: Sequence[tuple[Shared, Reuse]]) -> list[Tiers]:
        contents = self._backend.contents()
        return await self.each(
            lambda pair: _holding(contents, self._span_keys([pair[0]], pair[1])), spans
        )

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

    def _row_keys(self, row: Declaration, lead_in: str | None, salt: str) -> Keys:
        """None if this model can't encode it."""
        if not row.span_ids:
            return ()
        inputs = (row.tenant, salt, lead_in, row.span_ids[0])
        if not (keys := self._keys.get(inputs, ())):
            with suppress(RequestError):
                reuse = Reuse(salt=salt, tenant=row.tenant)
                keys = self._keys[inputs] = self._span_keys(self.windows(row, lead_in), reuse)
        return keys

    def _span_keys(self, spans: Sequence[Shared], reuse: Reuse) -> Keys:
        return tuple(item.key for item in span_items(spans, reuse, self._backend.info))


def _holding(contents: Sequence[TierContents], keys: Keys) -> Tiers:
    """The tiers that hold any of them, provided that each is somewhere."""
    held = [{each.tier for each in contents if key in each.keys} for key in keys]
    return tuple(tier for tier in TIERS if any(tier in each for each in held)) if all(held) else ()
