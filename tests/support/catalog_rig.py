"""Catalogs over a real registry, store and engine."""

import asyncio
from contextlib import closing

from affix.actors.registry import open_registry
from affix.cluster.catalog.catalog import Catalog
from affix.engine.async_engine import AsyncEngine
from affix.kvstore.tiers.store import LocalStore
from support.engines import new_engine
from support.local_cluster import local_cluster

OSLO, LIMA = "Oslo is cold in winter.", "Lima is dry all year."


class Rig:
    """Its backend can be replaced under the catalogs, as by a restart."""

    def __init__(self, stack, folder):
        self._stack = stack
        self.folder = folder

    async def restart(self, host=1 << 20):
        def using(thing):
            return self._stack.enter_context(closing(thing))

        store = using(LocalStore(host, 1 << 20, self.folder / "kv"))
        self.engine = using(new_engine(store=store))
        cluster = local_cluster(using(AsyncEngine(self.engine)), store=store)
        self.backend = (await self._stack.enter_async_context(cluster)).backend

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def catalog(self, redis_url=None, interval=0.02):
        registry = self._stack.enter_context(closing(open_registry(self.folder, redis_url)))
        catalog = Catalog(registry, self, self.engine.prompts, interval=interval)
        self._stack.push_async_callback(catalog.close)
        return catalog

    async def held(self):
        """The span ids on the device, then in each tier."""
        state = await self.backend.state()
        return [set(holder.spans) for holder in (*state.replicas, *state.tiers)]

    async def holds_everywhere(self, ids):
        return await self.held() == [set(ids)] * 3

    async def pinned_bytes(self):
        return (await self.backend.state()).tiers[0].pinned_bytes


async def until(condition, *arguments):
    async with asyncio.timeout(60):
        while not await condition(*arguments):
            await asyncio.sleep(0.01)
