"""A copy of the registry's rows that is checked before each use, and outlasts an outage."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

from affix.actors.registry.interface import (
    Changes,
    Declaration,
    DeclarationKey,
    Registry,
    Release,
)
from affix.cluster.backend import UnavailableError
from affix.cluster.catalog.registry_threads import RegistryThreads
from affix.cluster.catalog.rows import TenantRows

READ_PATIENCE_SECONDS = 2.0
_ROWS_AT_ONCE = 256

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class RegistryMirror:
    def __init__(self, registry: Registry) -> None:
        self.released: set[Release] = set()
        """Those that a row used and none uses now, until their taker removes them."""
        self.owed: dict[Release, str] = {}
        """Those that the registry records until this ingress has dealt with them."""
        self.tended: dict[DeclarationKey, Declaration] = {}
        """The rows that have a pin or an expiry, or are to be warmed."""
        self.tried = asyncio.Event()
        """Set once the first `sync` has ended, however it did."""
        self._registry = registry
        self._reachable = False
        self._revision: str | None = None
        self._tenants = defaultdict[str, TenantRows](TenantRows)
        self._versions: dict[DeclarationKey, str] = {}
        self._changing = asyncio.Lock()
        self._threads = RegistryThreads(8, "registry")

    @property
    def loaded(self) -> bool:
        return self._revision is not None

    def of(self, tenant: str) -> TenantRows:
        return self._tenants[tenant]

    def get(self, key: DeclarationKey) -> Declaration | None:
        return self.of(key.tenant).get(key.kind, key.name)

    def release_unused(self, tenant: str, span_ids: Iterable[str]) -> None:
        self.released.update((tenant, id) for id in span_ids if not self.of(tenant).users(id))

    async def sync(self) -> None:
        """Takes in every write acknowledged so far, or raises `UnavailableError`."""
        try:
            if await self._call(self._registry.revision) != self._revision:
                async with self._changing:
                    await self._catch_up()
            self._reachable = True
        finally:
            self.tried.set()

    async def read(self, enough: Callable[[], bool]) -> None:
        """Like `sync`, but in an outage the rows last seen will do, if they are `enough`.

        They then cost one short wait, and no more until a `sync` works again.
        """
        if self._reachable and enough():
            self._reachable = await self._synced_in_time()
        elif not enough():
            await self.sync()

    async def change(self, edit: Callable[[], Changes]) -> None:
        """Writes what `edit` returns, and asks it again if another writer came first."""
        async with self._changing:
            while changes := edit():
                revision, released = self._revision or "", self._released_by(changes)
                written = await self._call(self._registry.write, changes, revision, released)
                if written is not None:
                    await self._set_all(changes, written)
                    self.owed |= dict.fromkeys(released, written)
                    self._revision = written
                    return
                await self._catch_up()

    async def adopt_releases(self) -> None:
        """Takes on those that any ingress has left undone, as by dying."""
        if owed := await self._call(self._registry.releases):
            await self.sync()  # A later write may use them again.
            self.owed |= owed
            for tenant, id in owed:
                self.release_unused(tenant, [id])

    async def settle(self, owed: Mapping[Release, str]) -> None:
        if owed:
            await self._call(self._registry.settle, owed)
            self.owed = dict(self.owed.items() - owed.items())

    def close(self) -> None:
        self._threads.close()

    async def _synced_in_time(self) -> bool:
        with suppress(UnavailableError, TimeoutError):
            async with asyncio.timeout(READ_PATIENCE_SECONDS):
                await self.sync()
                return True
        return False

    async def _catch_up(self) -> None:
        """Write by write where the journal has them, so that the cost goes by what changed."""
        latest = await self._call(self._registry.revision)
        while self._revision != latest:
            known = self._revision
            if not known or not (written := await self._call(self._registry.written_after, known)):
                return await self._compare_all()
            await self._fetch(dict.fromkeys(written.keys, written.revision))
            self._revision = written.revision

    async def _compare_all(self) -> None:
        revision, versions = await self._call(self._registry.versions)
        await self._fetch({k: v for k, v in versions.items() if self._versions.get(k) != v})
        await self._set_all(dict.fromkeys(self._versions.keys() - versions.keys()), revision)
        self._revision = revision

    async def _fetch(self, versions: Mapping[DeclarationKey, str]) -> None:
        keys = list(versions)
        for start in range(0, len(keys), _ROWS_AT_ONCE):
            some = keys[start : start + _ROWS_AT_ONCE]
            found = {row.key: row for row in await self._call(self._registry.read, some)}
            for key in some:
                self._set(key, found.get(key), versions[key])

    def _released_by(self, changes: Changes) -> list[Release]:
        """Other rows may still use some of them."""
        before = {(row.tenant, id) for row in map(self.get, changes) if row for id in row.span_ids}
        return [
            *before - {(row.tenant, id) for row in changes.values() if row for id in row.span_ids}
        ]

    async def _set_all(self, changes: Changes, version: str) -> None:
        for done, (key, row) in enumerate(changes.items(), 1):
            self._set(key, row, version)
            if done % _ROWS_AT_ONCE == 0:
                await asyncio.sleep(0)  # Streams go on during a large batch.

    def _set(self, key: DeclarationKey, row: Declaration | None, version: str) -> None:
        rows = self.of(key.tenant)
        if old := self.get(key):
            del self._versions[key]
            self.tended.pop(key, None)
            self.released.update((key.tenant, span_id) for span_id in rows.remove(old))
        if row:
            rows.add(row)
            self._versions[key] = version
            if row.pinned or row.warm or row.expires is not None:
                self.tended[key] = row
            self.released.difference_update((key.tenant, span_id) for span_id in row.span_ids)

    async def _call(self, method: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        try:
            return await self._threads.call(method, *arguments)
        except UnavailableError:
            self._reachable = False
            raise
