"""`--discover` on the request path: text that keeps recurring is read from shared spans."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import cast

from affix.cluster.catalog.catalog import Catalog
from affix.cluster.routing.interface import Backend, OverloadedError, UnavailableError
from affix.engine.errors import RequestError
from affix.engine.requests.arrangement import PreparedRequest
from affix.engine.requests.layout import Layout, Private
from affix.engine.requests.request import Request
from affix.engine.requests.validation import fits, prepare
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.discovery import ANCHOR_RATIO, Discovered, SpanFinder

logger = logging.getLogger(__name__)

_SWEEPS_PER_TTL = 20


class Discovery:
    """Each tenant and salt has spans of its own."""

    def __init__(
        self, prompts: PromptBuilder, backend: Backend, catalog: Catalog, ttl: float
    ) -> None:
        self._finder = SpanFinder(prompts, ttl=ttl)
        self._backend = backend
        self._catalog = catalog
        self._interval = ttl / _SWEEPS_PER_TTL
        self._sweeper: asyncio.Task[None] | None = None

    async def rewrite(self, request: PreparedRequest) -> PreparedRequest:
        """Gives a request with the same tokens, of which those that recur may be spans."""
        reuse = request.reuse
        exact = not reuse.cache or reuse.anchor_ratio == 1
        if exact or request.sampling.prompt_logprobs is not None:
            return request
        self._sweeper = self._sweeper or asyncio.create_task(self._sweep())
        known = _prefix_end(request.layout, await self._backend.prefix_tokens(request))
        layout = self._finder.rewrite(request.layout, (reuse.tenant, reuse.salt), known)
        if layout is request.layout:
            return request
        if reuse.anchor_ratio is None:
            reuse = replace(reuse, anchor_ratio=ANCHOR_RATIO)
        with_spans = Request(layout, request.sampling, reuse, request.denoising)
        try:
            rewritten = prepare(with_spans, self._backend.info)
        except RequestError:
            return request
        # Spans and anchors take more pages, which a small pool may lack.
        return rewritten if fits(rewritten, self._backend.info) else request

    async def spans(self, tenant: str) -> list[Discovered]:
        every = await asyncio.to_thread(self._finder.spans)
        return [span for span in every if _scope(span)[0] == tenant]

    async def forget(self, tenant: str, id: str) -> bool:
        """Whether the tenant had such a span."""
        found = [span for span in await self.spans(tenant) if span.id == id]
        for span in found:
            self._finder.forget(span.scope, id)
        if found:
            await self._drop(tenant, [id])
        return bool(found)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self._interval)
            try:
                expired = await asyncio.to_thread(self._finder.expired)
                for tenant in {_scope(span)[0] for span in expired}:
                    await self._drop(tenant, {s.id for s in expired if _scope(s)[0] == tenant})
            except Exception:
                logger.exception("dropping expired spans failed")

    async def _drop(self, tenant: str, ids: Collection[str]) -> None:
        """Frees the KV of those that nothing else uses. If that fails, eviction will in time."""
        with suppress(UnavailableError, OverloadedError):
            used = set(await self._catalog.declared(tenant, ids))
            used |= {span.id for span in await self.spans(tenant)}
            if unused := sorted(set(ids) - used):
                await self._backend.drop(unused, tenant)


def salt_of(span: Discovered) -> str:
    return _scope(span)[1]


def _scope(span: Discovered) -> tuple[str, str]:
    return cast(tuple[str, str], span.scope)


def _prefix_end(layout: Layout, private_tokens: int) -> int:
    """The index among all tokens at which that many private ones have gone by."""
    index = 0
    for segment in layout.prompt:
        if isinstance(segment, Private):
            if private_tokens <= len(segment):
                return index + private_tokens
            private_tokens -= len(segment)
        index += len(segment)
    return index
