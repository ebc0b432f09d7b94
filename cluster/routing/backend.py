"""The API's backend over many replicas: routing, failover and the node stores. Needs no Ray."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Protocol

from affix.actors.replica import protocol
from affix.actors.replica.link import ReaderBehindError, ReplicaLostError
from affix.cluster.routing.interface import ClusterState, ReplicaState, UnavailableError
from affix.cluster.routing.router import ConnectedReplica, RequestRouter
from affix.engine.errors import RequestError
from affix.engine.requests.arrangement import PreparedRequest
from affix.engine.requests.cache_keys import AnchorMemo, CacheDemand, cache_demand, span_items
from affix.engine.requests.kept import marks_after, wants_discovery
from affix.engine.requests.layout import Shared
from affix.engine.requests.outputs import Output
from affix.engine.requests.request import Lora, Resume, Reuse
from affix.engine.requests.validation import fits
from affix.engine.status import EngineInfo
from affix.kvstore.entries import CacheEntry
from affix.kvstore.status import PinError, StoreError, TierContents, TierState

logger = logging.getLogger(__name__)

# A request that has outlived this many replicas without a new token may be what kills them.
_FRUITLESS_ATTEMPTS = 4
_DESCRIBE_SECONDS = 2.0
# Loading an adapter holds a replica up for about as long as computing this many tokens.
_ADAPTER_TOKENS = 256


class NodeStores(Protocol):
    """The host and disk tiers of every node. Methods raise `PinError` or `StoreError`."""

    async def pin(self, owner: str, items: Sequence[CacheEntry], bytes_per_token: int) -> None: ...

    async def pin_owners(self) -> set[str]: ...

    async def drop(self, span_ids: Sequence[str], tenant: str) -> None: ...

    async def state(self) -> list[TierState]: ...

    def contents(self) -> list[TierContents]: ...


class ResumeState:
    """What a caller has been given so far, so that another replica can go on from there."""

    def __init__(self, requests: Sequence[PreparedRequest]) -> None:
        self._unfinished = {request.id: request for request in requests}
        self._tokens = {request.id: list(request.resume.tokens) for request in requests}
        self._anchors: dict[str, tuple[int, ...]] = {}

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def record(self, outputs: list[Output]) -> list[Output]:
        """Returns the outputs as the caller should see them, with no seam."""
        for output in outputs:
            id = output.request_id
            if id in self._anchors:
                output.report = output.prompt_logprobs = None
            elif output.report:
                self._anchors[id] = output.report.anchors
            self._tokens[id] += output.tokens
            if output.finish_reason:
                del self._unfinished[id]
        return outputs

    def remaining(self) -> list[PreparedRequest]:
        return [self._resumed(request) for request in self._unfinished.values()]

    def _resumed(self, request: PreparedRequest) -> PreparedRequest:
        if request.id not in self._anchors:
            return request
        resume = Resume(tuple(self._tokens[request.id]), self._anchors[request.id])
        return replace(request, resume=resume)


class RoutedBackend:
    def __init__(
        self,
        router: RequestRouter,
        info: EngineInfo,
        stores: NodeStores | None = None,
        host_tier: bool = False,
    ) -> None:
        self.info = info
        self._router = router
        self._stores = stores
        self._host_tier = host_tier
        self._device_pins: dict[str, protocol.PinCommand] = {}
        self._anchors = None if info.diffusion else AnchorMemo()

    async def generate(
        self, requests: Sequence[PreparedRequest]
    ) -> AsyncGenerator[list[Output], None]:
        demand = self._demand(requests, self._anchors)
        progress = ResumeState(requests)
        tenant = requests[0].reuse.tenant
        accepted, fruitless = False, 0
        while not progress.finished:
            remaining = progress.remaining()
            shortest = remaining if self.info.bidirectional else [*map(_shortest, remaining)]
            has_room = cache(partial(_all_fit, shortest))
            assigning = self._router.assign(demand, tenant, len(remaining), accepted, has_room)
            async with assigning as assignment:
                # A replica with no room is asked for the least, so its refusal says what it lacks.
                sent = remaining if has_room(assignment.link.hello.info) else shortest
                call = assignment.link.start(protocol.GenerateCommand(sent, assignment.work))
                try:
                    while not progress.finished:
                        outputs = await call.outputs()
                        if not outputs:
                            raise RuntimeError("the replica left a request unfinished")
                        assignment.started()
                        fruitless = 0
                        self._remember_anchors(requests, outputs)
                        yield progress.record(outputs)
                except ReplicaLostError as lost:
                    accepted, fruitless = True, _count_attempt(fruitless)
                    logger.info("request %s moves on from replica %s", remaining[0].id, lost)
                except ReaderBehindError:
                    accepted = True  # It has caught up, or this wouldn't be running.
                finally:
                    call.close()

    async def warm(self, spans: Sequence[Shared], reuse: Reuse, background: bool = False) -> None:
        demand = CacheDemand(span_items(spans, reuse, self.info), [], 0)
        command, attempts = protocol.WarmCommand(spans, reuse, background), 0
        while True:
            async with (
                self._router.assign_idle()
                if background
                else self._router.assign(demand, reuse.tenant, 1, attempts > 0)
            ) as assignment:
                try:
                    await assignment.link.start(command).result()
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
            await self._pin_on_devices(protocol.PinCommand(owner, spans, reuse))

    async def pin_owners(self) -> set[str]:
        if self._stores and self._host_tier:
            return await self._stores.pin_owners()
        return set().union(*await self._tell_all(protocol.PinOwnersCommand()))

    async def drop(self, span_ids: Sequence[str], tenant: str) -> None:
        if self._anchors:
            self._anchors.drop(span_ids, tenant)
        expected = len(self._router.replicas.keys() | self._router.listed)
        answered = len(await self._tell_all(protocol.DropCommand(span_ids, tenant)))
        if self._stores:
            with _store_errors():
                await self._stores.drop(span_ids, tenant)
        if answered < expected:  # One that is only cut off would come back with the KV.
            raise UnavailableError("a replica missed the deletion")

    async def set_adapter(self, adapter: Lora, held: bool) -> None:
        if not await self._tell_all(protocol.AdapterCommand(adapter, held)) and held:
            raise UnavailableError("no replica is up to try the adapter")

    def contents(self) -> list[TierContents]:
        page_bytes = self.info.page_size * self.info.kv_bytes_per_token
        devices = [
            TierContents("device", r.link.hello.node, r.stats.pages.total * page_bytes, r.keys)
            for r in self._router.replicas.values()
        ]
        return devices + (self._stores.contents() if self._stores else [])

    def decisions(self) -> Mapping[str, int]:
        return self._router.decisions

    async def state(self) -> ClusterState:
        replicas = await asyncio.gather(*map(_describe, self._router.replicas.values()))
        tiers = await self._stores.state() if self._stores else []
        return ClusterState([*filter(None, replicas)], tiers)

    async def ready(self) -> bool:
        return self._router.ready

    def _demand(
        self, requests: Sequence[PreparedRequest], anchors: AnchorMemo | None = None
    ) -> CacheDemand:
        """Of the requests together. The choices of one prompt count once."""
        prompts = {id(request.layout): request for request in requests}.values()
        each = [self._demand_of(request, anchors) for request in prompts]
        spans = {item.key: item for one in each for item in one.spans}
        if adapter := requests[0].adapter:
            spans[adapter.digest] = CacheEntry(adapter.digest, _ADAPTER_TOKENS)
        return CacheDemand(
            [*spans.values()], each[0].prefix, sum(one.private_tokens for one in each)
        )

    def _demand_of(self, request: PreparedRequest, anchors: AnchorMemo | None) -> CacheDemand:
        """Beyond the longest prefix that any replica holds, marks stand for their runs."""
        demand = cache_demand(request, self.info, anchors)
        if not (self.info.discover and wants_discovery(request, self.info)):
            return demand
        prefix = demand.prefix[: self._router.pages_held(demand.prefix)]
        marks = marks_after(request.arrangement, len(prefix) * self.info.page_size)
        private = demand.private_tokens - sum(mark.tokens for mark in marks)
        return CacheDemand([*demand.spans, *marks], prefix, private)

    def _remember_anchors(self, requests: Sequence[PreparedRequest], outputs: list[Output]) -> None:
        """So that a conversation's next turn is routed to the replica that has its history."""
        reported = {output.request_id: output.report.anchors for output in outputs if output.report}
        for request in requests if reported else ():
            if self._anchors and (anchors := reported.get(request.id)):
                self._anchors.remember(request, anchors)

    async def _pin_on_devices(self, pin: protocol.PinCommand) -> None:
        if pin.spans and not self._router.ready:
            raise UnavailableError("no replica is up to hold the pin")
        try:
            await self._tell_all(pin)
        except RequestError:
            await self._tell_all(
                self._device_pins.get(pin.owner, protocol.PinCommand(pin.owner, (), pin.reuse))
            )
            raise
        self._device_pins[pin.owner] = pin
        if not pin.spans:
            del self._device_pins[pin.owner]

    async def _tell_all(self, command: protocol.Command) -> list[Any]:
        """Gives the answers of the replicas that lived to answer."""
        calls = [replica.link.start(command).result() for replica in self._router.replicas.values()]
        results = await asyncio.gather(*calls, return_exceptions=True)
        results = [result for result in results if not isinstance(result, ReplicaLostError)]
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results


async def _describe(replica: ConnectedReplica) -> ReplicaState | None:
    """None if the replica has just died. One that is slow to answer is shown as last reported."""
    spans: dict[str, int] = {}
    try:
        async with asyncio.timeout(_DESCRIBE_SECONDS):
            spans = await replica.link.start(protocol.DescribeCommand()).result()
    except TimeoutError:
        pass
    except ReplicaLostError:
        return None
    hello = replica.link.hello
    return ReplicaState(hello.id, hello.pid, hello.node, replica.stats, spans, hello.info.kernels)


def _shortest(request: PreparedRequest) -> PreparedRequest:
    """With no `max_tokens`, a moved causal request needs room for its tokens and one more."""
    if request.sampling.max_tokens is not None or not request.resume.tokens:
        return request
    least = len(request.resume.tokens) + 1
    return replace(request, sampling=replace(request.sampling, max_tokens=least))


def _all_fit(requests: Sequence[PreparedRequest], info: EngineInfo) -> bool:
    distinct = {(id(each.arrangement), each.sampling.max_tokens): each for each in requests}
    return all(fits(request, info) for request in distinct.values())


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
