"""`affix serve`'s ingresses after the first: actors on its node, which share its port."""

import asyncio
import contextlib
import gc
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from affix.cluster.launch.http_server import HttpServer
from affix.cluster.launch.settings import Settings
from affix.utils.logs import configure_logging

_CLOSING_SECONDS = 15


class IngressActor:
    """It listens only once it can serve, so its restart sends callers to the others."""

    def __init__(self, settings: Settings, port: int, import_paths: Sequence[str]) -> None:
        from affix.cluster.launch.ingress import open_ingress

        configure_logging(settings.log_level, settings.log_format)
        sys.path += [path for path in import_paths if path not in sys.path]
        self._http = http = HttpServer(settings.drain_timeout)
        self._resources = contextlib.AsyncExitStack()
        opening = self._resources.enter_async_context(open_ingress(settings, settings.name))
        ingress = http.submit(opening).result()
        gc.freeze()
        self._open = ingress.app, settings.host, port
        if ray.get_runtime_context().was_current_actor_reconstructed:
            self.listen()

    def listen(self) -> None:
        self._http.app, host, port = self._open
        if not self._http.url:
            self._http.listen(host, port, shared=True)

    def close(self) -> None:
        self._http.drain()
        self._http.submit(asyncio.wait_for(self._resources.aclose(), _CLOSING_SECONDS)).result()


class MoreIngresses:
    def __init__(self, settings: Settings, port: int, import_paths: Sequence[str]) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor = ray.remote(IngressActor).options(
            num_cpus=0, max_restarts=-1, max_task_retries=1, scheduling_strategy=here
        )
        self._patience = settings.drain_timeout + _CLOSING_SECONDS
        self._actors: list[Any] = [
            actor.remote(settings, port, import_paths) for _ in range(settings.ingresses - 1)
        ]

    def listen(self) -> None:
        try:
            ray.get([actor.listen.remote() for actor in self._actors])
        except RayError as error:
            reason = str(error).strip().splitlines()[-1]
            raise ConnectionError(f"an ingress didn't start: {reason}") from None

    @contextlib.contextmanager
    def draining(self) -> Iterator[None]:
        """They drain while the block runs, and have ended after it."""
        closing = [actor.close.remote() for actor in self._actors]
        yield
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=self._patience)
