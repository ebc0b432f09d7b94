"""One engine in this process, as a `Backend`: the HTTP API without Ray."""

import asyncio
import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import takewhile

from affix.cluster.backend import ClusterState, OverloadedError, ReplicaState
from affix.engine.errors import RequestError
from affix.engine.loop import EngineLoop
from affix.engine.requests.cache_keys import needs, span_items
from affix.engine.requests.layout import Shared
from affix.engine.requests.outputs import Output
from affix.engine.requests.request import Request, Reuse
from affix.kvstore import LocalStore
from affix.kvstore.status import PinError

_NAME = "local"


class LocalBackend:
    """`store` is the one that the engine was given. The caller closes both."""

    def __init__(
        self,
        loop: EngineLoop,
        store: LocalStore | None = None,
        max_queue: int = 256,
    ) -> None:
        self.info = loop.info
        self._loop = loop
        self._store = store
        self._max_queue = max_queue
        self.unfinished = 0

    async def generate(self, requests: Sequence[Request]) -> AsyncGenerator[list[Output], None]:
        # A batch gets in if there is any room, or one larger than the queue never would.
        if self.unfinished >= self._max_queue:
            raise OverloadedError(f"the queue is full, with {self.unfinished} requests")
        self.unfinished += len(requests)
        try:
            async with aclosing(self._loop.generate(requests)) as batches:
                async for outputs in batches:
                    for output in outputs:
                        output.replica = _NAME
                    yield outputs
        finally:
            self.unfinished -= len(requests)

    async def prefix_tokens(self, request: Request) -> int:
        resident = self._loop.resident()
        held = takewhile(lambda page: page.key in resident, needs(request, self.info).prefix)
        return sum(page.tokens for page in held)

    async def warm(self, spans: Sequence[Shared], reuse: Reuse) -> None:
        await self._loop.warm(spans, reuse)

    async def pin(self, owner: str, spans: Sequence[Shared], reuse: Reuse) -> None:
        store = self._store
        if store and any(tier.tier == "host" and tier.capacity_bytes for tier in store.state()):
            items = span_items(spans, reuse, self.info)
            try:
                await asyncio.to_thread(store.pin, owner, items, self.info.kv_bytes_per_token)
            except PinError as error:
                raise RequestError(str(error)) from None
        else:
            await self._loop.call(lambda engine: engine.pin(owner, spans, reuse))

    async def drop(self, span_ids: Sequence[str], tenant: str) -> None:
        await self._loop.call(lambda engine: engine.drop(span_ids, tenant))

    async def state(self) -> ClusterState:
        spans = {id: item.tokens for item in self._loop.resident().values() for id in item.span_ids}
        replica = ReplicaState(_NAME, os.getpid(), _NAME, self._loop.stats(), spans)
        return ClusterState([replica], self._store.state() if self._store else [])

    async def ready(self) -> bool:
        try:
            self._loop.check_health()
        except RuntimeError:
            return False
        return True
