"""Collections: named sets of documents, which are loaded once and changed in batches."""

import asyncio
import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from affix.actors.registry.interface import Changes, Declaration, DeclarationKey
from affix.cluster.catalog.reconciler import DELETIONS_AT_ONCE, Reconciler
from affix.cluster.catalog.registry_mirror import RegistryMirror
from affix.cluster.catalog.residency import Residency
from affix.cluster.catalog.rows import (
    Shelf,
    alive,
    check_matchable,
    document_key,
    required,
    split_name,
)
from affix.cluster.catalog.warmer import Warmer
from affix.cluster.catalog.write_options import UNCHANGED, Ttl, check_ttl, expiry
from affix.cluster.routing.interface import Backend
from affix.engine.errors import RequestError
from affix.engine.requests.layout import Shared
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.parts import span_id
from affix.utils.images import read_data_url
from affix.utils.sizes import format_size
from affix.utils.tables import escaped

MAX_NAME_CHARACTERS = 128


class DocumentsError(RequestError):
    def __init__(self, reasons: Mapping[str, str]) -> None:
        self.reasons = reasons
        """What is wrong with each document that was refused, by name."""
        name, reason = next(iter(reasons.items()))
        more = f", and {len(reasons) - 1:,} more are refused" if len(reasons) > 1 else ""
        super().__init__(f"the document {name!r} {reason}{more}")


@dataclass(frozen=True, slots=True)
class Edit:
    documents: Mapping[str, str] = field(default_factory=dict)
    """Text by name, to add or replace."""
    remove: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the collection's row."""
    ttl: Ttl = UNCHANGED
    pin: bool | None = None
    images: Collection[str] = ()
    """The names of those `documents` that are images' data URLs."""


class Collections:
    """A collection is one row, and each of its documents another."""

    def __init__(
        self,
        rows: RegistryMirror,
        reconciler: Reconciler,
        backend: Backend,
        prompts: PromptBuilder,
        residency: Residency,
        warmer: Warmer,
    ) -> None:
        self.warmer = warmer
        self._rows = rows
        self._reconciler = reconciler
        self._backend = backend
        self._prompts = prompts
        self._residency = residency

    def documents(self, row: Declaration) -> Shelf:
        return self._rows.of(row.tenant).shelf("document", row.name)

    async def spans(self, row: Declaration) -> list[Shared]:
        return await self._residency.spans([*self.documents(row).rows.values()], row.lead_in)

    async def put(self, tenant: str, name: str, edit: Edit) -> Declaration:
        """Makes the collection hold just these documents, with these settings. A pin stays."""
        if not 0 < len(name) <= MAX_NAME_CHARACTERS or "/" in name or escaped(name) != name:
            raise RequestError(
                f"a collection's name has 1 to {MAX_NAME_CHARACTERS} printable characters, "
                "and no slash"
            )
        row = Declaration(tenant, "collection", name, "", created=time.time())
        async with self._reconciler.writing(row.key):
            if old := alive(self._rows.get(row.key)):
                row = replace(row, created=old.created, pinned_salts=old.pinned_salts)
            else:
                await self._reconciler.remove(row.key, only_if_expired=True)
            names = (split_name(each)[1] for each in self.documents(row).rows)
            gone = [each for each in names if each not in edit.documents]
            return await self._apply(row, replace(edit, remove=gone), existing=False)

    async def update(self, tenant: str, name: str, edit: Edit) -> Declaration:
        if both := edit.documents.keys() & edit.remove:
            raise RequestError(f"the document {min(both)!r} is both given and removed")
        key = DeclarationKey(tenant, "collection", name)
        async with self._reconciler.writing(key):
            return await self._apply(required(key, self._rows.get(key)), edit, existing=True)

    async def _apply(self, row: Declaration, edit: Edit, existing: bool) -> Declaration:
        def first_write() -> Changes:
            if existing:  # It must not bring back what another ingress deleted.
                required(row.key, self._rows.get(row.key))
            return {row.key: row} | added | dict.fromkeys(gone[:DELETIONS_AT_ONCE])

        check_ttl(edit.ttl)
        row = replace(row, **edit.settings, edition=secrets.token_hex(8))
        pinned = row.pinned if edit.pin is None else edit.pin
        row = replace(row, pinned_salts=(row.salt,) * pinned, warm=row.warm or pinned)
        await self._check_settings(row)
        added = await self._changed_documents(row, edit)
        keys = (document_key(row.tenant, row.name, name) for name in edit.remove)
        gone = [key for key in keys if self._rows.get(key)]
        async with self._reconciler.pinning(row, await self._spans_to_pin(row, added, gone)):
            row = replace(row, expires=expiry(edit.ttl, row))
            await self._rows.change(first_write)
            for start in range(DELETIONS_AT_ONCE, len(gone), DELETIONS_AT_ONCE):
                await self._rows.change(dict.fromkeys(gone[start : start + DELETIONS_AT_ONCE]).copy)
        (self.warmer.start if row.warm else self.warmer.stop)(row.key)
        return row

    async def _check_settings(self, row: Declaration) -> None:
        info = self._backend.info
        if row.match:
            check_matchable(info)
        if not info.movable_spans:
            raise RequestError(
                "this model's RoPE scaling depends on length, so it can't share documents"
            )
        if info.diffusion and row.anchor_depth not in (None, 1):
            raise RequestError("anchor_depth needs a causal model, and this is a diffusion model")
        await asyncio.to_thread(self._prompts.framings.get, None, row.lead_in)

    async def _changed_documents(
        self, row: Declaration, edit: Edit
    ) -> dict[DeclarationKey, Declaration]:
        rows, now, refused = self._rows.of(row.tenant), time.time(), dict[str, str]()

        def image(document: Declaration, name: str) -> Declaration | None:
            try:
                read = self._prompts.images.read(read_data_url(document.text), row.tenant)
            except ValueError as error:
                refused[name] = str(error)
                return None
            return replace(document, span_ids=(read.id,), tokens=len(read.encoding.tokens))

        def changed(name: str) -> Declaration | None:
            key, text = document_key(row.tenant, row.name, name), edit.documents[name].strip()
            old, is_image = rows.get(key.kind, key.name), name in edit.images
            if old and (old.text, old.image) == (text, is_image):
                return None
            if is_image:
                return image(Declaration(*key, text, created=now, image=True), name)
            if tokens := len(self._prompts.tokenizer.encode_in_pieces(text)):
                return Declaration(*key, text, (span_id(text),), tokens, now)
            refused[name] = "is empty"
            return None

        documents = await self._residency.each(changed, list(edit.documents))
        if refused:
            raise DocumentsError(refused)
        return {document.key: document for document in documents if document}

    async def _spans_to_pin(
        self, row: Declaration, added: Changes, gone: Sequence[DeclarationKey]
    ) -> list[Shared]:
        if not row.pinned:
            return []
        before = {document.key: document for document in self.documents(row).rows.values()}
        after = filter(None, {**before, **added, **dict.fromkeys(gone)}.values())
        documents = list({document.span_ids: document for document in after}.values())
        # Before they are tokenized, which for a corpus takes long.
        info = self._backend.info
        size = sum(each.tokens + info.effect_tokens for each in documents) * info.kv_bytes_per_token
        if size > (capacity := self._residency.capacity_bytes()) > 0:
            raise RequestError(
                f"pins would take {format_size(size)}, over the tiers' whole budget of "
                f"{format_size(capacity)}"
            )
        return await self._residency.spans(documents, row.lead_in)
