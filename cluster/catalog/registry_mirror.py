"""An ingress's way to the registry: a copy of its rows, and a fair share of its space."""

import asyncio
import logging
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from affix.actors.registry.interface import (
    Changes,
    Declaration,
    DeclarationKey,
    Registry,
    RegistryError,
    Release,
    Space,
    StoredResponse,
)
from affix.cluster.catalog.rows import TenantRows, usage
from affix.cluster.routing.interface import UnavailableError
from affix.engine.errors import RequestError
from affix.utils.sizes import format_size

log = logging.getLogger(__name__)

MAX_ROWS_PER_TENANT = 100_000
MAX_DOCUMENTS_PER_TENANT = 1_000_000
MAX_CHARACTERS_PER_TENANT = 1 << 30
READ_PATIENCE_SECONDS = 2.0
OUTAGE_PATIENCE_SECONDS = 0.05
_ROWS_AT_ONCE = 256
_NO_BUDGET = 1 << 60

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class RegistryThreads:
    """Each user has its own, so that a hung registry can't use up the threads that tokenize."""

    def __init__(self, count: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(count, f"affix-{name}")

    async def call(self, method: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._threads, method, *arguments)
        except RegistryError as error:
            raise UnavailableError(f"the registry is unavailable: {error}") from error

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


class Storage:
    """Keeps responses in whatever space the rows leave. Methods raise `UnavailableError`."""

    def __init__(self, registry: Registry) -> None:
        self.space = Space(0, 0)
        """As of the last `tidy`, like `full`."""
        self.full = False
        """Whether it would be nearly so without any responses."""
        self._registry = registry
        self._threads = RegistryThreads(4, "storage")
        self._call = self._threads.call

    async def keep(
        self, tenant: str, response: StoredResponse, needs: Sequence[str], ttl: float, budget: int
    ) -> bool:
        """Those that it `needs`, latest first, each outlast the one before, so none goes first."""
        now = time.time()
        expiries = {id: now + ttl + n * 1e-5 for n, id in enumerate([response.id, *needs])}
        return await self.make_room(sum(map(len, response))) and await self._call(
            self._registry.keep_response, tenant, response, expiries, budget
        )

    async def find(self, tenant: str, id: str, earlier: bool = False) -> list[StoredResponse]:
        return await self._call(self._registry.responses, tenant, id, earlier)

    async def forget(self, tenant: str, id: str) -> list[Release]:
        """Releases it and the responses that went on from it, whose KV holds its text too."""
        followers, ids = defaultdict[str, list[str]](list), [id]
        for later, previous in (await self._call(self._registry.response_links, tenant)).items():
            followers[previous].append(later)
        for each in ids:
            ids += followers[each]
        released = [(tenant, each) for each in ids]
        await self._call(self._registry.forget_response, tenant, id, released)
        return released

    async def make_room(self, size: int, spare: int = 0) -> bool:
        """Whether it fits with `spare` bytes over. The tenants with the most responses give way."""
        if (await self._call(self._registry.space)).free >= size + spare:
            return True
        free, held = await self._measure()
        if (room := free + sum(held) - size) < spare:
            return False
        if free < size:
            budgets = range(max(held))
            budget = bisect_right(budgets, room, key=lambda most: sum(min(h, most) for h in held))
            await self._call(self._registry.trim_responses, budget - 1)
        return True

    async def tidy(self) -> None:
        """Drops the responses that have expired, and sees how full the registry is."""
        await self._measure()

    async def scrub(self, now: bool = False) -> None:
        await self._call(self._registry.scrub, now)

    def close(self) -> None:
        self._threads.close()

    async def _measure(self) -> tuple[int, list[int]]:
        held = await self._call(self._registry.trim_responses, _NO_BUDGET)
        space = self.space = await self._call(self._registry.space)
        was_full, self.full = self.full, space.free + sum(held) < space.capacity // 20
        if self.full != was_full:
            state = "is full" if self.full else "has room again"
            log.warning("the registry %s: %s of %s are used", state, *map(format_size, space))
        return space.free, held


class RegistryMirror:
    """The rows, checked before each use. They outlast an outage."""

    def __init__(self, registry: Registry) -> None:
        self.storage = Storage(registry)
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

    def tenants(self) -> list[TenantRows]:
        return [*self._tenants.values()]

    def of(self, tenant: str) -> TenantRows:
        return self._tenants[tenant]

    def get(self, key: DeclarationKey) -> Declaration | None:
        return self.of(key.tenant).get(key.kind, key.name)

    def release_unused(self, tenant: str, span_ids: Iterable[str]) -> None:
        self.released.update((tenant, id) for id in span_ids if not self.of(tenant).users(id))

    async def sync(self, patience: float | None = None) -> None:
        """Takes in every write acknowledged so far, or raises `UnavailableError`.

        `patience` is for the registry's first answer. One that has answered is waited for.
        """
        try:
            async with asyncio.timeout(patience):
                latest = await self._call(self._registry.revision)
            self._reachable = True
            if latest != self._revision:
                async with self._changing:
                    if latest != self._revision and (self._reachable or patience is None):
                        await self._catch_up()
        finally:
            self.tried.set()

    async def refresh(self) -> bool:
        """Whether a `sync` worked. In an outage the rows last seen will do, after a short wait."""
        try:
            await self.sync(READ_PATIENCE_SECONDS if self._reachable else OUTAGE_PATIENCE_SECONDS)
        except (UnavailableError, TimeoutError):
            self._reachable = False
        return self._reachable

    async def check_room(self, changes: Changes) -> None:
        """A tenant may fill no more than it leaves free, so there is always room for another."""
        tenant = next(iter(changes)).tenant
        rows, growth = self.of(tenant), Counter[str]()
        for key, new in changes.items():
            growth.update(usage(new))
            growth.subtract(usage(self.get(key)))
        limits = {
            "schemas, spans and collections": MAX_ROWS_PER_TENANT,
            "documents": MAX_DOCUMENTS_PER_TENANT,
            "characters": MAX_CHARACTERS_PER_TENANT,
        }
        for what, limit in limits.items():
            if growth[what] > 0 and rows.usage[what] + growth[what] > limit:
                raise RequestError(f"a tenant may declare {limit:,} {what}: delete some first")
        share = rows.usage["bytes"] + growth["bytes"]
        if growth["bytes"] > 0 and not await self.storage.make_room(growth["bytes"], share):
            log.warning("the registry is full for tenant %r, at %s", tenant, format_size(share))
            raise RequestError(
                f"the registry is full for this tenant, whose text would take {format_size(share)}"
                ": a tenant may use no more than it leaves free, so delete some first"
            )

    async def change(self, edit: Callable[[], Changes]) -> None:
        """Writes what `edit` returns, and asks it again if another writer came first."""
        async with self._changing:
            while changes := edit():
                await self.check_room(changes)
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
        self.storage.close()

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
