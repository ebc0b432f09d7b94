"""The ingresses of one application: which is the reconciler, and what each tells the others."""

import asyncio
import json
import logging
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from affix.actors.registry.interface import Registry
from affix.cluster.catalog.registry_mirror import RegistryThreads
from affix.cluster.routing.interface import OverloadedError, UnavailableError
from affix.kvstore.status import StoreError

log = logging.getLogger(__name__)

_LEASE_SECONDS = 5.0
_PATIENCE_SECONDS = 2.0


class Peers:
    """Two may lead for a moment, as when one is cut off. Whatever a leader does can be repeated."""

    def __init__(self, registry: Registry, group: str) -> None:
        """`group` names the Ray cluster: in an upgrade two share a registry, but no stores."""
        self.id = secrets.token_hex(4)
        self.leader: str | None = None
        self._registry, self._group = registry, group
        self._threads = RegistryThreads(1, "peers")
        process = {"host": socket.gethostname(), "pid": os.getpid()}
        self._topics: dict[str, Callable[[], object]] = {"process": lambda: process}
        self._notes: dict[str, dict[str, Any]] = {self.id: {"process": process}}

    @property
    def leading(self) -> bool:
        return self.leader == self.id

    def offer(self, topic: str, read: Callable[[], object]) -> None:
        """At each heartbeat, the others hear what `read` gives, through JSON."""
        self._topics[topic] = read

    def heard(self, topic: str) -> dict[str, Any]:
        """By ingress, this one included, as of the last heartbeat."""
        return {id: note[topic] for id, note in self._notes.items() if topic in note}

    async def heartbeat(self) -> None:
        """While the registry is down, roles and the others' notes stay as they were."""
        own = {topic: read() for topic, read in self._topics.items()}
        self._notes[self.id] = own
        leader = self.leader or self.id
        with suppress(UnavailableError, TimeoutError):
            leader, notes = await self._attend(json.dumps(own), _LEASE_SECONDS)
            self._notes = {id: json.loads(note) for id, note in notes.items()}
        if leader != self.leader and (self.leader or leader != self.id):
            log.info("ingress %s is the reconciler; this is %s", leader, self.id)
        self.leader = leader

    async def close(self) -> None:
        """Another then leads at once."""
        if self.leader:
            with suppress(UnavailableError, TimeoutError):
                await self._attend("", 0)
        self.leader = None
        self._threads.close()

    async def _attend(self, note: str, seconds: float) -> tuple[str, dict[str, str]]:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            return await self._threads.call(
                self._registry.heartbeat, self._group, self.id, note, seconds
            )


class PeriodicTasks:
    """What an ingress repeats in the background, some of it only while it is the reconciler."""

    def __init__(self, peers: Peers, interval: float) -> None:
        self._peers, self._interval = peers, interval
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def started(self) -> bool:
        return bool(self._tasks)

    def repeat(
        self, work: Callable[[], Awaitable[None]], leading: bool = False, intervals: int = 1
    ) -> None:
        async def run() -> None:
            while True:
                due = self._peers.leading or not leading  # A new reconciler does all at once.
                try:
                    if due:
                        await work()
                except (UnavailableError, OverloadedError, StoreError) as error:
                    log.debug("%s must wait: %s", work.__name__, error)
                except Exception:
                    log.exception("%s failed", work.__name__)
                await asyncio.sleep(self._interval * (intervals if due else 1))

        self._tasks.append(asyncio.create_task(run()))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
