"""The device tier: which pages hold what, who is reading them, and what to evict."""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, cast

from affix.kvstore.device.allocator import PageAllocator
from affix.kvstore.items import ANY_SOURCE, Item, deleted_with
from affix.kvstore.pins import Pins
from affix.policies import make_policy
from affix.policies.cache import Cache, Entry

Origin = Literal["host", "disk", "computed"]
# Pins may not take the whole pool, or no request could run.
PINNABLE_SHARE = 0.75


@dataclass(eq=False)
class Resident:
    item: Item
    pages: list[int]
    origin: Origin
    ready_at: int | None = None
    """When its pages were filled, on the cache's clock."""
    doomed: bool = False
    """It leaves as soon as nothing holds it."""
    device_only: bool = False
    """It never goes to the lower tiers."""
    used_at: float = field(default_factory=time.time)


class DeviceCache:
    """Shares a pool between cache entries, which are counted references, and private pages."""

    def __init__(self, allocator: PageAllocator, bytes_per_token: int, eviction: str) -> None:
        self.allocator = allocator
        self.residents: dict[bytes, Resident] = {}
        self.contents: dict[bytes, Item] = {}
        """The residents whose pages are filled."""
        self.version = 0
        """Changes whenever the contents do."""
        self.on_evict: Callable[[Resident], None] = lambda resident: None
        """Called while an evicted entry's pages still hold its KV."""
        self.accounts = Cache(
            allocator.pages, make_policy(eviction, allocator.pages), self._evicted, name=eviction
        )
        self._clock = 0
        self._deletions: dict[tuple[str, str], float] = {}
        """When each tenant's id was deleted, for the requests that were under way then."""
        self.page_bytes = allocator.page_size * bytes_per_token
        self._pins = Pins(int(allocator.pages * PINNABLE_SHARE) * self.page_bytes, "device")

    def now(self) -> int:
        self._clock += 1
        return self._clock

    def entry(self, item: Item) -> Entry:
        pages = self.allocator.pages_for(item.tokens)
        return Entry(item.key, pages, float(item.tokens), item.parent, item.union)

    def room_for(self, items: Sequence[Item], private_pages: int) -> bool:
        """Whether all the items could be held at once, beside that many new private pages."""
        accounts = self.accounts
        unprotected = sum(
            self.allocator.pages_for(item.tokens)
            for item in items
            if not (accounts.in_use(item.key) or accounts.is_pinned(item.key))
        )
        return unprotected + private_pages <= accounts.available

    def allocate(self, count: int, *, after: int | None = None, headroom: int = 0) -> list[int]:
        """Private pages, evicting for them. There must be room."""
        if not self.accounts.reserve(count):
            raise MemoryError(f"{count} pages wanted, {self.accounts.available} available")
        return self.allocator.allocate(count, after=after, headroom=headroom)

    def free(self, pages: Sequence[int]) -> None:
        self.allocator.release(pages)
        self.accounts.unreserve(len(pages))

    def adopt(self, item: Item, pages: list[int], origin: Origin) -> Resident:
        """Turns private pages into an entry, not yet filled, that the caller holds."""
        self.accounts.unreserve(len(pages))
        self.accounts.admit(self.entry(item), held=True)
        resident = self.residents[item.key] = Resident(item, pages, origin)
        return resident

    def filled(self, resident: Resident) -> None:
        resident.ready_at = self.now()
        self.contents[resident.item.key] = resident.item
        self.version += 1
        if resident.item.key in self._pins:
            self.accounts.pin(resident.item.key)

    def hold(self, resident: Resident) -> None:
        self.accounts.acquire(resident.item.key)

    def release(self, resident: Resident) -> None:
        self.accounts.release(resident.item.key)
        resident.used_at = time.time()
        abandoned = resident.ready_at is None and not self.accounts.in_use(resident.item.key)
        if resident.doomed or abandoned:
            self.discard(resident)

    def discard(self, resident: Resident) -> None:
        """Removes an entry now, or once its last holder lets go."""
        if self.accounts.in_use(resident.item.key):
            resident.doomed = True
        else:
            self.accounts.remove(resident.item.key)
            self._forget(resident)

    def drop(self, ids: Collection[str], tenant: str) -> None:
        """Discards the KV of spans or responses, with all that is downstream."""
        self._deletions |= dict.fromkeys(((tenant, id) for id in (*ids, ANY_SOURCE)), time.time())
        deleted = deleted_with(ids, tenant)
        for resident in [each for each in self.residents.values() if deleted(each.item)]:
            self.discard(resident)

    def deleted_since(self, moment: float, ids: Iterable[str], tenant: str) -> bool:
        if self._deletions.get((tenant, ANY_SOURCE), 0) <= moment:
            return False
        return any(self._deletions.get((tenant, id), 0) > moment for id in ids)

    def expire(self, unused_since: float, oldest_request: float) -> None:
        """Discards idle KV of undeclared text, and forgets deletions that no request predates."""
        self._deletions = {id: at for id, at in self._deletions.items() if at > oldest_request}
        for resident in list(self.residents.values()):
            stale = resident.used_at < unused_since and resident.item.expires
            if stale and not self.accounts.is_protected(resident.item.key):
                self.discard(resident)

    def pin(self, owner: str, items: Collection[Item]) -> None:
        """Makes these the owner's pins. One that isn't here yet is pinned when it arrives."""
        sizes = {item.key: self.entry(item).size * self.page_bytes for item in items}
        for key in self._pins.set(owner, sizes):
            if key in self.contents:
                (self.accounts.pin if key in self._pins else self.accounts.unpin)(key)

    def pin_owners(self) -> set[str]:
        return set(self._pins.owners)

    def idle_pinned_pages(self) -> int:
        return sum(
            len(self.residents[key].pages)
            for key in self._pins
            if self.accounts.is_pinned(key) and not self.accounts.in_use(key)
        )

    def _evicted(self, entry: Entry) -> None:
        resident = self.residents[cast(bytes, entry.key)]
        self.on_evict(resident)
        self._forget(resident)

    def _forget(self, resident: Resident) -> None:
        del self.residents[resident.item.key]
        self.contents.pop(resident.item.key, None)
        self.allocator.release(resident.pages)
        self.version += 1
