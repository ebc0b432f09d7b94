"""The registry as an ingress reaches it: Redis directly, or SQLite through a Ray actor."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError

from affix.actors.registry import open_registry
from affix.actors.registry.interface import Registry, RegistryError

ACTOR_NAME = "affix-registry"
_TIMEOUT_SECONDS = 20.0
_HEAD_NODE = {"node:__internal_head__": 0.001}


class RegistryActor:
    """All that it must keep is in SQLite or Redis, so it restarts freely."""

    def __init__(self, state_dir: Path, redis_url: str | None, namespace: str) -> None:
        self._settings = (state_dir, redis_url, namespace)
        self._registry: Registry | None = None

    def call(self, method: str, *arguments: object) -> object:
        # Opened here, since Ray never restarts an actor whose constructor failed.
        if self._registry is None:
            self._registry = open_registry(*self._settings)
        return getattr(self._registry, method)(*arguments)

    def close(self) -> None:
        if self._registry:
            self._registry.close()


class RemoteRegistry:
    """A `Registry` that can be made while its database is down.

    The actor ends with the process that made it, and any other user then makes a new one.
    """

    def __init__(
        self, state_dir: Path, redis_url: str | None = None, namespace: str = "affix"
    ) -> None:
        self._namespace = namespace
        self._settings = (state_dir, redis_url, namespace)
        # With Redis there is no actor, which would be one more thing to lose.
        self._direct = RegistryActor(*self._settings) if redis_url else None
        self._lock = threading.Lock()
        self._actor: Any = None
        if not self._direct:
            self._find_actor()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        if not hasattr(Registry, method):
            raise AttributeError(method)
        return partial(self._call, method)

    def close(self) -> None:
        self._actor = None
        if self._direct:
            self._direct.close()

    def _find_actor(self) -> Any:
        with self._lock:
            if self._actor is None:
                options = ray.remote(RegistryActor).options(
                    name=ACTOR_NAME,
                    namespace=self._namespace,
                    get_if_exists=True,
                    num_cpus=0,
                    resources=_HEAD_NODE,  # The file is on one machine's disk.
                    max_restarts=-1,
                    max_task_retries=1,  # Safe, as a write names the revision that it follows.
                )
                self._actor = options.remote(*self._settings)
            return self._actor

    def _call(self, method: str, *arguments: object) -> object:
        if self._direct:
            return self._direct.call(method, *arguments)
        try:
            try:
                return self._ask(method, arguments)
            except ActorDiedError:
                self._actor = None
                return self._ask(method, arguments)
        except RayTaskError as error:
            raise RegistryError(str(error.cause)) from error
        except RayError as error:
            raise RegistryError("the registry actor is not answering") from error

    def _ask(self, method: str, arguments: Sequence[object]) -> object:
        reply = self._find_actor().call.remote(method, *arguments)
        return ray.get(reply, timeout=_TIMEOUT_SECONDS)
