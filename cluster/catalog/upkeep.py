"""What any write does besides storing rows: limits, pins, and freeing KV."""

import asyncio
import enum
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import islice
from weakref import WeakValueDictionary

from affix.actors.registry.interface import Changes, Declaration, DeclarationKey
from affix.cluster.backend import Backend, OverloadedError, UnavailableError
from affix.cluster.catalog.pin_keeper import PinKeeper, owned_by, owner_of
from affix.cluster.catalog.preconditions import UNCONDITIONAL, Precondition
from affix.cluster.catalog.registry_mirror import RegistryMirror
from affix.cluster.catalog.rows import alive
from affix.engine.errors import RequestError
from affix.engine.requests.layout import Shared
from affix.engine.requests.request import Reuse

log = logging.getLogger(__name__)

DELETIONS_AT_ONCE = 10_000
"""Redis answers nobody else during a write."""


class Unchanged(enum.Enum):
    UNCHANGED = enum.auto()


UNCHANGED = Unchanged.UNCHANGED

Ttl = float | Unchanged | None
SpansOf = Callable[[Declaration], Awaitable[Sequence[Shared]]]


class Upkeep:
    def __init__(self, rows: RegistryMirror, backend: Backend, spans_of: SpansOf) -> None:
        self._rows = rows
        self._backend = backend
        self._spans_of = spans_of
        self._pins = PinKeeper(backend)
        self._strays: set[str] = set()
        self._locks: WeakValueDictionary[DeclarationKey, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def writing(self, key: DeclarationKey) -> AsyncIterator[None]:
        """One at a time for each row, with the rows up to date. Then frees what was let go."""
        async with self._lock(key):
            await self._rows.sync()
            if row := self._rows.get(key):
                self._pins.inherit(row)
            yield
            with suppress(UnavailableError, OverloadedError):  # The chores try again.
                if self._rows.get(key) is None:
                    await self._pins.lift(key)
                await self.drop_released()

    @asynccontextmanager
    async def pinning(self, row: Declaration, spans: Sequence[Shared]) -> AsyncIterator[None]:
        """Applies the row's pins before it is written, so that a refusal leaves nothing."""
        try:
            await self._pins.hold(row, spans)
            yield
        except Exception:
            with suppress(UnavailableError, OverloadedError):
                await self._restore_pin(row.key)
            raise

    async def remove(
        self, key: DeclarationKey, *, only_if_expired: bool, only_if: Precondition = UNCONDITIONAL
    ) -> None:
        """A collection's documents go first, so that a crash leaves none without it."""

        def next_deletions() -> Changes:
            row = self._rows.get(key)
            if row is None or (only_if_expired and alive(row)):
                return {}
            only_if.check(key, row)
            documents = self._rows.of(key.tenant).shelf("document", key.name).rows.values()
            some = islice(documents, DELETIONS_AT_ONCE * (key.kind == "collection"))
            return {document.key: None for document in some} or {key: None}

        while next_deletions():
            await self._rows.change(next_deletions)

    async def restore_pins(self) -> None:
        """Makes the cluster's pins those of the registry, again if either has changed."""
        keys = {key for key, row in self._rows.tended.items() if row.pinned} | self._pins.keys()
        if not keys or not await self._backend.ready():
            return
        holders = await self._pins.holders()
        for key in keys:
            async with self._lock(key):
                if not self._pins.settled(key, self._rows.get(key), holders):
                    await self._restore_pin(key)

    async def audit_pins(self) -> None:
        """Holds the cluster's pins against the rows, for an ingress may die in mid-write.

        A write pins before it stores its row, so a stray pin is lifted only at the second call.
        """
        owners = await self._backend.pin_owners()
        self._pins.doubt_all_but(owners)
        await self._rows.sync()
        rows = self._rows.tended.values()
        strays = owners - {owner_of(row.key, salt) for row in rows for salt in row.pinned_salts}
        for owner in strays & self._strays:
            key, salt = owned_by(owner)
            async with self._lock(key):
                if not ((row := self._rows.get(key)) and salt in row.pinned_salts):
                    await self._backend.pin(owner, (), Reuse(salt=salt, tenant=key.tenant))
        self._strays = strays

    async def drop_released(self) -> None:
        released, owed = self._rows.released, self._rows.owed.copy()
        for tenant in {tenant for tenant, _ in released}:
            if ids := sorted(id for owner, id in released if owner == tenant):
                await self._backend.drop(ids, tenant)
                released.difference_update((tenant, id) for id in ids)
        await self._rows.settle(owed)

    def stand_by(self) -> None:
        """Forgets what only the reconciler acts on, unless a write is under way."""
        if not self._locks:
            self._pins.forget_all()
            self._rows.released.clear()
            self._rows.owed.clear()
            self._strays.clear()

    async def _restore_pin(self, key: DeclarationKey) -> None:
        row = self._rows.get(key)
        if row is None or not row.pinned:
            return await self._pins.lift(key)
        try:
            await self._pins.hold(row, await self._spans_of(row))
        except ValueError as error:  # As after a restart with a smaller budget.
            log.warning("can't restore the pin of %s %r: %s", key.kind, key.name, error)
            await self._pins.give_up(row)

    def _lock(self, key: DeclarationKey) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())


def check_ttl(ttl: Ttl) -> None:
    if ttl is not None and ttl is not UNCHANGED and not 0 < ttl < math.inf:
        raise RequestError(f"ttl must be a positive number of seconds, not {ttl}")


def expiry(ttl: Ttl, row: Declaration) -> float | None:
    if ttl is UNCHANGED:
        return row.expires
    return None if ttl is None else time.time() + ttl
