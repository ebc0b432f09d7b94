"""A router over real engines and sockets in one process, whose replicas come and go."""

import asyncio
import itertools
import random
from dataclasses import replace

from affix.actors.replica.server import ReplicaServer
from affix.cluster.routing.backend import RoutedBackend
from affix.cluster.routing.router import RequestRouter
from affix.engine import Engine
from affix.engine.async_engine import AsyncEngine
from affix.engine.requests.request import Request, Reuse, Sampling
from affix.engine.requests.validation import prepare
from affix.engine.text.parts import Part
from support.local_cluster import until
from support.tiny_models import tiny_model


class Rig:
    def __init__(self, model, **router_options):
        self._model = model
        self._names = (f"r{number}" for number in itertools.count())
        self.router = RequestRouter(
            "ttft", **{"max_queue": 64, "wait_seconds": 60, **router_options}
        )
        self.servers, self.loops, self.addresses = {}, {}, {}
        self.reference = self._engine()

    def _engine(self, **options):
        return Engine(
            self._model,
            **{"dtype": "float32", "device_cache": 8 * 2**20, "eviction": "lru", **options},
        )

    async def add(self, name=None, connects=True, tls=None, **options):
        name = name or next(self._names)
        if name in self.loops:
            self.loops[name].close()
        loop = self.loops[name] = AsyncEngine(self._engine(**options))
        server = self.servers[name] = ReplicaServer(loop, name, "node")
        self.addresses[name] = await server.listen("127.0.0.1", tls)
        self.router.update(dict(self.addresses))
        await until(lambda: name in self.router.replicas or not connects)
        self.backend = RoutedBackend(self.router, await self.router.info())
        return name

    def bytes_for(self, tokens):
        return tokens * self.reference.info.kv_bytes_per_token

    def unlist(self, name):
        del self.addresses[name]
        self.router.update(dict(self.addresses))

    async def kill(self, name):
        await self.servers[name].close()
        self.unlist(name)

    async def close(self):
        await self.router.close()
        for name, server in self.servers.items():
            await server.close()
            self.loops[name].close()
        self.reference.close()

    def request(self, *spans, reuse=None, **sampling):
        parts = [*(Part(text, span=True) for text in spans), Part("Why?")]
        sampling = Sampling(**{"max_tokens": 4, "ignore_eos": True, **sampling})
        return Request(self.reference.prompts.completion(parts), sampling, reuse or Reuse())

    def prepared(self, request):
        return prepare(request, self.reference.info)

    def generate(self, requests):
        return self.backend.generate([*map(self.prepared, requests)])

    async def answer(self, request):
        return joined([out async for outs in self.generate([request]) for out in outs])


def on_rig(replicas=2, family="llama", **router_options):
    """Runs an async test, whose first argument is the rig."""

    def decorate(test):
        async def run():
            rig = Rig(tiny_model(family), **router_options)
            try:
                for _ in range(replicas):
                    await rig.add()
                await asyncio.wait_for(test(rig), 120)
            finally:
                await rig.close()

        return lambda: asyncio.run(run())

    return decorate


def joined(outputs):
    whole = replace(outputs[0], tokens=[], text="", logprobs=[])
    for output in outputs:
        whole.extend(output)
    return whole


def document(seed, length=300):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))
