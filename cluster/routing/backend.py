"""The API's backend over many replicas: routing, failover and the node stores. Needs no Ray."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from typing import TYPE_CHECKING, cast

from affix.actors.transport import messages
from affix.actors.transport.link import ReplicaLostError
from affix.cluster.backend import ClusterState, OverloadedError, ReplicaState, UnavailableError
from affix.cluster.routing.router import Assignment, NoReplicaError, QueueFullError, Replica, Router
from affix.cluster.routing.transcript import Transcript
from affix.engine.errors import RequestError
from affix.engine.requests.cache_keys import Needs, needs, span_items
from affix.engine.requests.layout import Shared
from affix.engine.requests.outputs import Output
from affix.engine.requests.request import Request, Reuse
from affix.engine.requests.validation import prepare
from affix.engine.status import EngineInfo
from affix.kvstore.status import PinError, StoreError

if TYPE_CHECKING:
    from affix.actors.node_store.client import StoreGroup

logger = logging.getLogger(__name__)

# A request that has outlived this many replicas without a new token may be what kills them.
_FRUITLESS_ATTEMPTS = 4
_DESCRIBE_SECONDS = 2.0


class RoutedBackend:
    def __init__(
        self,
        router: Router,
        info: EngineInfo,
        stores: "StoreGroup | None" = None,
        host_tier: bool = False,
    ) -> None:
        self.info = info
        self._router = router
        self._stores = stores
        self._host_tier = host_tier
        self._device_pins: dict[str, messages.Pin] = {}

    async def generate(self, requests: Sequence[Request]) -> AsyncGenerator[list[Output], None]:
        demand = self._needs(requests)
        transcript = Transcript(requests)
        accepted, fruitless = False, 0
        while not transcript.finished:
            remaining = transcript.remaining()
            async with self._assign(demand, len(remaining), accepted) as assignment:
                call = assignment.link.start(messages.Generate(remaining))
                try:
                    while not transcript.finished:
                        outputs = await call.outputs()
                        if not outputs:
                            raise RuntimeError("the replica left a request unfinished")
                        assignment.started()
                        fruitless = 0
                        yield transcript.record(outputs)
                except ReplicaLostError as lost:
                    accepted, fruitless = True, _count_attempt(fruitless)
                    logger.info("request %s moves on from replica %s", remaining[0].id, lost)
                finally:
                    call.close()

    async def warm(self, spans: Sequence[Shared], reuse: Reuse) -> None:
        demand = Needs(span_items(spans, reuse, self.info), [], 0)
        attempts = 0
        while True:
            async with self._assign(demand, 1, accepted=attempts > 0) as assignment:
                try:
                    await assignment.link.start(messages.Warm(spans, reuse)).result()
                except ReplicaLostError:
                    attempts = _count_attempt(attempts)
                else:
                    return assignment.started()

    async def pin(self, owner: str, spans: Sequence[Shared], reuse: Reuse) -> None:
        if self._stores and self._host_tier:
            items = span_items(spans, reuse, self.info)
            with _store_errors():
                await self._stores.pin(owner, items, self.info.kv_bytes_per_token)
        else:
            await self._pin_on_devices(messages.Pin(owner, spans, reuse))

    async def drop(self, span_ids: Sequence[str], tenant: str) -> None:
        await self._tell_all(messages.Drop(span_ids, tenant))
        if self._stores:
            with _store_errors():
                await self._stores.drop(span_ids, tenant)

    async def prefix_tokens(self, request: Request) -> int:
        return self._router.prefix_tokens(self._needs([request]))

    async def state(self) -> ClusterState:
        replicas = await asyncio.gather(*map(_describe, self._router.replicas.values()))
        tiers = await self._stores.state() if self._stores else []
        return ClusterState([*filter(None, replicas)], tiers, Counter(self._router.decisions))

    async def ready(self) -> bool:
        return bool(self._router.serving)

    def _needs(self, requests: Sequence[Request]) -> Needs:
        """Of the requests together. The choices of one prompt count once."""
        prompts = {id(request.layout): request for request in requests}.values()
        each = [needs(prepare(request, self.info), self.info) for request in prompts]
        spans = {item.key: item for one in each for item in one.spans}
        return Needs([*spans.values()], each[0].prefix, sum(one.private_tokens for one in each))

    @contextlib.asynccontextmanager
    async def _assign(
        self, demand: Needs, requests: int, accepted: bool
    ) -> AsyncIterator[Assignment]:
        try:
            async with self._router.assign(demand, requests, accepted) as assignment:
                yield assignment
        except QueueFullError as error:
            raise OverloadedError(str(error)) from None
        except NoReplicaError as error:
            raise UnavailableError(str(error)) from None

    async def _pin_on_devices(self, pin: messages.Pin) -> None:
        if pin.spans and not self._router.serving:
            raise UnavailableError("no replica is up to hold the pin")
        try:
            await self._tell_all(pin)
        except RequestError:
            await self._tell_all(
                self._device_pins.get(pin.owner, messages.Pin(pin.owner, (), pin.reuse))
            )
            raise
        self._device_pins[pin.owner] = pin
        if not pin.spans:
            del self._device_pins[pin.owner]

    async def _tell_all(self, command: messages.Command) -> None:
        calls = [replica.link.start(command).result() for replica in self._router.replicas.values()]
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, BaseException) and not isinstance(result, ReplicaLostError):
                raise result


async def _describe(replica: Replica) -> ReplicaState | None:
    """None if the replica has just died. One that is slow to answer is shown as last reported."""
    spans: object = {}
    try:
        async with asyncio.timeout(_DESCRIBE_SECONDS):
            spans = await replica.link.start(messages.Describe()).result()
    except TimeoutError:
        pass
    except ReplicaLostError:
        return None
    hello = replica.link.hello
    return ReplicaState(hello.id, hello.pid, hello.node, replica.stats, cast(dict[str, int], spans))


def _count_attempt(attempts: int) -> int:
    if attempts + 1 >= _FRUITLESS_ATTEMPTS:
        raise UnavailableError(f"{attempts + 1} replicas in a row died before answering")
    return attempts + 1


@contextlib.contextmanager
def _store_errors() -> Iterator[None]:
    try:
        yield
    except PinError as error:
        raise RequestError(str(error)) from None
    except StoreError as error:
        raise UnavailableError(str(error)) from None
