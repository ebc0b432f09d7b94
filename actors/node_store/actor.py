"""The actor that owns one node's host and disk tiers, so that they outlive its replicas."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, cast

import ray
from ray.exceptions import RayError

from affix.kvstore.entries import DEFAULT_KV_TTL, CacheEntry
from affix.kvstore.status import StoreError, TierName, TierState
from affix.kvstore.tiers.block import Block
from affix.kvstore.tiers.files import Stored
from affix.kvstore.tiers.store import LocalStore, Memory
from affix.policies import DEFAULT_EVICTION
from affix.utils.sizes import format_size

log = logging.getLogger(__name__)

# Past 80%, Ray spills objects to disk by itself; and reads and writes under way need room too.
PLASMA_SHARE = 0.7
POLL_SECONDS = 5.0
_GATHER_SECONDS = 0.1
_LEAST_SHARED_BYTES = 256 << 10
_JOURNAL_LENGTH = 1 << 16


@dataclass(frozen=True, slots=True)
class StoreSettings:
    scope: str
    """The Ray namespace of one application's stores."""
    host_bytes: int
    disk_bytes: int
    folder: Path
    eviction: str = DEFAULT_EVICTION
    kv_ttl: float = DEFAULT_KV_TTL
    idle_seconds: float = 120.0
    """A store with no replica on its node for this long exits, so that the node can be let go."""


class Mark(NamedTuple):
    """A moment in a store's history."""

    epoch: str
    changes: int


Change = tuple[TierName, bytes, Stored | None]
"""A tier, a key, and the block that now holds it there, if any."""


@dataclass(frozen=True, slots=True)
class News:
    """How a store's keys have changed since a mark."""

    mark: Mark
    afresh: bool
    """The changes start from empty tiers."""
    changes: list[Change]
    capacities: dict[TierName, int] = field(default_factory=dict)
    folder: Path | None = None


class Plasma(Memory):
    """Keeps blocks in Ray's shared memory. An object lives as long as the process that put it.

    A small block stays in this process, since sending it takes less than making an object does.
    """

    def keep(self, block: Block) -> object:
        if block.size < _LEAST_SHARED_BYTES:  # A copy, or it would keep its whole batch alive.
            return Block.of_bytes(block.item, block.shape, block.bytes().copy(), block.pages)
        try:
            return ray.put(block)
        except RayError as error:
            raise StoreError(f"Ray's object store refused a block: {error}") from error

    def open(self, handle: object) -> Block | None:
        if isinstance(handle, Block):
            return handle
        try:
            return cast(Block, ray.get(cast(Any, handle), timeout=POLL_SECONDS))
        except RayError:
            return None


class NodeStore:
    def __init__(self, settings: StoreSettings) -> None:
        context = ray.get_runtime_context()
        self._actor = context.current_actor
        self._loop = asyncio.get_event_loop()
        self._changed = asyncio.Event()
        self._quiet = asyncio.Event()
        self._quiet.set()
        self._journal: deque[Change] = deque(maxlen=_JOURNAL_LENGTH)
        self._changes = 0
        self._last_used = time.monotonic()
        self._started = False
        self._store = LocalStore(
            _host_budget(settings.host_bytes, context.get_node_id()),
            settings.disk_bytes,
            settings.folder,
            settings.eviction,
            kv_ttl=settings.kv_ttl,
            node=context.get_node_id(),
            memory=Plasma(),
            listener=self._note_from_thread,
        )
        self._started = True
        if context.was_current_actor_reconstructed:
            self._store.host.errors += 1  # Its objects were lost.
        self._reaper = self._loop.create_task(self._exit_when_idle(settings.idle_seconds))

    async def news(self, since: Mark | None, resident: bool) -> News:
        """Waits a while for a change. `resident` callers are this node's replicas."""
        if resident:
            self._last_used = time.monotonic()
        if since == self._mark():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), POLL_SECONDS)
        with suppress(TimeoutError):  # A batch is told of at its end, in one call.
            await asyncio.wait_for(self._quiet.wait(), _GATHER_SECONDS)
        store, mark = self._store, self._mark()
        if since and since.epoch == mark.epoch:
            missed = mark.changes - since.changes
            if missed <= len(self._journal):
                return News(mark, False, [*islice(reversed(self._journal), missed)][::-1])
        # May be ahead of the mark, which is harmless: a change can be applied twice.
        held: list[Change] = [
            (name, key, each.stored)
            for name, tier in store.tiers.items()
            for key, each in tier.held.copy().items()
        ]
        return News(mark, True, held, store.capacities, store.folder.path if store.folder else None)

    async def references(self, keys: Sequence[bytes]) -> list[object]:
        """Plasma references, which any node can read; small blocks; None for keys not held."""
        return self._store.handles(keys)

    async def read_files(self, keys: Sequence[bytes]) -> list[Block | None]:
        """For other nodes. This one's replicas map the files themselves."""
        return await asyncio.to_thread(self._store.read_files, keys, mapped=False)

    async def stalled(self, keys: Sequence[bytes]) -> Mark:
        """A replica's read of these files didn't return."""
        if self._store.folder:
            self._store.folder.deadline.stalled()
        return await self.record("disk", dict.fromkeys(keys, False))

    async def record(self, tier: TierName, outcomes: Mapping[bytes, bool]) -> Mark:
        await asyncio.to_thread(self._store.record, tier, outcomes)
        return self._mark()

    async def put(self, blocks: Sequence[Block]) -> Mark:
        self._quiet.clear()
        try:
            await asyncio.to_thread(self._store.put, blocks)
        finally:
            self._quiet.set()
        return self._mark()

    async def drop(self, ids: Sequence[str], tenant: str) -> Mark:
        await asyncio.to_thread(self._store.drop, ids, tenant)
        return self._mark()

    async def unaudited(self) -> dict[str, set[str]]:
        return await asyncio.to_thread(self._store.unaudited)

    async def audit(self, tenant: str, asked: set[str], declared: set[str]) -> None:
        await asyncio.to_thread(self._store.audit, tenant, asked, declared)

    async def pin(self, owner: str, items: Sequence[CacheEntry], bytes_per_token: int) -> None:
        self._store.pin(owner, items, bytes_per_token)

    async def pin_owners(self) -> set[str]:
        return self._store.pin_owners()

    async def state(self) -> list[TierState]:
        return self._store.state()

    async def close(self) -> None:
        await asyncio.to_thread(self._store.close)

    def _mark(self) -> Mark:
        return Mark(self._store.epoch, self._changes)

    def _note_from_thread(self, tier: TierName, key: bytes, held: bool) -> None:
        if self._started:  # A watcher's first news has whatever was found on the disk.
            stored = self._store.tiers[tier].held[key].stored if held else None
            self._loop.call_soon_threadsafe(self._note, (tier, key, stored))

    def _note(self, change: Change) -> None:
        self._journal.append(change)
        self._changes += 1
        self._changed.set()
        self._changed = asyncio.Event()

    async def _exit_when_idle(self, idle_seconds: float) -> None:
        while (left := self._last_used + idle_seconds - time.monotonic()) > 0:
            await asyncio.sleep(left)
        await self.close()
        ray.kill(self._actor)


def _host_budget(wanted: int, node_id: str) -> int:
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    node = next(node for node in nodes if node["NodeID"] == node_id)
    room = int(PLASMA_SHARE * node["Resources"].get("object_store_memory", 0))
    if wanted > room:
        log.warning(
            "the host cache is %s, not %s: raise this node's object store memory",
            format_size(room),
            format_size(wanted),
        )
    return min(wanted, room)
