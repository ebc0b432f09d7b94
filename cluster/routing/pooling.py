"""An ingress's calls to the deployment of an embedding model or a reranker."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from affix.cluster.routing.interface import OverloadedError, UnavailableError
from affix.cluster.routing.router import QueueShares


@dataclass(frozen=True)
class PoolingModel:
    name: str
    max_tokens: int
    handle: Any
    """Serve's, for a `Pooler`."""
    max_queue: int
    wait_seconds: float
    queue: QueueShares = field(default_factory=QueueShares)

    @contextmanager
    def admitted(self, tenant: str) -> Iterator[None]:
        if not self.queue.admits(tenant, self.max_queue):
            raise OverloadedError(f"{self.name} has {self.max_queue} unfinished requests")
        with self.queue.holding(tenant, 1):
            yield

    async def call(self, method: str, inputs: object) -> Any:
        """If its replica dies, the call goes to the one that replaces it."""
        from ray.exceptions import RayActorError

        try:
            async with asyncio.timeout(max(self.wait_seconds, 1)):
                while True:
                    try:
                        return await getattr(self.handle, method).remote(inputs)
                    except RayActorError:
                        await asyncio.sleep(0.1)
        except TimeoutError:
            message = f"{self.name} didn't answer in {self.wait_seconds:g} s, the --replica-wait"
            raise UnavailableError(message) from None
