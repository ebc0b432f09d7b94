"""The answers that `previous_response_id` goes on from. They live in the registry's database."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from affix.actors.registry.interface import Registry, RegistryError
from affix.cluster.backend import UnavailableError

Result = TypeVar("Result")


class KeptResponses:
    """Its methods raise `UnavailableError`."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        # Its own, so that a hung registry can't use up the threads that tokenize.
        self._threads = ThreadPoolExecutor(4, "affix-responses")

    async def keep(self, tenant: str, id: str, text: str, seconds: float, budget: int) -> None:
        await self._call(lambda: self._registry.keep_response(tenant, id, text, seconds, budget))

    async def find(self, tenant: str, id: str) -> str | None:
        return await self._call(lambda: self._registry.response(tenant, id))

    async def forget(self, tenant: str, id: str) -> None:
        await self._call(lambda: self._registry.forget_response(tenant, id))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _call(self, work: Callable[[], Result]) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except RegistryError as error:
            raise UnavailableError(f"the registry is unavailable: {error}") from error
