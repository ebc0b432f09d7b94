"""The tiers below the device: what an engine needs of them, and one node's implementation."""

import logging
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Protocol, cast

from affix.kvstore.entries import (
    ANY_SOURCE,
    DEFAULT_KV_TTL,
    CacheEntry,
    Retention,
    deleted_with,
    expiry_interval,
)
from affix.kvstore.pins import Pins
from affix.kvstore.status import Place, StoreError, TierName, TierState
from affix.kvstore.threads import StalledError
from affix.kvstore.tiers.block import Block
from affix.kvstore.tiers.files import Outgoing, Stored, read_stored
from affix.kvstore.tiers.folder import Folder
from affix.kvstore.tiers.tier import Held, Listener, Tier
from affix.policies import DEFAULT_EVICTION

log = logging.getLogger(__name__)

# A disk hit is copied to the host tier after this long, when its request has had its first token.
_PROMOTION_DELAY_SECONDS = 0.5
# A span may be warmed a moment before its declaration is stored.
_LEAST_AUDIT_SECONDS = 60.0
_AUDITED_AT_ONCE = 10_000


class Store(Protocol):
    """Safe to call from threads. `load`, `put` and `drop` block, and may raise `StoreError`."""

    def places(self, key: bytes) -> list[Place]:
        """Where there are copies, nearest first. Instant."""

    def wants(self, item: CacheEntry, size: int) -> bool:
        """Whether `put` would store anything. Instant."""

    def load(self, keys: Sequence[bytes], place: Place) -> list[Block | None]:
        """For each key, a view of the block that holds it, or None if that is gone or damaged."""

    def put(self, blocks: Sequence[Block]) -> None: ...

    def drop(self, ids: Sequence[str], tenant: str = "") -> None:
        """Removes the KV of spans or responses from this node, with all that is downstream."""


def destinations(item: CacheEntry, size: int, capacities: Mapping[TierName, int]) -> list[TierName]:
    """Spans go to every tier at once. Prefix pages, being many, sink a tier at each eviction."""
    tiers = [tier for tier, capacity in capacities.items() if size <= capacity]
    if item.retention is Retention.MEMORY:
        return [tier for tier in tiers if tier != "disk"]
    return tiers if item.is_span else tiers[:1]


def is_wanted(
    item: CacheEntry,
    size: int,
    capacities: Mapping[TierName, int],
    stored: Callable[[TierName], Stored | None],
) -> bool:
    """A copy counts only if it will be kept as long. One of a page is enough, in any tier."""

    def lacks(tier: TierName) -> bool:
        return (copy := stored(tier)) is None or copy.retention < item.retention

    missing = any(map(lacks, destinations(item, size, capacities)))
    return missing and (item.is_span or all(map(lacks, capacities)))


class Memory:
    """Where the host tier keeps its blocks: here, in this process."""

    def keep(self, block: Block) -> object:
        return block

    def open(self, handle: object) -> Block | None:
        return cast(Block, handle)


class LocalStore:
    """A host tier and a disk tier, either of which a size of 0 turns off.

    KV of text that isn't declared leaves both once it has gone unused for `kv_ttl` seconds.
    """

    def __init__(
        self,
        host_bytes: int,
        disk_bytes: int = 0,
        folder: Path | str | None = None,
        eviction: str = DEFAULT_EVICTION,
        *,
        kv_ttl: float = DEFAULT_KV_TTL,
        node: str = "local",
        memory: Memory | None = None,
        listener: Listener = lambda tier, key, held: None,
    ) -> None:
        if disk_bytes and folder is None:
            raise ValueError("a disk tier needs a folder")
        self.node = node
        self.epoch = secrets.token_hex(8)
        self.host = Tier("host", host_bytes, eviction, listener)
        self.disk = Tier("disk", disk_bytes, eviction, listener)
        self.tiers = {tier.name: tier for tier in (self.host, self.disk) if tier.capacity}
        self.capacities = {name: tier.capacity for name, tier in self.tiers.items()}
        self.folder = Folder(Path(folder)) if disk_bytes and folder is not None else None
        self._memory = memory or Memory()
        self._pins = Pins(host_bytes, "host")
        self._index = threading.Lock()
        # Held throughout a put or drop, and taken first. Reads wait only for `_index`.
        self._writing = threading.RLock()
        self._closed = threading.Event()
        self._promoter = ThreadPoolExecutor(1, "affix-kv-promote")
        self._promotions: dict[bytes, None] = {}
        self._ttl = kv_ttl
        self._find_files()
        sweeping = weakref.ref(self), self._closed, expiry_interval(kv_ttl)
        threading.Thread(None, _keep_expiring, "affix-kv-expire", sweeping, daemon=True).start()

    def places(self, key: bytes) -> list[Place]:
        return [Place(name) for name, tier in self.tiers.items() if key in tier.held]

    def wants(self, item: CacheEntry, size: int) -> bool:
        def stored(tier: TierName) -> Stored | None:
            return held.stored if (held := self.tiers[tier].held.get(item.key)) else None

        return is_wanted(item, size, self.capacities, stored)

    def load(self, keys: Sequence[bytes], place: Place) -> list[Block | None]:
        index = self.tiers[place.tier].held
        before = [*map(index.get, keys)]
        if place.tier == "host":
            opened: dict[bytes, Block | None] = {}
            for held in self.host.blocks_of(keys):
                opened.update(dict.fromkeys(held.keys, self._memory.open(held.handle)))
            found = [*map(opened.get, keys)]
        else:
            found = self.read_files(keys)
        # What was evicted and written again meanwhile isn't damaged.
        reads = zip(keys, map(bool, found), before, strict=True)
        self.record(place.tier, {key: ok for key, ok, was in reads if ok or index.get(key) is was})
        return found

    def handles(self, keys: Sequence[bytes]) -> list[object]:
        return [held and held.handle for held in map(self.host.held.get, keys)]

    def read_files(self, keys: Sequence[bytes], *, mapped: bool = True) -> list[Block | None]:
        if self.folder is None:
            return [None] * len(keys)
        wanted = [held.stored if held else None for held in map(self.disk.held.get, keys)]
        try:
            return read_stored(self.folder.path, wanted, self.folder.deadline, mapped=mapped)
        except StalledError:
            self._discard(self.disk, keys)
            raise

    def record(self, name: TierName, outcomes: Mapping[bytes, bool]) -> None:
        """Counts the reads that worked as hits, and removes the entries that couldn't be read."""
        tier = self.tiers[name]
        hits = [key for key, worked in outcomes.items() if worked]
        self._discard(tier, [key for key, worked in outcomes.items() if not worked])
        with self._index:
            tier.hit(hits)
        if tier is self.disk and self.folder:
            if hits:
                self.folder.touch([held.item.key for held in tier.blocks_of(hits)])
            self._promote_soon(hits)

    def put(self, blocks: Sequence[Block]) -> None:
        with self._writing:
            for block in blocks:
                for tier in destinations(block.item, block.size, self.capacities):
                    self._keep(self.tiers[tier], block)

    def drop(self, ids: Sequence[str], tenant: str = "") -> None:
        with self._writing:
            with self._index:
                for tier in self.tiers.values():
                    for held in tier.named([*ids, ANY_SOURCE], tenant):
                        self._remove(tier, held.item.key)
            if folder := self.folder:
                folder.sweep()
        if folder:
            deleted = deleted_with(ids, tenant)
            folder.purge_abandoned(lambda item, used_at: deleted(item))

    def expire(self) -> None:
        """Removes what has gone unused for too long. The store calls it by itself."""
        with self._writing:
            for tier in self.tiers.values():
                stale = [held for held in tier.blocks() if self._expired(held.item, held.used_at)]
                with self._index:
                    for held in stale:
                        self._remove(tier, held.item.key)
            self._sweep()
        if folder := self.folder:
            folder.purge_abandoned(self._expired)

    def unaudited(self) -> dict[str, set[str]]:
        """By tenant, some ids to look up in the registry. All are, before their KV can expire."""
        due = time.time() - max(_LEAST_AUDIT_SECONDS, self._ttl / 2)
        spans = (held for tier in self.tiers.values() for held in tier.spans.copy().values())
        ids: dict[str, set[str]] = {}
        for held in islice((held for held in spans if held.audited_at < due), _AUDITED_AT_ONCE):
            ids.setdefault(held.item.tenant, set()).update(held.item.span_ids)
        return ids

    def audit(self, tenant: str, asked: set[str], declared: Collection[str]) -> None:
        """Takes the registry's answer, and makes up for deletions that this store has missed."""
        deleted: list[str] = []
        with self._index:
            for held in (
                held for tier in self.tiers.values() for held in tier.named(asked, tenant)
            ):
                item = held.item
                if not item.is_span or not asked.issuperset(item.span_ids):
                    continue
                held.audited_at = time.time()
                if any(id in declared for id in item.span_ids):
                    held.item = replace(item, retention=Retention.DECLARED)
                elif item.retention is Retention.DECLARED:
                    deleted += item.span_ids
                elif item.retention is Retention.UNKNOWN:
                    held.item = replace(item, retention=Retention.EXPIRING)
        if deleted:
            self.drop(deleted, tenant)

    def pin(self, owner: str, items: Sequence[CacheEntry], bytes_per_token: int) -> None:
        """Makes these the items that `owner` holds in the host tier, now or once they arrive.

        Raises `PinError`, and changes nothing, if all pins together would exceed that tier.
        """
        with self._index:
            sizes = {item.key: item.tokens * bytes_per_token for item in items}
            for key in self._pins.set(owner, sizes):
                self.host.set_pinned(key, key in self._pins)
        self._promote_soon(sizes)

    def pin_owners(self) -> set[str]:
        with self._index:
            return set(self._pins.owners)

    def state(self) -> list[TierState]:
        with self._index:
            failing = self.disk if self.folder and self.folder.deadline.failing else None
            tiers = self.tiers.values()
            return [tier.state(self.node, self.epoch, tier is failing) for tier in tiers]

    def flush(self) -> None:
        """Writes to the disk what only the host tier holds, so that a restart finds it."""
        with self._writing:
            for held in sorted(self.host.blocks(), key=lambda held: held.item.is_span):
                self._demote(held)
            self._sweep()

    def close(self) -> None:
        with self._index:
            if self._closed.is_set():
                return
            self._closed.set()
        self._promoter.shutdown()
        with self._writing:
            self.flush()
            folder, self.folder = self.folder, None
        if folder:
            folder.close()

    def _keep(self, tier: Tier, block: Block) -> None:
        """No page is in a tier twice, so a run may be cut."""
        with self._index:
            for held in tier.blocks_of(block.keys):
                if held.item.retention < block.item.retention:
                    self._remove(tier, held.item.key)
            if block.item.is_span and block.item.key in tier.held:
                return tier.tag(block.item)
        for part in list(block.without(tier.held)):
            (self._to_host if tier is self.host else self._to_disk)(part)

    def _to_host(self, block: Block) -> None:
        held = Held.of(block, block.size)
        with self._index:
            victims = self.host.make_room(held)
        if victims is None:  # Pins take the room.
            return self._keep(self.disk, block)
        while victims:
            self._demote(victims.pop(0))
        try:
            held.handle = self._memory.keep(block)
        except OSError as error:
            return self._write_failed(self.host, held, error)
        with self._index:
            self.host.publish(held)
            self.host.set_pinned(held.item.key, held.item.key in self._pins)
            self.host.bytes_written += held.size

    def _demote(self, held: Held) -> None:
        wanted = self.folder and not all(key in self.disk.held for key in held.keys)
        if wanted and (block := self._memory.open(held.handle)):
            self._keep(self.disk, replace(block, item=replace(held.item, used_at=held.used_at)))

    def _to_disk(self, block: Block) -> None:
        if self.folder is None or block.item.retention is Retention.MEMORY:
            return
        outgoing = Outgoing(block)
        held = Held.of(block, outgoing.size)
        if not self._make_disk_room(self.folder, held):
            return
        try:
            self.folder.write(block.item.key, outgoing, held.used_at)
        except OSError as error:
            return self._write_failed(self.disk, held, error)
        with self._index:
            self.disk.publish(held)
            self.disk.bytes_written += held.size

    def _make_disk_room(self, folder: Folder, held: Held) -> bool:
        with self._index:
            victims = self.disk.make_room(held)
        for victim in victims or ():
            folder.remove(victim.item.key)
        return victims is not None

    def _write_failed(self, tier: Tier, held: Held, error: OSError) -> None:
        with self._index:
            tier.remove(held.item.key)
            tier.errors += 1
            if tier.errors.bit_count() == 1:  # Ever more rarely, as a full disk fails every write.
                log.warning("can't write to the %s cache: %s", tier.name, error)

    def _discard(self, tier: Tier, keys: Iterable[bytes]) -> None:
        with self._index:
            # Any others were merely evicted while their reader was on its way.
            for held in tier.blocks_of(keys):
                tier.errors += 1
                self._remove(tier, held.item.key)
        self._sweep()

    def _sweep(self) -> None:
        if folder := self.folder:
            with suppress(StoreError):  # The files go with the next sweep or write.
                folder.sweep()

    def _remove(self, tier: Tier, key: bytes) -> None:
        tier.remove(key)
        if tier is self.disk and self.folder:
            self.folder.remove(key)

    def _expired(self, item: CacheEntry, used_at: float) -> bool:
        return item.expires and used_at < time.time() - self._ttl and item.key not in self._pins

    def _find_files(self) -> None:
        if self.folder is None:
            return
        for found in self.folder.scan():
            if found is None:
                self.disk.errors += 1
                continue
            header, size, used_at = found
            held = Held(header.item, size, header.pages, used_at=used_at, audited_at=0)
            unwanted = self._expired(held.item, used_at) or self.disk.blocks_of(held.keys)
            if not unwanted and self._make_disk_room(self.folder, held):
                self.disk.publish(held)
            else:
                self.folder.remove(held.item.key)
        self._sweep()

    def _promote_soon(self, keys: Iterable[bytes]) -> None:
        with self._index:
            idle = not self._promotions
            self._promotions.update((key, None) for key in keys if self._promotable(key))
            if idle and self._promotions and not self._closed.is_set():
                self._promoter.submit(self._promote)

    def _promotable(self, key: bytes) -> bool:
        held = self.disk.held.get(key)
        if held is None or key in self.host.held:
            return False
        return held.size <= self.host.capacity or key in self._pins

    def _promote(self) -> None:
        self._closed.wait(_PROMOTION_DELAY_SECONDS)
        with self._index:
            keys, self._promotions = self._promotions, {}
        for key in keys:
            with self._writing, suppress(StoreError):
                if self._closed.is_set() or not self._promotable(key):
                    continue
                if block := self.read_files([key], mapped=False)[0]:
                    copy = self.disk.held.get(key)  # An audit may have corrected its item.
                    self._keep(self.host, replace(block, item=copy.item) if copy else block)
                else:
                    self._discard(self.disk, [key])


def _keep_expiring(ref: "weakref.ref[LocalStore]", closed: threading.Event, pause: float) -> None:
    while not closed.wait(pause) and (store := ref()):
        store.expire()
        del store  # One that nobody closed can still be collected.
