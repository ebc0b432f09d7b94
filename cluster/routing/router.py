"""Keeps a link to each replica, and gives each request to one by a routing policy. Needs no Ray."""

import asyncio
import contextlib
import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import AsyncIterator, Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from affix.actors.replica.link import (
    Address,
    MessageStream,
    ProtocolMismatchError,
    ReplicaLink,
    connect,
)
from affix.actors.replica.protocol import OthersLoad, ReplicaMessage, StatusReport
from affix.cluster.routing.interface import OverloadedError, UnavailableError
from affix.engine.requests.cache_keys import CacheDemand
from affix.engine.status import EngineInfo, EngineStats
from affix.policies.costs import Costs
from affix.policies.routing import Fleet, ReplicaView, Ticket, make_router
from affix.policies.routing.routers import Piece
from affix.policies.routing.shortlist import Holders

logger = logging.getLogger(__name__)

_RECONNECT_SECONDS = 1.0
_FAILURES_PER_WARNING = 10
_REPORT_LAG_SECONDS = 0.3
_IDLE_POLL_SECONDS = 0.05

RoomCheck = Callable[[EngineInfo], bool]
"""Whether some work fits the pool of the replica described."""


class QueueShares:
    """Counts unfinished requests by tenant, to say whether there is room for one more."""

    def __init__(self) -> None:
        self.total = 0
        self._of_tenant = Counter[str]()
        self._of_others = Counter[str]()

    def admits(self, tenant: str, limit: int) -> bool:
        """A full queue still takes a tenant that has less than an equal share of it."""
        if self.total < limit:
            return True
        counts = self._of_tenant + self._of_others
        return counts[tenant] < limit // (len(counts) + (tenant not in counts))

    def set_others(self, requests: Mapping[str, int]) -> None:
        """Those that came through other ingresses."""
        self.total += sum(requests.values()) - self._of_others.total()
        self._of_others = Counter(requests)

    @contextlib.contextmanager
    def holding(self, tenant: str, requests: int) -> Iterator[None]:
        self.total += requests
        self._of_tenant[tenant] += requests
        try:
            yield
        finally:
            self.total -= requests
            self._of_tenant -= Counter({tenant: requests})


@dataclass(slots=True)
class ConnectedReplica:
    link: ReplicaLink
    stats: EngineStats
    view: ReplicaView
    queue: QueueShares = field(default_factory=QueueShares)
    warming: bool = False
    """Whether it has background work."""

    @property
    def keys(self) -> Container[bytes]:
        return self.view.device

    @property
    def unfinished(self) -> int:
        return self.queue.total


@dataclass(frozen=True, slots=True)
class ReplicaAssignment:
    link: ReplicaLink
    started: Callable[[], None]
    """To be called when the first token has come."""
    work: float = 0.0


class RequestRouter:
    def __init__(
        self,
        policy: str,
        *,
        max_queue: int,
        wait_seconds: float,
        holders: Holders | None = None,
        silence_seconds: float = 15.0,
        tls: Path | None = None,
    ) -> None:
        self.replicas: dict[str, ConnectedReplica] = {}
        """Those that are connected. Some may be draining."""
        self.refused: dict[str, str] = {}
        """Why each of the listed replicas that can never be used can't."""
        self._policy = make_router(policy)
        self._max_queue = max_queue
        self._wait_seconds = wait_seconds
        self._holders = holders
        self._silence_seconds = silence_seconds
        self._tls = tls
        self._addresses: Mapping[str, Address] = {}
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._info: EngineInfo | None = None
        self._fleet = Fleet(self._policy)
        self._changed = asyncio.Event()
        self._idle_turn = asyncio.Lock()
        self._stranded = QueueShares()

    @property
    def serving(self) -> list[str]:
        """The replicas that take new requests."""
        return [id for id in self.replicas if id in self._addresses]

    @property
    def listed(self) -> set[str]:
        """Those too that are out of reach for now."""
        return self._addresses.keys() - self.refused.keys()

    @property
    def ready(self) -> bool:
        return any(id in self._addresses for id in self.replicas)

    @property
    def decisions(self) -> Counter[str]:
        return self._fleet.decisions

    async def info(self) -> EngineInfo:
        """That of the first replica to connect, for which it waits as long as one may be loading.

        Raises ConnectionError once there have been only refused replicas for `wait_seconds`.
        """
        while self._info is None:
            hopeless = self.refused and self.refused.keys() == self._addresses.keys()
            try:
                async with asyncio.timeout(self._wait_seconds if hopeless else None):
                    await self._next_change()
            except TimeoutError:
                self.check_none_refused()
        return self._info

    def check_none_refused(self) -> None:
        """Any thread may call it."""
        if reasons := list(self.refused.values()):
            raise ConnectionError(reasons[0])

    def update(self, addresses: Mapping[str, Address]) -> None:
        """Names the replicas to use. One that is left out finishes its requests."""
        self._addresses = addresses
        self.refused = {id: reason for id, reason in self.refused.items() if id in addresses}
        for id in addresses.keys() - self._followers.keys() - self.refused.keys():
            self._followers[id] = asyncio.create_task(self._follow(id))
        self._changed.set()

    async def close(self) -> None:
        followers = list(self._followers.values())
        self._addresses = {}
        for follower in followers:
            follower.cancel()
        await asyncio.gather(*followers, return_exceptions=True)

    @contextlib.asynccontextmanager
    async def assign(
        self,
        demand: CacheDemand,
        tenant: str,
        requests: int,
        accepted: bool,
        has_room: RoomCheck | None = None,
    ) -> AsyncIterator[ReplicaAssignment]:
        """Charges work to a replica for the block. `accepted` work never finds a full queue.

        Work for which no replica has room goes to any, which words the refusal.
        """
        # One batch never fills the queue alone: a replica gives it one turn, as it does a request.
        requests = min(requests, max(1, self._max_queue // 2))
        if not self.ready:
            await self._wait_for_replica(tenant, requests, accepted)
        ticket = self._route(demand, None if accepted else tenant, has_room)
        replica = self.replicas[ticket.replica]
        try:
            with replica.queue.holding(tenant, requests):
                started = partial(self._fleet.started, ticket)
                yield ReplicaAssignment(replica.link, started, ticket.work)
        finally:
            self._fleet.finished(ticket)

    @contextlib.asynccontextmanager
    async def assign_idle(self) -> AsyncIterator[ReplicaAssignment]:
        """Waits, in turn and without limit, for a replica that has nothing to do.

        The policy isn't told, since the work will yield to any request.
        """
        async with self._idle_turn:
            while not (replica := self._idle_replica()):
                await asyncio.sleep(_IDLE_POLL_SECONDS)
        replica.warming = True
        try:
            yield ReplicaAssignment(replica.link, lambda: None)
        finally:
            replica.warming = False

    def pages_held(self, prefix: Sequence[Piece]) -> int:
        """How many of a prefix's pages some replica can reach."""
        views = self._fleet.replicas.values()
        return bisect_left(
            prefix, True, key=lambda page: all(v.locate(page.key) == "computed" for v in views)
        )

    def take_report(self, id: str, report: StatusReport) -> None:
        """Ignores one from any life of the replica but the present one."""
        replica = self.replicas.get(id)
        changes = report.added, report.removed, report.stats.seconds_per_token
        if replica and self._fleet.report_changes(id, report.epoch, *changes):
            replica.stats = report.stats

    def _take_others(self, id: str, load: OthersLoad) -> None:
        self.replicas[id].queue.set_others(load.requests)
        self._fleet.report_others(id, sum(load.requests.values()), load.work)

    def _route(
        self, demand: CacheDemand, queuing: str | None, has_room: RoomCheck | None
    ) -> Ticket:
        """`queuing` is the tenant, if a full queue may refuse it."""

        def roomy(id: str) -> bool:
            return id in self._addresses and (
                not has_room or has_room(self.replicas[id].link.hello.info)
            )

        def admits(id: str) -> bool:
            return queuing is None or self.replicas[id].queue.admits(queuing, self._max_queue)

        with contextlib.suppress(LookupError):
            return self._fleet.route(demand, eligible=lambda id: roomy(id) and admits(id))
        if not any(map(roomy, self.replicas)):
            with contextlib.suppress(LookupError):
                return self._fleet.route(demand, self.serving, admits)
        raise OverloadedError(
            f"every replica's queue is full, with {self._max_queue} unfinished requests"
        )

    def _idle_replica(self) -> ConnectedReplica | None:
        serving = (self.replicas[id] for id in self.serving)
        return next((each for each in serving if not (each.unfinished or each.warming)), None)

    async def _wait_for_replica(self, tenant: str, requests: int, accepted: bool) -> None:
        stranded = self._stranded
        if not (accepted or stranded.admits(tenant, self._max_queue)):
            raise OverloadedError(f"{stranded.total} requests are already waiting for a replica")
        try:
            with stranded.holding(tenant, requests):
                async with asyncio.timeout(self._wait_seconds):
                    while not self.ready:
                        await self._next_change()
        except TimeoutError:
            reasons = [
                f"no replica came up within {self._wait_seconds:g} s",
                *self.refused.values(),
            ]
            raise UnavailableError("; ".join(reasons[:2])) from None

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _follow(self, id: str) -> None:
        failures = 0

        async def use(stream: MessageStream[ReplicaMessage]) -> None:
            nonlocal failures
            link, first = await ReplicaLink.open(stream)
            failures = 0
            await self._use(id, link, first)

        try:
            while id in self._addresses and id not in self.refused:
                try:
                    await connect(self._addresses[id], self._tls, use)
                except ProtocolMismatchError as error:
                    return self._refuse(id, str(error))
                except OSError as error:
                    failures += 1
                    if failures % _FAILURES_PER_WARNING == 0:
                        logger.warning(
                            "can't reach replica %s, and will keep trying: %r", id, error
                        )
                except Exception:
                    logger.exception("the link to replica %s failed", id)
                await asyncio.sleep(_RECONNECT_SECONDS)
        finally:
            del self._followers[id]

    def _refuse(self, id: str, reason: str) -> None:
        self.refused[id] = f"replica {id} won't be used: {reason}"
        logger.error("%s", self.refused[id])
        self._changed.set()

    async def _use(self, id: str, link: ReplicaLink, first: StatusReport) -> None:
        hello = link.hello
        if self._info is None:
            self._info = hello.info
            costs = Costs(kv_bytes_per_token=hello.info.kv_bytes_per_token)
            self._fleet = Fleet(
                self._policy, costs, report_lag=_REPORT_LAG_SECONDS, holders=self._holders
            )
        if (hello.info.identity, hello.info.max_model_len) != (
            self._info.identity,
            self._info.max_model_len,
        ):
            # As when nodes differ in their files or in what dtype `auto` means.
            # Our tokens, keys and arrangements would mean something else there.
            return self._refuse(
                id, "its weights, dtype or context length differ from the first replica's"
            )
        view = self._fleet.join(id, hello.epoch, hello.node)
        self.replicas[id] = ConnectedReplica(link, first.stats, view)
        self.take_report(id, first)
        self._changed.set()
        logger.info("replica %s joined (pid %d)", id, hello.pid)
        try:
            reports, others = partial(self.take_report, id), partial(self._take_others, id)
            await link.run(reports, others, self._silence_seconds)
        finally:
            del self.replicas[id]
            self._fleet.leave(id)
            if id in self._addresses:
                logger.warning("lost replica %s; its requests move to another", id)
