"""What the HTTP API needs from the replicas and stores behind it."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from affix.engine.requests.arrangement import PreparedRequest
from affix.engine.requests.layout import Shared
from affix.engine.requests.outputs import Output
from affix.engine.requests.request import Lora, Reuse
from affix.engine.status import EngineInfo, EngineStats
from affix.kvstore.status import TierContents, TierState


class OverloadedError(Exception):
    """Every replica's queue is full: 429, with Retry-After."""


class UnavailableError(Exception):
    """No replica or store could be reached in time: 503, with Retry-After."""


@dataclass(frozen=True, slots=True)
class ReplicaState:
    id: str
    pid: int
    node: str
    stats: EngineStats
    spans: dict[str, int]
    """The tokens of each span on its device, by public id."""
    kernels: str = ""


@dataclass(frozen=True, slots=True)
class ClusterState:
    replicas: list[ReplicaState]
    tiers: list[TierState]


class Backend(Protocol):
    info: EngineInfo

    def generate(self, requests: Sequence[PreparedRequest]) -> AsyncGenerator[list[Output], None]:
        """Streams the outputs of the requests until all finish. Closing it cancels them.

        `RequestError` and `OverloadedError` come only before the first outputs.
        """

    async def warm(self, spans: Sequence[Shared], reuse: Reuse, background: bool = False) -> None:
        """Returns once the spans are encoded: in the `background`, in a replica's idle time."""

    async def pin(self, owner: str, spans: Sequence[Shared], reuse: Reuse) -> None:
        """Makes these the spans that `owner` holds against eviction; none lifts its pin.

        Raises `RequestError`, and changes nothing, if the pins would exceed the budget.
        """

    async def pin_owners(self) -> set[str]:
        """Those whose pins the cluster holds now."""

    async def drop(self, span_ids: Sequence[str], tenant: str) -> None:
        """Removes the KV of spans or stored responses, and all downstream, from every tier.

        Requests reading it finish first. Raises `UnavailableError` if any holder missed it.
        """

    async def set_adapter(self, adapter: Lora, held: bool) -> None:
        """Has every replica read it, or free it. Raises `RequestError` if one can't use it."""

    def contents(self) -> list[TierContents]:
        """Every device and lower tier. It asks none of them, so it is quick."""

    def decisions(self) -> Mapping[str, int]:
        """How many requests this ingress has routed, by reason."""

    async def state(self) -> ClusterState: ...

    async def ready(self) -> bool:
        """Whether a request could be served now."""
