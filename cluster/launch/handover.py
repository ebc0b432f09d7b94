"""Tells an application how many replicas the one that it replaces has.

An upgrade builds a second Ray cluster and then moves all traffic to it. The two share only Redis.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from affix.actors.registry.actor import RemoteRegistry
from affix.actors.registry.interface import RegistryError
from affix.actors.replica.decoder import replicas_for_load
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
                running = int(registry.heartbeat(_GROUP, "", "", 0).notes.get(_GROUP, 0))
                return min(max(running, settings.replicas), settings.most_replicas)
            except RegistryError as error:
                if time.monotonic() >= deadline:  # On a first start, Redis may come later.
                    logger.warning("starting with the fewest replicas: %s", error)
                    return settings.replicas
            time.sleep(1)


def replicas_after_handover(context: Any) -> tuple[int, dict[str, Any]]:
    """The autoscaling policy, which gives up no replica until all have started.

    Until then there is no traffic, however long they take.
    """
    wanted, _ = replicas_for_load(context)
    target = context.target_num_replicas
    started = context.policy_state.get("started") or context.current_num_replicas >= target
    return wanted if started else max(wanted, target), {"started": started}


@contextlib.asynccontextmanager
async def announcing_replicas(settings: Settings, count: Callable[[], int]) -> AsyncIterator[None]:
    if not settings.redis_url:
        yield
        return
    registry = _registry(settings)

    async def announce() -> None:
        while True:
            try:
                await asyncio.to_thread(
                    registry.heartbeat, _GROUP, _GROUP, str(count()), _VALID_SECONDS
                )
            except RegistryError as error:
                logger.debug("can't announce the number of replicas: %s", error)
            await asyncio.sleep(_ANNOUNCE_SECONDS)

    with contextlib.closing(registry):
        announcer = asyncio.create_task(announce())
        try:
            yield
        finally:
            announcer.cancel()


def _registry(settings: Settings) -> RemoteRegistry:
    # Not the application's name, which Serve doesn't tell whoever builds it.
    return RemoteRegistry(settings.state_folder, settings.redis_url, settings.name)
