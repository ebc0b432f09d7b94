"""Applies rows' pins to the cluster, and remembers where, since a restart there forgets them."""

import json
import time
from collections.abc import KeysView, Sequence, Set
from typing import NamedTuple

from affix.actors.registry.interface import Declaration, DeclarationKey
from affix.cluster.backend import Backend
from affix.engine.requests.layout import Shared
from affix.engine.requests.request import Reuse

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
    """Callers make one change to a row at a time."""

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
