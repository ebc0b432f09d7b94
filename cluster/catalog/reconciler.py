"""Makes the cluster's pins and KV match the registry: in each write, and again after a failure."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, KeysView, Sequence, Set
from contextlib import asynccontextmanager, suppress
from itertools import islice
from typing import NamedTuple
from weakref import WeakValueDictionary

from affix.actors.registry.interface import Changes, Declaration, DeclarationKey
from affix.cluster.catalog.registry_mirror import RegistryMirror
from affix.cluster.catalog.rows import alive
from affix.cluster.catalog.write_options import UNCONDITIONAL, Precondition
from affix.cluster.routing.interface import Backend, OverloadedError, UnavailableError
from affix.engine.requests.layout import Shared
from affix.engine.requests.request import Reuse

log = logging.getLogger(__name__)

DELETIONS_AT_ONCE = 10_000
"""Redis answers nobody else during a write."""


SpansOf = Callable[[Declaration], Awaitable[Sequence[Shared]]]


class Reconciler:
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
            with suppress(UnavailableError, OverloadedError):  # The periodic tasks try again.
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
        failure = None
        for tenant in {tenant for tenant, _ in released}:
            if ids := sorted(id for owner, id in released if owner == tenant):
                try:
                    await self._backend.drop(ids, tenant)
                    released.difference_update((tenant, id) for id in ids)
                except UnavailableError as error:  # Other holders can still drop the next tenant's.
                    failure = error
        if failure:
            raise failure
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


PinTargets = frozenset[object]
"""One life of each host tier or, where there is none, of each replica."""


class _Applied(NamedTuple):
    salts: tuple[str, ...]
    content: tuple[str | None, ...] | None = None
    """None while a change is under way, and after one that was cut short."""
    holders: PinTargets = frozenset()
    holding: bool = False
    """False too for a pin that was refused, or that has no spans."""

    @classmethod
    def of(cls, row: Declaration, holders: PinTargets) -> "_Applied":
        return cls(row.pinned_salts, (row.text, row.lead_in, row.edition), holders)


def owner_of(key: DeclarationKey, salt: str) -> str:
    """The name under which the cluster holds a row's pin."""
    return json.dumps([*key, salt])


def owned_by(owner: str) -> tuple[DeclarationKey, str]:
    *key, salt = json.loads(owner)
    return DeclarationKey(*key), salt


class PinKeeper:
    """Remembers where pins were applied, since a restart there forgets them.

    Callers make one change to a row at a time.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._applied: dict[DeclarationKey, _Applied] = {}

    def keys(self) -> KeysView[DeclarationKey]:
        return self._applied.keys()

    async def holders(self) -> PinTargets:
        state = await self._backend.state()
        hosts: PinTargets = frozenset(tier.epoch for tier in state.tiers if tier.tier == "host")
        return hosts or frozenset((replica.id, replica.pid) for replica in state.replicas)

    def settled(self, key: DeclarationKey, row: Declaration | None, holders: PinTargets) -> bool:
        applied = self._applied.get(key)
        wanted = _Applied.of(row, holders) if row and row.pinned else None
        return (applied and applied._replace(holding=False)) == wanted

    def doubt_all_but(self, owners: Set[str]) -> None:
        """Given those that the cluster has. An ingress may have lifted a pin, and then died."""
        for key, applied in self._applied.items():
            if applied.holding and any(owner_of(key, s) not in owners for s in applied.salts):
                self._applied[key] = _Applied(applied.salts)

    def inherit(self, row: Declaration) -> None:
        """Another ingress, or an earlier life of this one, may have applied the row's pins."""
        known = self._applied[row.key].salts if row.key in self._applied else ()
        if not set(known).issuperset(row.pinned_salts):
            self._applied[row.key] = _Applied(tuple(dict.fromkeys(known + row.pinned_salts)))

    def forget_all(self) -> None:
        self._applied.clear()

    async def hold(self, row: Declaration, spans: Sequence[Shared]) -> None:
        """Pins and encodes the spans under each of the row's salts, and lifts its other pins."""
        if not row.pinned:
            return await self.lift(row.key)
        holders = await self.holders()
        await self._pin(row.key, row.pinned_salts, spans)
        # A collection has a warmer of its own.
        for salt in row.pinned_salts if spans and row.kind != "collection" else ():
            await self._backend.warm(spans, Reuse(salt=salt, tenant=row.tenant, as_of=time.time()))
        self._applied[row.key] = _Applied.of(row, holders)._replace(holding=bool(spans))

    async def give_up(self, row: Declaration) -> None:
        """Counts a pin that was refused as settled, until the row or the holders change."""
        self._applied[row.key] = _Applied.of(row, await self.holders())

    async def lift(self, key: DeclarationKey) -> None:
        if key in self._applied:
            await self._pin(key, (), ())
            del self._applied[key]

    async def _pin(
        self, key: DeclarationKey, salts: tuple[str, ...], spans: Sequence[Shared]
    ) -> None:
        earlier = self._applied[key].salts if key in self._applied else ()
        touched = self._applied[key] = _Applied(tuple(dict.fromkeys(earlier + salts)))
        for salt in touched.salts:
            owner, reuse = owner_of(key, salt), Reuse(salt=salt, tenant=key.tenant)
            await self._backend.pin(owner, spans if salt in salts else (), reuse)
