"""Each tenant's schemas, spans and collections, and what declaring them does to the cache."""

import asyncio
import builtins
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from cachetools import LRUCache

from affix.actors.registry.interface import (
    Changes,
    Declaration,
    DeclarationKey,
    Declared,
    Kind,
    Registry,
)
from affix.cluster.catalog.adapters import Adapters
from affix.cluster.catalog.collections import Collections
from affix.cluster.catalog.peers import Peers, PeriodicTasks
from affix.cluster.catalog.reconciler import Reconciler
from affix.cluster.catalog.registry_mirror import READ_PATIENCE_SECONDS, RegistryMirror
from affix.cluster.catalog.residency import Residency
from affix.cluster.catalog.rows import (
    TenantRows,
    TenantView,
    alive,
    check_matchable,
    required,
)
from affix.cluster.catalog.schema_fit import blame_module, check_modules_fit
from affix.cluster.catalog.warmer import Warmer
from affix.cluster.catalog.write_options import (
    UNCHANGED,
    UNCONDITIONAL,
    Precondition,
    Ttl,
    check_ttl,
    expiry,
)
from affix.cluster.routing.interface import Backend, OverloadedError, UnavailableError
from affix.engine.errors import RequestError
from affix.engine.requests.layout import Shared
from affix.engine.requests.request import Reuse
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.matching import MIN_CHARACTERS
from affix.engine.text.parts import span_id
from affix.pml import Schema, decode, parse_schema

_PARSED_CHARACTERS = 64_000_000
_PARSED_OVERHEAD = 16_384
_TIDY_INTERVALS = 5
_AUDIT_INTERVALS = 30


class _OvertakenError(Exception):
    """Another ingress wrote the row while this one prepared its own write."""


class Catalog:
    """A read sees every acknowledged write; while the registry is down, the rows last seen.

    In writes, `pin` True pins the KV under `salt`, False lifts all pins and None leaves them.
    A write that raises has changed nothing, unless the registry failed while answering it.
    """

    def __init__(
        self,
        registry: Registry,
        backend: Backend,
        prompts: PromptBuilder,
        *,
        interval: float = 1.0,
        group: str = "",
    ) -> None:
        """One of the catalogs with the same `group` is the reconciler."""
        self.peers = Peers(registry, group)
        self._rows = RegistryMirror(registry)
        self._backend = backend
        self._prompts = prompts
        self._parsed: LRUCache[DeclarationKey, tuple[str, Schema]] = LRUCache(
            _PARSED_CHARACTERS, getsizeof=lambda parsed: len(parsed[0]) + _PARSED_OVERHEAD
        )
        self._reconciler = Reconciler(self._rows, backend, self.spans)
        self._periodic = PeriodicTasks(self.peers, interval)
        self.storage = self._rows.storage
        self.adapters = Adapters(self._rows, self.view, backend, prompts.spec.name)
        self.residency = Residency(backend, prompts)
        warmer = Warmer(self._rows, backend, self.residency, self.peers)
        self.collections = Collections(
            self._rows, self._reconciler, backend, prompts, self.residency, warmer
        )

    def start(self) -> None:
        """Begins the periodic tasks. The reconciler's expire rows, restore pins and warm."""
        if not self._periodic.started:
            self._periodic.repeat(self._heartbeat)
            self._periodic.repeat(self._follow)
            self._periodic.repeat(self._index_documents)
            self._periodic.repeat(self.expire, leading=True)
            self._periodic.repeat(self.restore_pins, leading=True)
            self._periodic.repeat(self.storage.tidy, intervals=_TIDY_INTERVALS)
            self._periodic.repeat(self.storage.scrub, leading=True, intervals=_TIDY_INTERVALS)
            self._periodic.repeat(self._audit, leading=True, intervals=_AUDIT_INTERVALS)

    def keep_auditing(self, audit: Callable[[Declared], Awaitable[None]]) -> None:
        """Lets the stores ask what is declared, to learn of changes that they have missed."""

        async def audit_stores() -> None:
            await self._rows.sync()  # Rows from before an outage would cost KV that is in use.
            await audit(self.declared)

        self._periodic.repeat(audit_stores, leading=True, intervals=_AUDIT_INTERVALS)

    async def close(self) -> None:
        await self._periodic.close()
        await self.collections.warmer.close()
        if self.peers.leader:
            with suppress(UnavailableError, TimeoutError):
                await asyncio.wait_for(self.storage.scrub(now=True), READ_PATIENCE_SECONDS)
        await self.peers.close()
        self.residency.close()
        self._rows.close()

    async def view(self, tenant: str) -> TenantView:
        self.start()
        await self._rows.tried.wait()
        current = await self._rows.refresh()
        return TenantView(self._rows.of(tenant), self._backend.info, current)

    async def declared(self, tenant: str, ids: Iterable[str]) -> dict[str, tuple[Declaration, ...]]:
        """Those of the span ids that some row uses, with the rows that do."""
        rows = await self._loaded(tenant)
        return {id: users for id in ids if (users := rows.users(id))}

    async def schema(self, tenant: str, name: str) -> Schema:
        return await self.parse(await self.get(tenant, "schema", name))

    async def get(self, tenant: str, kind: Kind, name: str) -> Declaration:
        return (await self.view(tenant)).get(kind, name)

    async def list(
        self, tenant: str, kind: Kind, after: str | None = None, limit: int | None = None
    ) -> builtins.list[Declaration]:
        return (await self._loaded(tenant)).shelf(kind).page(after, limit)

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
        only_if: Precondition = UNCONDITIONAL,
    ) -> Declaration:
        text = await asyncio.to_thread(decode, source) if isinstance(source, bytes) else source
        row = Declaration(tenant, "schema", name, text, created=time.time())
        schema = await self.parse(row)
        try:
            context = self._backend.info.max_model_len
            await asyncio.to_thread(check_modules_fit, schema, self._prompts, context)
            try:
                return await self._save(row.key, lambda _: row, ttl, pin, warm, salt, only_if)
            except RequestError as error:
                info = self._backend.info
                blamed = await asyncio.to_thread(blame_module, schema, self._prompts, info)
                raise blamed or error from None
        except BaseException:
            if not (kept := self._rows.get(row.key)) or kept.text != text:
                self._forget_parse(row.key)
            raise

    async def put_span(
        self,
        tenant: str,
        text: str,
        *,
        lead_in: str | None = None,
        match: bool | None = None,
        ttl: float | None = None,
        pin: bool | None = None,
        warm: bool = False,
        salt: str = "",
    ) -> Declaration:
        """A span that is declared again keeps its `lead_in` and `match`, unless they are given."""

        def make(old: Declaration | None) -> Declaration:
            kept = old or row
            return replace(
                kept,
                lead_in=kept.lead_in if lead_in is None else lead_in,
                match=kept.match if match is None else match,
            )

        text = text if match is None else text.strip()
        if match and len(text) < MIN_CHARACTERS:
            raise RequestError(f"match needs a text of at least {MIN_CHARACTERS} characters")
        if match:
            check_matchable(self._backend.info)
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
        ttl: Ttl = UNCHANGED,
        pin: bool | None = None,
        warm: bool = False,
        salt: str = "",
        only_if: Precondition = UNCONDITIONAL,
    ) -> Declaration:
        key = DeclarationKey(tenant, kind, name)
        return await self._save(key, lambda old: required(key, old), ttl, pin, warm, salt, only_if)

    async def delete(
        self, tenant: str, kind: Kind, name: str, only_if: Precondition = UNCONDITIONAL
    ) -> None:
        key = DeclarationKey(tenant, kind, name)
        self.start()
        async with self._reconciler.writing(key):
            only_if.check(key, alive(self._rows.get(key)))
            required(key, self._rows.get(key))
            await self._remove(key, only_if_expired=False, only_if=only_if)

    async def delete_response(self, tenant: str, id: str) -> None:
        released = await self.storage.forget(tenant, id)
        self._rows.released.update(released)
        self._rows.owed |= dict.fromkeys(released, id)
        with suppress(UnavailableError, OverloadedError):  # The reconciler tries again.
            await self._reconciler.drop_released()

    async def expire(self) -> None:
        """Deletes the rows whose time is up, and finishes drops that failed."""
        await self._rows.sync()
        for key in [key for key, row in self._rows.tended.items() if not alive(row)]:
            async with self._reconciler.writing(key):
                await self._remove(key, only_if_expired=True)
        await self._reconciler.drop_released()

    async def restore_pins(self) -> None:
        await self._reconciler.restore_pins()

    async def parse(self, row: Declaration) -> Schema:
        known = self._parsed.get(row.key)
        if known is None or known[0] != row.text:
            known = row.text, await asyncio.to_thread(parse_schema, row.text, row.name)
            self._parsed[row.key] = known
        return known[1]

    async def spans(self, row: Declaration) -> builtins.list[Shared]:
        if row.kind == "collection":
            return await self.collections.spans(row)
        if row.kind == "schema":
            return await asyncio.to_thread(self._prompts.schema_spans, await self.parse(row))
        spans = await asyncio.to_thread(self.residency.windows, row, row.lead_in)
        if len(spans) > 1:
            tokens, limit = sum(map(len, spans)), self._backend.info.max_model_len
            raise RequestError(f"the span has {tokens} tokens, and the context holds {limit}")
        return spans

    async def _loaded(self, tenant: str) -> TenantRows:
        view = await self.view(tenant)
        if not self._rows.loaded:
            await self._rows.sync()
        return view.rows

    async def _save(
        self,
        key: DeclarationKey,
        make: Callable[[Declaration | None], Declaration],
        ttl: Ttl,
        pin: bool | None,
        warm: bool,
        salt: str,
        only_if: Precondition = UNCONDITIONAL,
    ) -> Declaration:
        """Starts again if another ingress wrote the row meanwhile, so that neither edit is lost."""
        check_ttl(ttl)
        self.start()
        async with self._reconciler.writing(key):
            while True:
                old = alive(self._rows.get(key))
                only_if.check(key, old)
                row = replace(make(old), pinned_salts=_pinned_salts(old, pin, salt))
                with suppress(_OvertakenError):
                    return await self._replace(old, row, ttl, warm, salt)

    async def _replace(
        self, old: Declaration | None, row: Declaration, ttl: Ttl, warm: bool, salt: str
    ) -> Declaration:
        def replacement() -> Changes:
            # The registry takes a write only at the revision that this was read at.
            stored = self._rows.get(row.key)
            if stored != row and alive(stored) != old:  # It is `row` if a reply was lost.
                raise _OvertakenError
            return {row.key: row}

        await self._rows.check_room({row.key: row})
        spans = await self.spans(row)
        ids = tuple(dict.fromkeys(span.span_id for span in spans))
        row = replace(row, span_ids=ids, tokens=sum(map(len, spans)))
        async with self._reconciler.pinning(row, spans):
            if warm and spans and salt not in row.pinned_salts:
                await self._backend.warm(
                    spans, Reuse(salt=salt, tenant=row.tenant, as_of=time.time())
                )
            row = replace(row, expires=expiry(ttl, row))
            await self._rows.change(replacement)
        return row

    async def _remove(
        self, key: DeclarationKey, only_if_expired: bool, only_if: Precondition = UNCONDITIONAL
    ) -> None:
        self.collections.warmer.stop(key)
        await self._reconciler.remove(key, only_if_expired=only_if_expired, only_if=only_if)
        self._forget_parse(key)

    def _forget_parse(self, key: DeclarationKey) -> None:
        if parsed := self._parsed.pop(key, None):
            self._prompts.forget(parsed[1])

    async def _heartbeat(self) -> None:
        await self.peers.heartbeat()
        self.collections.warmer.tend()

    async def _index_documents(self) -> None:
        """Or the first prompt after a start or a sync would wait for it."""
        for rows in self._rows.tenants():
            if rows.documents.behind and (rows.usage["matching"] or self._backend.info.discover):
                await asyncio.to_thread(rows.documents.catch_up, self._prompts.speller)

    async def _follow(self) -> None:
        if not self.peers.leading:  # The reconciler reads the rows as it expires them.
            await self._rows.sync()
            if not self.peers.leading:
                self._reconciler.stand_by()

    async def _audit(self) -> None:
        """Finds what an ingress left undone as it died."""
        await self._rows.adopt_releases()
        await self._reconciler.audit_pins()


def _pinned_salts(old: Declaration | None, pin: bool | None, salt: str) -> tuple[str, ...]:
    held = old.pinned_salts if old else ()
    if pin is None:
        return held
    return tuple(dict.fromkeys((*held, salt))) if pin else ()
