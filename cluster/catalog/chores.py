"""Work that an ingress repeats in the background, some of it only while it is the reconciler."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from affix.cluster.backend import OverloadedError, UnavailableError
from affix.cluster.catalog.peers import Peers

log = logging.getLogger(__name__)


class Chores:
    def __init__(self, peers: Peers, interval: float) -> None:
        self._peers, self._interval = peers, interval
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def started(self) -> bool:
        return bool(self._tasks)

    def repeat(
        self, chore: Callable[[], Awaitable[None]], leading: bool = False, intervals: int = 1
    ) -> None:
        async def run() -> None:
            while True:
                try:
                    if self._peers.leading or not leading:
                        await chore()
                except (UnavailableError, OverloadedError) as error:
                    log.debug("%s must wait: %s", chore.__name__, error)
                except Exception:
                    log.exception("%s failed", chore.__name__)
                await asyncio.sleep(intervals * self._interval)

        self._tasks.append(asyncio.create_task(run()))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
