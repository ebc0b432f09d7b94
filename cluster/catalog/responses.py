"""The answers that `previous_response_id` goes on from. They live in the registry's database."""

from affix.actors.registry.interface import Registry
from affix.cluster.catalog.registry_threads import RegistryThreads


class KeptResponses:
    """Its methods raise `UnavailableError`."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._threads = RegistryThreads(4, "responses")

    async def keep(self, tenant: str, id: str, text: str, seconds: float, budget: int) -> None:
        await self._threads.call(self._registry.keep_response, tenant, id, text, seconds, budget)

    async def find(self, tenant: str, id: str) -> str | None:
        return await self._threads.call(self._registry.response, tenant, id)

    async def forget(self, tenant: str, id: str) -> None:
        await self._threads.call(self._registry.forget_response, tenant, id)

    def close(self) -> None:
        self._threads.close()
