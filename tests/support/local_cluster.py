"""The real backend, router and replica server over loopback, on one event loop. No Ray."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

from affix.actors.replica.server import ReplicaServer
from affix.cluster.routing.backend import RoutedBackend
from affix.cluster.routing.router import Router
from affix.policies.routing import DEFAULT_ROUTING

NAME = "local"


class OneStore:
    """A `LocalStore`, called as the ingress calls the nodes' store actors."""

    def __init__(self, store):
        self._store = store

    async def pin(self, owner, items, bytes_per_token):
        self._store.pin(owner, items, bytes_per_token)

    async def drop(self, span_ids, tenant):
        await asyncio.to_thread(self._store.drop, span_ids, tenant)

    async def state(self):
        return self._store.state()


@asynccontextmanager
async def local_cluster(loop, store=None, max_queue=256):
    """Gives the backend and its router. `store` is the engine's; the caller closes both."""
    async with AsyncExitStack() as stack:
        replica = ReplicaServer(loop, NAME, NAME)
        address = await replica.listen("127.0.0.1")
        stack.push_async_callback(replica.close)
        router = Router(DEFAULT_ROUTING, max_queue=max_queue, wait_seconds=60)
        stack.push_async_callback(router.close)
        router.update({NAME: address})
        host_tier = bool(store and store.host.capacity)
        yield (
            RoutedBackend(router, await router.info(), store and OneStore(store), host_tier),
            router,
        )
