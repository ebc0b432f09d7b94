"""How replicas and the ingress use the node stores."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, ObjectLostError, RayError, RayTaskError

from affix.actors.node_store.actor import StoreSettings
from affix.actors.node_store.watch import View, Watcher, find_stores
from affix.actors.registry.interface import Declared
from affix.kvstore.entries import CacheEntry
from affix.kvstore.status import PinError, Place, StoreError, TierContents, TierName, TierState
from affix.kvstore.threads import DISK_SECONDS, Deadline, StalledError, allowance
from affix.kvstore.tiers.block import Block
from affix.kvstore.tiers.files import read_stored
from affix.kvstore.tiers.store import is_wanted

_START_SECONDS = 180.0
_READ_SECONDS = 5.0
_CHANGE_SECONDS = 10.0
_WRITE_SECONDS = 30.0
_STATE_SECONDS = 3.0


class StoreClient:
    """A replica's `Store`: it writes to its own node, and reads from any."""

    def __init__(self, settings: StoreSettings) -> None:
        self._disk = Deadline("the disk tier", DISK_SECONDS)
        self._watcher = watcher = Watcher(settings.scope, settings)
        watcher.wait_until(lambda: self._own() or watcher.own_failure, _START_SECONDS)
        if not self._own():
            self.close()
            reason = str(watcher.own_failure or "it didn't answer in time").strip()
            raise StoreError(f"this node's store didn't start: {reason.splitlines()[-1]}")

    def places(self, key: bytes) -> list[Place]:
        own = self._watcher.node
        places = [Place(tier, None if at == own else at) for at, tier in self._watcher.holders(key)]
        return sorted(places, key=lambda place: (place.node is not None, place.tier == "disk"))

    def wants(self, item: CacheEntry, size: int) -> bool:
        view = self._own()
        if view is None:
            return False
        keys = view.keys
        return is_wanted(item, size, view.capacities, lambda tier: keys.get(tier, {}).get(item.key))

    def load(self, keys: Sequence[bytes], place: Place) -> list[Block | None]:
        with self._calling(place.node) as view:
            stored = [*map(view.keys.get(place.tier, {}).get, keys)]
            sizes = {each.key: each.size for each in stored if each}
            seconds = allowance(_READ_SECONDS, sum(sizes.values()))
            if place.tier == "host":
                references = ray.get(view.actor.references.remote([*sizes]), timeout=_READ_SECONDS)
                opened = dict(zip(sizes, _open(references, seconds), strict=True))
                blocks = [opened[each.key] if each else None for each in stored]
            elif place.node is None and view.folder:
                try:
                    blocks = read_stored(view.folder, stored, self._disk)
                except StalledError:
                    view.actor.stalled.remote(keys)
                    raise
            else:
                blocks = ray.get(view.actor.read_files.remote(keys), timeout=2 * seconds)
            outcomes = dict(zip(keys, map(bool, blocks), strict=True))
            recorded = view.actor.record.remote(place.tier, outcomes)
            if not all(blocks):  # Or `wants` could turn away the recomputed KV.
                self._watcher.catch_up(view, ray.get(recorded, timeout=_READ_SECONDS))
        return blocks

    def put(self, blocks: Sequence[Block]) -> None:
        self._change("put", blocks)

    def drop(self, ids: Sequence[str], tenant: str = "") -> None:
        self._change("drop", ids, tenant)

    def close(self) -> None:
        """Leaves the store running."""
        self._watcher.close()

    def _own(self) -> View | None:
        view = self._watcher.views.get(self._watcher.node)
        return view if view and view.answering else None

    def _change(self, method: str, *arguments: object) -> None:
        with self._calling(None) as view:
            reply = getattr(view.actor, method).remote(*arguments)
            self._watcher.catch_up(view, ray.get(reply, timeout=_WRITE_SECONDS))

    @contextmanager
    def _calling(self, node: str | None) -> Iterator[View]:
        view = self._watcher.views.get(node or self._watcher.node)
        if view is None or not view.answering:
            raise StoreError("the node's store is down")
        try:
            yield view
        except RayError as error:
            if isinstance(error, GetTimeoutError):
                view.answering = False  # Until it is next heard from, nobody else waits for it.
            raise StoreError(f"the node's store failed: {type(error).__name__}") from error


def _open(handles: Sequence[Any], seconds: float) -> list[Block | None]:
    references = [handle for handle in handles if isinstance(handle, ray.ObjectRef)]
    try:
        blocks = iter(ray.get(references, timeout=seconds))
    except ObjectLostError:
        return [None] if len(handles) == 1 else [_open([each], seconds)[0] for each in handles]
    return [next(blocks) if isinstance(handle, ray.ObjectRef) else handle for handle in handles]


class StoreGroup:
    """All of an application's stores, for the router and the catalog."""

    def __init__(self, scope: str) -> None:
        self._watcher = Watcher(scope)

    def holders(self, key: bytes) -> list[tuple[str, TierName]]:
        """The node and tier of each copy. Instant."""
        return self._watcher.holders(key)

    def contents(self) -> list[TierContents]:
        """Instant."""
        return [
            TierContents(tier, view.node, view.capacities[tier], keys)
            for view in self._watcher.views.values()
            if view.answering
            for tier, keys in view.keys.items()
        ]

    async def pin(self, owner: str, items: Sequence[CacheEntry], bytes_per_token: int) -> None:
        """Pins on every node, so that whichever holds a copy keeps it. Raises `PinError`."""
        views = await self._views()
        if items and not views:
            raise StoreError("no node store is running")
        # If any refuses, the smallest does, before anything has changed.
        for view in sorted(views, key=lambda view: view.capacities.get("host", 0)):
            await _answer(view.actor.pin.remote(owner, items, bytes_per_token), _CHANGE_SECONDS)

    async def pin_owners(self) -> set[str]:
        """Of the stores that answer."""
        replies = [view.actor.pin_owners.remote() for view in await self._views()]
        answers = [_answer(reply, _STATE_SECONDS) for reply in replies]
        heard = await asyncio.gather(*answers, return_exceptions=True)
        return {owner for each in heard if isinstance(each, set) for owner in each}

    async def drop(self, ids: Sequence[str], tenant: str = "") -> None:
        """Raises `StoreError` if any store missed it, and may then be repeated."""
        replies = [view.actor.drop.remote(ids, tenant) for view in await self._views()]
        await asyncio.gather(*(_answer(reply, _CHANGE_SECONDS) for reply in replies))

    async def audit(self, declared: Declared) -> None:
        """Holds the stores' spans against the registry."""
        for actor in [view.actor for view in await self._views() if view.answering]:
            while due := await _answer(actor.unaudited.remote(), _CHANGE_SECONDS):
                for tenant, ids in due.items():
                    found = set(await declared(tenant, ids))
                    await _answer(actor.audit.remote(tenant, ids, found), _WRITE_SECONDS)

    async def state(self) -> list[TierState]:
        """Leaves out stores that don't answer."""

        async def tiers(view: View) -> list[TierState]:
            with suppress(StoreError):
                return list(await _answer(view.actor.state.remote(), _STATE_SECONDS))
            return []

        views = sorted(await self._views(), key=lambda view: view.node)
        return [tier for node in await asyncio.gather(*map(tiers, views)) for tier in node]

    def close(self) -> None:
        self._watcher.close()

    async def _views(self) -> list[View]:
        await asyncio.to_thread(self._watcher.refresh)
        return list(self._watcher.views.values())


async def _answer(reply: Any, seconds: float) -> Any:
    try:
        return await asyncio.wait_for(asyncio.wrap_future(reply.future()), seconds)
    except (RayError, TimeoutError) as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, PinError):
            raise error.cause from None
        raise StoreError(f"a node's store didn't answer: {type(error).__name__}") from error


def shutdown_stores(scope: str) -> None:
    """Ends an application's stores, once they have written their host tiers to disk.

    Stop its replicas first, or they start new ones.
    """
    actors = find_stores(scope).values()
    if closing := [actor.close.remote() for actor in actors]:
        ray.wait(closing, num_returns=len(closing), timeout=_CHANGE_SECONDS)
    for actor in actors:
        ray.kill(actor)
