"""The LoRA adapters that a request's `model` can name. Every tenant has the same ones."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict

from affix.actors.registry.interface import Changes, Declaration, DeclarationKey
from affix.cluster.catalog.registry_mirror import RegistryMirror
from affix.cluster.catalog.rows import TenantView, required
from affix.cluster.routing.interface import Backend
from affix.engine.errors import ModelError, RequestError
from affix.engine.models.peft_adapters import inspect_adapter
from affix.engine.requests.request import Lora


class Adapters:
    """The registry has where each one's files are. A replica reads those when it needs them."""

    def __init__(
        self,
        rows: RegistryMirror,
        view: Callable[[str], Awaitable[TenantView]],
        backend: Backend,
        model: str,
    ) -> None:
        self._rows, self._view, self._backend = rows, view, backend
        # No tenant's name has a slash. A registry may outlive its model, and these must not.
        self._owner = f"/{model}"
        self._fixed: dict[str, Lora] = {}

    async def fix(self, sources: Mapping[str, str]) -> None:
        """Takes those of the settings, which the registry never holds."""
        for name, source in sources.items():
            self._fixed[name] = await self._tried(source)

    async def get(self, name: str) -> Lora:
        """Raises `NotFoundError`."""
        return self._fixed.get(name) or _of((await self._view(self._owner)).get("adapter", name))

    async def all(self) -> dict[str, Lora]:
        rows = (await self._view(self._owner)).rows.shelf("adapter").page()
        return {row.name: _of(row) for row in rows} | self._fixed

    async def load(self, name: str, source: str, in_place: bool) -> None:
        def changes() -> Changes:
            # It is `row` if the registry's reply was lost.
            if self._rows.get(key) not in (None, row) and not in_place:
                raise RequestError(f"an adapter {name!r} is loaded: set load_inplace to replace it")
            return {key: row}

        key, row = await self._key(name), None
        changes()
        adapter = await self._tried(source)
        text = json.dumps(asdict(adapter) | {"digest": adapter.digest.hex()})
        row = Declaration(*key, text, created=time.time())
        await self._rows.change(changes)

    async def unload(self, name: str) -> None:
        """Requests under way finish with it."""
        key = await self._key(name)
        adapter = _of(required(key, self._rows.get(key)))
        await self._rows.change(lambda: {key: None})
        await self._backend.set_adapter(adapter, held=False)

    async def _key(self, name: str) -> DeclarationKey:
        if name in self._fixed:
            raise RequestError(f"the adapter {name!r} comes from --lora-modules: change it there")
        await self._rows.sync()
        return DeclarationKey(self._owner, "adapter", name)

    async def _tried(self, source: str) -> Lora:
        """One that every replica now running has read, and found to fit."""
        try:
            adapter = await asyncio.to_thread(inspect_adapter, source)
        except ModelError as error:
            raise RequestError(str(error)) from error
        await self._backend.set_adapter(adapter, held=True)
        return adapter


def _of(row: Declaration) -> Lora:
    own = json.loads(row.text)
    digest, invocation = bytes.fromhex(own["digest"]), tuple(own["invocation"])
    return Lora(own["source"], own["commit"], digest, invocation)
