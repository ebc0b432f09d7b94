"""A copy of the registry's rows that is checked before each use, and outlasts an outage."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

from affix.actors.registry.interface import Declaration, DeclarationKey, Registry, RegistryError
from affix.cluster.backend import UnavailableError

READ_PATIENCE_SECONDS = 2.0
_ROWS_PER_READ = 256

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class RegistryMirror:
    def __init__(self, registry: Registry) -> None:
        self.characters: Counter[str] = Counter()
        """The size of each tenant's text."""
        self.released: set[tuple[str, str]] = set()
        """Each tenant and span id that a row used and none uses now, until its taker removes it."""
        self.tended: dict[DeclarationKey, Declaration] = {}
        """The rows that have a pin or an expiry."""
        self._registry = registry
        self._reachable = False
        self._revision: str | None = None
        self._rows: defaultdict[str, dict[DeclarationKey, Declaration]] = defaultdict(dict)
        self._versions: dict[DeclarationKey, str] = {}
        self._uses: Counter[tuple[str, str]] = Counter()
        self._changing = asyncio.Lock()
        # Its own threads, so that a hung registry can't use up the ones that tokenize.
        self._threads = ThreadPoolExecutor(8, "affix-registry")

    @property
    def loaded(self) -> bool:
        return self._revision is not None

    def count(self, tenant: str) -> int:
        return len(self._rows.get(tenant, ()))

    def get(self, key: DeclarationKey) -> Declaration | None:
        return self._rows.get(key.tenant, {}).get(key)

    def rows_of(self, tenant: str) -> list[Declaration]:
        return list(self._rows.get(tenant, {}).values())

    async def sync(self) -> None:
        """Takes in every write acknowledged so far, or raises `UnavailableError`."""
        if await self._call(self._registry.revision) != self._revision:
            async with self._changing:
                await self._catch_up()
        self._reachable = True

    async def read(self, enough: Callable[[], bool]) -> None:
        """Like `sync`, but in an outage the rows last seen will do, if they are `enough`.

        They then cost one short wait, and no more until a `sync` works again.
        """
        if self._reachable and enough():
            self._reachable = await self._synced_in_time()
        elif not enough():
            await self.sync()

    async def change(
        self, key: DeclarationKey, edit: Callable[[Declaration | None], Declaration | None]
    ) -> None:
        """Replaces a row with `edit` of its latest value."""
        async with self._changing:
            while True:
                before = self.get(key)
                after = edit(before)
                if after is before:
                    return
                written = await self._call(self._registry.write, key, after, self._revision or "")
                if written is not None:
                    self._set(key, after, written)
                    self._revision = written
                    return
                await self._catch_up()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _synced_in_time(self) -> bool:
        with suppress(UnavailableError, TimeoutError):
            async with asyncio.timeout(READ_PATIENCE_SECONDS):
                await self.sync()
                return True
        return False

    async def _catch_up(self) -> None:
        if await self._call(self._registry.revision) == self._revision:
            return
        revision, versions = await self._call(self._registry.versions)
        stale = [key for key, version in versions.items() if self._versions.get(key) != version]
        for start in range(0, len(stale), _ROWS_PER_READ):
            for row in await self._call(self._registry.read, stale[start : start + _ROWS_PER_READ]):
                self._set(row.key, row, versions[row.key])
        for key in self._versions.keys() - versions.keys():
            self._set(key, None, revision)
        self._revision = revision

    def _set(self, key: DeclarationKey, row: Declaration | None, version: str) -> None:
        if old := self._rows[key.tenant].pop(key, None):
            del self._versions[key]
            self.tended.pop(key, None)
            self.characters[key.tenant] -= old.characters
            for use in ((key.tenant, span_id) for span_id in old.span_ids):
                self._uses[use] -= 1
                if not self._uses[use]:
                    del self._uses[use]
                    self.released.add(use)
        if row:
            self._rows[key.tenant][key] = row
            self._versions[key] = version
            if row.pinned or row.expires is not None:
                self.tended[key] = row
            self.characters[key.tenant] += row.characters
            uses = [(key.tenant, span_id) for span_id in row.span_ids]
            self._uses.update(uses)
            self.released.difference_update(uses)

    async def _call(self, method: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._threads, method, *arguments)
        except RegistryError as error:
            self._reachable = False
            raise UnavailableError(f"the registry is unavailable: {error}") from error
