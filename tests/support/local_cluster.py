"""The real backend, router and replica server over loopback, on one event loop. No Ray."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from affix.actors.replica.link import Address
from affix.actors.replica.server import ReplicaServer
from affix.cluster.routing.backend import RoutedBackend
from affix.cluster.routing.router import RequestRouter
from affix.kvstore.status import TierContents
from affix.policies.routing import DEFAULT_ROUTING

NAME = "local"


class OneStore:
    """A `LocalStore`, called as the ingress calls the nodes' store actors."""

    def __init__(self, store):
        self._store = store

    async def pin(self, owner, items, bytes_per_token):
        self._store.pin(owner, items, bytes_per_token)

    async def pin_owners(self):
        return self._store.pin_owners()

    async def drop(self, span_ids, tenant):
        await asyncio.to_thread(self._store.drop, span_ids, tenant)

    async def state(self):
        return self._store.state()

    def contents(self):
        tiers = self._store.tiers.items()
        return [TierContents(name, NAME, tier.capacity, tier.held) for name, tier in tiers]


@dataclass
class LocalCluster:
    backend: RoutedBackend
    router: RequestRouter
    replicas: dict[str, ReplicaServer]
    addresses: dict[str, Address]


@asynccontextmanager
async def local_cluster(*loops, store=None, max_queue=256):
    """A replica for each engine loop. `store` is theirs. The caller closes it and them."""
    ignore_closed_loops()
    async with AsyncExitStack() as stack:
        router = RequestRouter(DEFAULT_ROUTING, max_queue=max_queue, wait_seconds=60)
        replicas, addresses = {}, {}
        for number, loop in enumerate(loops):
            name = f"{NAME}-{number}" if number else NAME
            replicas[name] = ReplicaServer(loop, name, NAME)
            addresses[name] = await replicas[name].listen("127.0.0.1")
            stack.push_async_callback(replicas[name].close)
            router.update(dict(addresses))
            await until(lambda: len(router.replicas) == len(addresses))
        stack.push_async_callback(router.close)
        host_tier = bool(store and store.host.capacity)
        backend = RoutedBackend(router, await router.info(), store and OneStore(store), host_tier)
        yield LocalCluster(backend, router, replicas, addresses)


def ignore_closed_loops():
    """gRPC has one queue a process, so the last events of an earlier test's loop may come here."""
    loop = asyncio.get_running_loop()
    report = loop.get_exception_handler() or type(loop).default_exception_handler

    def handle(loop, context):
        late = str(context.get("exception")) == "Event loop is closed"
        if not (late and "PollerCompletionQueue" in context["message"]):
            report(loop, context)

    loop.set_exception_handler(handle)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)
