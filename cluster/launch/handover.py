"""Tells the two Ray clusters of an upgrade, which share only Redis, of each other's replicas.

Under KubeRay the new one starts with as many as the old one has. Where pods move from one to the
other, it takes traffic once it has as many as the old one has left.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable

from affix.actors.registry.actor import RemoteRegistry
from affix.actors.registry.interface import Members, RegistryError
from affix.cluster.launch.settings import Settings

logger = logging.getLogger(__name__)

_GROUP = "running-replicas"
_ANNOUNCE_SECONDS = 2.0
_VALID_SECONDS = 60
_FAILOVER_SECONDS = 20.0


def inherited_replicas(settings: Settings, patience: float = _FAILOVER_SECONDS) -> int:
    """How many to start with, within the settings' bounds."""
    if not settings.redis_url or settings.most_replicas == settings.replicas:
        return settings.replicas
    deadline = time.monotonic() + patience
    with contextlib.closing(_registry(settings)) as registry:
        while True:
            try:
                running = _most_elsewhere(registry.heartbeat(_GROUP, "", "", 0), "")
                return min(max(running, settings.replicas), settings.most_replicas)
            except RegistryError as error:
                if time.monotonic() >= deadline:  # On a first start, Redis may come later.
                    logger.warning("starting with the fewest replicas: %s", error)
                    return settings.replicas
            time.sleep(1)


@contextlib.asynccontextmanager
async def announcing_replicas(
    settings: Settings, cluster: str, count: Callable[[], int]
) -> AsyncIterator[Callable[[], bool]]:
    """Gives a function that says whether another cluster has more, or hasn't been ruled out."""
    if not settings.redis_url:
        yield lambda: False
        return
    registry, elsewhere = _registry(settings), math.inf

    async def announce() -> None:
        nonlocal elsewhere
        while True:
            try:
                members = await asyncio.to_thread(
                    registry.heartbeat, _GROUP, cluster, str(count()), _VALID_SECONDS
                )
                elsewhere = _most_elsewhere(members, cluster)
            except RegistryError as error:
                logger.debug("can't announce the number of replicas: %s", error)
            await asyncio.sleep(_ANNOUNCE_SECONDS)

    with contextlib.closing(registry):
        announcer = asyncio.create_task(announce())
        try:
            yield lambda: count() < elsewhere
        finally:
            announcer.cancel()


def _most_elsewhere(members: Members, cluster: str) -> int:
    return max((int(note) for name, note in members.notes.items() if name != cluster), default=0)


def _registry(settings: Settings) -> RemoteRegistry:
    # Not the application's name, which Serve doesn't tell whoever builds it.
    return RemoteRegistry(settings.state_folder, settings.registry_url, settings.name)
