"""Calls the registry from an event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from affix.actors.registry.interface import RegistryError
from affix.cluster.backend import UnavailableError

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class RegistryThreads:
    """Each user has its own, so that a hung registry can't use up the threads that tokenize."""

    def __init__(self, count: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(count, f"affix-{name}")

    async def call(self, method: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._threads, method, *arguments)
        except RegistryError as error:
            raise UnavailableError(f"the registry is unavailable: {error}") from error

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
