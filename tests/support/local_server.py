"""The HTTP API on loopback, in this process, over a real router, replica and registry."""

import asyncio
import socket
import tempfile
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import uvicorn
from anyio.from_thread import BlockingPortal, start_blocking_portal

from affix.actors.registry import open_registry
from affix.cluster.api import ApiOptions, create_app
from affix.cluster.catalog.catalog import Catalog
from affix.cluster.routing.backend import RoutedBackend
from affix.engine import Engine
from affix.engine.async_engine import AsyncEngine
from support.local_cluster import LocalCluster, local_cluster
from support.waiting import wait_for

MODEL_NAME = "test-model"


@dataclass
class LocalServer:
    url: str
    engine: Engine
    loop: AsyncEngine
    backend: RoutedBackend
    cluster: LocalCluster
    portal: BlockingPortal
    """Runs things on the event loop of the ingress and the replicas."""
    app: object
    http: httpx.Client
    """Has the base URL, and the API key if there is one. So does `openai`."""
    openai: openai.OpenAI

    def replica(self):
        return self.http.get("/v1/cluster").json()["replicas"][0]

    def unfinished(self):
        """The requests that count against the queue's limit."""
        return sum(replica.unfinished for replica in self.cluster.router.replicas.values())

    def stop_engine(self):
        """Returns once the news has crossed from the replica to the ingress."""
        self.loop.close()
        wait_for(lambda: not self.cluster.router.replicas)

    def wait_until_idle(self):
        wait_for(lambda: not any(map(self.replica().get, ("running", "waiting"))))
        wait_for(lambda: not self.replica()["pages"]["in_use"])


@contextmanager
def local_server(
    model,
    *,
    engine=None,
    more_engines=(),
    store=None,
    registry=None,
    max_queue=256,
    wrap=None,
    tracer=None,
    discover=False,
    new_socket=socket.socket,
    **api_options,
):
    """`engine`: arguments for `Engine`. `more_engines`: the same, for each further replica.

    `wrap(backend)` gives the backend that the app uses. `new_socket` makes the one it listens on.
    """
    options = ApiOptions(**{"model_name": MODEL_NAME, **api_options})
    with ExitStack() as stack:
        if registry is None:
            registry = open_registry(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            stack.callback(registry.close)
        defaults = {"device": "cpu", "dtype": "float32", "device_cache": 32 * 2**20}
        engines = [
            Engine(str(model), store=store, discover=discover, **defaults | own)
            for own in (engine or {}, *more_engines)
        ]
        loops = [stack.enter_context(closing(AsyncEngine(each))) for each in engines]
        built = engines[0]
        portal = stack.enter_context(start_blocking_portal())

        def enter(context):
            return stack.enter_context(portal.wrap_async_context_manager(context))

        cluster = enter(local_cluster(*loops, store=store, max_queue=max_queue))
        backend = cluster.backend
        served = wrap(backend) if wrap else backend
        catalog = Catalog(registry, served, built.prompts, interval=0.1)
        app = create_app(served, built.prompts, catalog, options, tracer)
        url = enter(_serving(app, catalog, new_socket))
        headers = {"Authorization": f"Bearer {options.api_key}"} if options.api_key else {}
        http = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)
        stack.enter_context(http)
        client = stack.enter_context(openai_client(url, options.api_key))
        yield LocalServer(url, built, loops[0], backend, cluster, portal, app, http, client)


def openai_client(url, key=None):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key=key or "none", max_retries=0, http_client=direct
    )


def anthropic_client(url, key=None):
    import anthropic

    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=url, api_key=key or "none", max_retries=0, http_client=direct
    )


@asynccontextmanager
async def _serving(app, catalog, new_socket):
    config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False, ws="none")
    config.timeout_graceful_shutdown = 30
    server = uvicorn.Server(config)
    # asyncio turns off Nagle's algorithm only on sockets that say they are TCP.
    with new_socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        catalog.start()
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving
            await catalog.close()
