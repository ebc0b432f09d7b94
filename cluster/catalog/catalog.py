"""Each tenant's schemas and declared spans, and what declaring them does to the cache."""

import asyncio
import builtins
import enum
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from weakref import WeakValueDictionary

from cachetools import LRUCache

from affix.actors.registry.interface import Declaration, DeclarationKey, Kind, Registry
from affix.cluster.backend import Backend, OverloadedError, UnavailableError
from affix.cluster.catalog.pin_keeper import PinKeeper
from affix.cluster.catalog.registry_mirror import RegistryMirror
from affix.engine.errors import RequestError
from affix.engine.requests.layout import Shared
from affix.engine.requests.request import Reuse
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.parts import Part, span_id
from affix.pml import Schema, decode, parse_schema

log = logging.getLogger(__name__)

MAX_ROWS_PER_TENANT = 100_000
MAX_CHARACTERS_PER_TENANT = 1 << 30
_LONGEST_NAME = 128
_PARSED_SCHEMAS = 1024


class NotFoundError(LookupError):
    """The tenant has no such schema or span."""


class Unchanged(enum.Enum):
    UNCHANGED = enum.auto()


UNCHANGED = Unchanged.UNCHANGED


class Catalog:
    """A read sees every acknowledged write; while the registry is down, the rows last seen.

    In writes, `pin` True pins the KV under `salt`, False lifts all pins and None leaves them.
    A write that raises has changed nothing, unless the registry failed while answering it.
    """

    def __init__(
        self, registry: Registry, backend: Backend, prompts: PromptBuilder, *, interval: float = 1.0
    ) -> None:
        self._rows = RegistryMirror(registry)
        self._backend = backend
        self._prompts = prompts
        self._interval = interval
        self._parsed: LRUCache[DeclarationKey, tuple[str, Schema]] = LRUCache(_PARSED_SCHEMAS)
        self._locks: WeakValueDictionary[DeclarationKey, asyncio.Lock] = WeakValueDictionary()
        self._pins = PinKeeper(backend)
        self._chores: builtins.list[asyncio.Task[None]] = []

    def start(self) -> None:
        """Begins expiring rows and restoring pins in the background."""
        if not self._chores:
            chores = (self.expire, self.restore_pins)
            self._chores = [asyncio.create_task(self._repeat(chore)) for chore in chores]

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        self._rows.close()

    async def schema(self, tenant: str, name: str) -> Schema:
        return await self._parse(await self.get(tenant, "schema", name))

    async def span_parts(self, tenant: str, ids: Iterable[str]) -> dict[str, Part]:
        rows = await self._find([DeclarationKey(tenant, "span", id) for id in ids])
        return {row.name: Part(row.text, True, row.lead_in) for row in rows}

    async def get(self, tenant: str, kind: Kind, name: str) -> Declaration:
        return (await self._find([DeclarationKey(tenant, kind, name)]))[0]

    async def list(self, tenant: str, kind: Kind) -> builtins.list[Declaration]:
        self.start()
        await self._rows.read(enough=lambda: self._rows.loaded)
        rows = (row for row in self._rows.rows_of(tenant) if row.kind == kind and _alive(row))
        return sorted(rows, key=lambda row: row.name)

    async def put_schema(
        self,
        tenant: str,
        name: str,
        source: str | bytes,
        *,
        ttl: float | None = None,
        pin: bool | None = None,
        warm: bool = False,
        salt: str = "",
    ) -> Declaration:
        text = await asyncio.to_thread(decode, source) if isinstance(source, bytes) else source
        row = Declaration(tenant, "schema", name, text, created=time.time())
        return await self._save(row.key, lambda _: row, ttl, pin, warm, salt)

    async def put_span(
        self,
        tenant: str,
        text: str,
        *,
        lead_in: str | None = None,
        ttl: float | None = None,
        pin: bool | None = None,
        warm: bool = False,
        salt: str = "",
    ) -> Declaration:
        """A span that is declared again keeps its lead-in, unless another is given."""

        def make(old: Declaration | None) -> Declaration:
            return (old or row) if lead_in is None else replace(old or row, lead_in=lead_in)

        if lead_in is not None:
            await asyncio.to_thread(self._prompts.framings.get, None, lead_in)
        row = Declaration(tenant, "span", span_id(text), text, created=time.time())
        return await self._save(row.key, make, ttl, pin, warm, salt)

    async def update(
        self,
        tenant: str,
        kind: Kind,
        name: str,
        *,
        ttl: float | Unchanged | None = UNCHANGED,
        pin: bool | None = None,
        warm: bool = False,
        salt: str = "",
    ) -> Declaration:
        key = DeclarationKey(tenant, kind, name)
        return await self._save(key, lambda old: _required(key, old), ttl, pin, warm, salt)

    async def delete(self, tenant: str, kind: Kind, name: str) -> None:
        def remove(old: Declaration | None) -> None:
            _required(key, old)

        key = DeclarationKey(tenant, kind, name)
        self.start()
        async with self._lock(key):
            await self._rows.sync()
            await self._rows.change(key, remove)
            await self._release(key)

    async def expire(self) -> None:
        """Deletes the rows whose time is up, and finishes drops that failed."""
        await self._rows.sync()
        for key in [key for key, row in self._rows.tended.items() if not _alive(row)]:
            async with self._lock(key):
                await self._rows.change(key, _alive)
                await self._release(key)
        await self._drop_released()

    async def restore_pins(self) -> None:
        """Makes the cluster's pins those of the registry, again if their holders have changed."""
        keys = {key for key, row in self._rows.tended.items() if row.pinned} | self._pins.keys()
        if not keys or not await self._backend.ready():
            return
        holders = await self._pins.holders()
        for key in keys:
            async with self._lock(key):
                row = self._rows.get(key)
                if not self._pins.settled(key, row, holders):
                    await self._restore_pin(key, row)

    async def _find(self, keys: Sequence[DeclarationKey]) -> builtins.list[Declaration]:
        self.start()
        if keys:
            await self._rows.read(enough=lambda: all(map(self._rows.get, keys)))
        return [_required(key, self._rows.get(key)) for key in keys]

    async def _save(
        self,
        key: DeclarationKey,
        make: Callable[[Declaration | None], Declaration],
        ttl: float | Unchanged | None,
        pin: bool | None,
        warm: bool,
        salt: str,
    ) -> Declaration:
        def replace_row(latest: Declaration | None) -> Declaration:
            make(_alive(latest))  # An update must not bring back what another ingress deleted.
            return row

        if ttl is not None and ttl is not UNCHANGED and not 0 < ttl < math.inf:
            raise RequestError(f"ttl must be a positive number of seconds, not {ttl}")
        self.start()
        async with self._lock(key):
            await self._rows.sync()
            old = _alive(self._rows.get(key))
            row = replace(make(old), pinned_salts=_pinned_salts(old, pin, salt))
            self._check_room(row)
            spans = await self._spans(row)
            ids = tuple(dict.fromkeys(span.span_id for span in spans))
            row = replace(row, span_ids=ids, tokens=sum(map(len, spans)))
            try:
                # Before the write, so that a refusal leaves nothing declared.
                await self._pins.hold(row, spans)
                if warm and spans and salt not in row.pinned_salts:
                    await self._backend.warm(spans, Reuse(salt=salt, tenant=key.tenant))
                if ttl is not UNCHANGED:
                    row = replace(row, expires=None if ttl is None else time.time() + ttl)
                await self._rows.change(key, replace_row)
            except Exception:
                with suppress(UnavailableError, OverloadedError):
                    await self._restore_pin(key, old)
                raise
            await self._release(key)
        return row

    def _check_room(self, row: Declaration) -> None:
        old = self._rows.get(row.key)
        characters = (
            self._rows.characters[row.tenant] + row.characters - (old.characters if old else 0)
        )
        rows = self._rows.count(row.tenant) + (old is None)
        if characters > MAX_CHARACTERS_PER_TENANT or rows > MAX_ROWS_PER_TENANT:
            raise RequestError(
                f"a tenant may declare {MAX_ROWS_PER_TENANT:,} schemas and spans, of "
                f"{MAX_CHARACTERS_PER_TENANT:,} characters in all: delete some first"
            )

    async def _parse(self, row: Declaration) -> Schema:
        known = self._parsed.get(row.key)
        if known is None or known[0] != row.text:
            known = row.text, await asyncio.to_thread(parse_schema, row.text, row.name)
            self._parsed[row.key] = known
        return known[1]

    async def _spans(self, row: Declaration) -> builtins.list[Shared]:
        if row.kind == "schema":
            return await asyncio.to_thread(self._prompts.schema_spans, await self._parse(row))
        # The row may have been declared while another model was served.
        lead_in = None if self._prompts.spec.diffusion else row.lead_in
        span = await asyncio.to_thread(self._prompts.span, row.text, lead_in=lead_in)
        limit = self._backend.info.max_model_len
        if span and len(span) > limit:
            raise RequestError(f"the span has {len(span)} tokens, and the context holds {limit}")
        return [span] if span else []

    async def _restore_pin(self, key: DeclarationKey, row: Declaration | None) -> None:
        if row is None or not row.pinned:
            return await self._pins.lift(key)
        try:
            await self._pins.hold(row, await self._spans(row))
        except ValueError as error:  # As after a restart with a smaller budget.
            log.warning("can't restore the pin of %s %r: %s", key.kind, key.name, error)
            await self._pins.give_up(row)

    async def _release(self, key: DeclarationKey) -> None:
        """Frees what a row held before it was replaced or deleted. Failures are retried later."""
        with suppress(UnavailableError, OverloadedError):
            if self._rows.get(key) is None:
                self._parsed.pop(key, None)
                await self._pins.lift(key)
            await self._drop_released()

    async def _drop_released(self) -> None:
        released = self._rows.released
        for tenant in {tenant for tenant, _ in released}:
            if ids := sorted(id for owner, id in released if owner == tenant):
                await self._backend.drop(ids, tenant)
                released.difference_update((tenant, id) for id in ids)

    def _lock(self, key: DeclarationKey) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    async def _repeat(self, chore: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await chore()
            except (UnavailableError, OverloadedError) as error:
                log.debug("%s must wait: %s", chore.__name__, error)
            except Exception:
                log.exception("%s failed", chore.__name__)
            await asyncio.sleep(self._interval)


def _alive(row: Declaration | None) -> Declaration | None:
    return row if row and (row.expires is None or row.expires > time.time()) else None


def _required(key: DeclarationKey, row: Declaration | None) -> Declaration:
    if found := _alive(row):
        return found
    raise NotFoundError(f"there is no {key.kind} {key.name[:_LONGEST_NAME]!r}")


def _pinned_salts(old: Declaration | None, pin: bool | None, salt: str) -> tuple[str, ...]:
    held = old.pinned_salts if old else ()
    if pin is None:
        return held
    return tuple(dict.fromkeys((*held, salt))) if pin else ()
