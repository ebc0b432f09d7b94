"""Admission and eviction, shared by every live tier and the simulator, with LRU to fall back on."""

import logging
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, KeysView, Sequence

from affix.policies.interface import Entry, EvictionPolicy, EvictionState, Key, PolicyError

__all__ = ["FIFO", "LRU", "Cache", "Entry"]

logger = logging.getLogger(__name__)


class FIFO(EvictionPolicy):
    """Evicts in order of arrival."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._queue: OrderedDict[Key, None] = OrderedDict()

    def insert(self, entry: Entry) -> None:
        self._queue[entry.key] = None

    def hit(self, entry: Entry) -> None:
        pass

    def evict(self) -> Key:
        return self._queue.popitem(False)[0]

    def remove(self, entry: Entry) -> None:
        del self._queue[entry.key]


class LRU(FIFO):
    """Evicts what has gone unused for longest."""

    def hit(self, entry: Entry) -> None:
        self._queue.move_to_end(entry.key)

    def release(self, entry: Entry) -> None:
        self._queue.move_to_end(entry.key)


class WatchingPolicy(EvictionPolicy):
    """One that needs to know more of its cache than the order of accesses."""

    @abstractmethod
    def watch(self, cache: "Cache") -> None:
        """Called once, by the cache that it is given to."""


class Cache:
    """Keeps the accounts, and leaves only the order of eviction to the policy. Not thread-safe.

    A policy that raises, or gives up what isn't its own, is replaced by LRU. The fault is logged
    and kept in `policy_error`.

    With `leaves_first`, a prefix block outlasts the blocks that follow it.
    """

    def __init__(
        self,
        capacity: int,
        policy: EvictionPolicy,
        on_evict: Callable[[Entry], None] | None = None,
        *,
        leaves_first: bool = True,
        strict: bool = False,
        name: str = "",
    ) -> None:
        """With `strict`, a policy's fault is raised as well, and abandons the call in progress."""
        self.capacity = capacity
        self.used = 0
        self.reserved = 0
        self.pinned = 0
        self.evictions = 0
        self.policy_error: PolicyError | None = None
        self._name = name or type(policy).__name__
        self._policy = policy
        self._on_evict = on_evict
        self._leaves_first = leaves_first
        self._strict = strict
        self._entries: dict[Key, Entry] = {}
        self._readers: dict[Key, int] = {}
        self._pins: set[Key] = set()
        self._protected = 0
        self._children: dict[Key, int] = {}
        # Entries that the policy gave up, but that couldn't go then. Setting one aside is paid
        # for by the access that last gave it to the policy, so eviction is amortized O(1).
        self._aside: set[Key] = set()
        # Those of them that only their children keep, and those whose children have since gone.
        self._parents: OrderedDict[Key, None] = OrderedDict()
        self._due: OrderedDict[Key, None] = OrderedDict()
        if isinstance(policy, WatchingPolicy):
            policy.watch(self)

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def keys(self) -> KeysView[Key]:
        """A live view of what is resident."""
        return self._entries.keys()

    @property
    def eviction(self) -> EvictionState:
        if self.policy_error:
            return EvictionState("lru", self._name, str(self.policy_error))
        return EvictionState(self._name, self._name)

    @property
    def free(self) -> int:
        return self.capacity - self.used - self.reserved

    @property
    def evictable(self) -> int:
        return self.used - self._protected

    @property
    def available(self) -> int:
        return self.capacity - self.reserved - self._protected

    def observe(self, entries: Sequence[Entry]) -> None:
        """Announces one request's entries in order, before they go to `hit` or `admit`."""
        try:
            self._policy.observe(tuple(entries))
        except Exception as error:
            self._replace_policy("observe", error)

    def hit(self, entry: Entry) -> None:
        """Counts a use of a resident entry."""
        entry = self._entries[entry.key]
        if entry.key in self._aside:
            self._restore(entry)
        try:
            self._policy.hit(entry)
        except Exception as error:
            self._replace_policy("hit", error)

    def admit(self, entry: Entry, held: bool = False) -> bool:
        """Adds an entry, evicting to fit it. If it can't fit, evicts nothing and returns False."""
        key, size = entry.key, entry.size
        if key not in self._entries:
            room = self.capacity - self.reserved
            if size > room - self._protected:
                return False
            try:
                self._policy.miss(entry)
            except Exception as error:
                self._replace_policy("miss", error)
            self._evict_down_to(room - size)
            self._entries[key] = entry
            self.used += size
            if self._leaves_first and entry.parent is not None:
                self._adopt(entry.parent)
            try:
                self._policy.insert(entry)
            except Exception as error:
                self._replace_policy("insert", error)
        if held:
            self.acquire(key)
        return True

    def remove(self, key: Key) -> None:
        """Deletes an entry, if it is there, and its pin. It must not be in use."""
        if key in self._readers:
            raise ValueError("an entry in use can't be removed")
        entry = self._entries.get(key)
        if entry is None:
            return
        self.unpin(key)
        with_policy = not self._recall(key)
        self._drop(entry)
        if with_policy:
            self._tell("remove", entry)

    def reserve(self, size: int) -> bool:
        """Takes room for something that isn't an entry, evicting for it. All or nothing."""
        if size > self.available:
            return False
        self._evict_down_to(self.capacity - self.reserved - size)
        self.reserved += size
        return True

    def unreserve(self, size: int) -> None:
        if size > self.reserved:
            raise ValueError(f"can't give back {size}: only {self.reserved} is reserved")
        self.reserved -= size

    def acquire(self, key: Key) -> None:
        """Keeps a resident entry until a matching `release`."""
        self._protect(key)
        self._readers[key] = self._readers.get(key, 0) + 1

    def release(self, key: Key) -> None:
        self._readers[key] -= 1
        if not self._readers[key]:
            del self._readers[key]
            self._unprotect(key)

    def in_use(self, key: Key) -> bool:
        return key in self._readers

    def pin(self, key: Key) -> None:
        """Keeps a resident entry until `unpin`. Pins aren't counted: a second changes nothing."""
        if key not in self._pins:
            self._protect(key)
            self._pins.add(key)
            self.pinned += self._entries[key].size

    def unpin(self, key: Key) -> None:
        if key in self._pins:
            self._pins.remove(key)
            self.pinned -= self._entries[key].size
            self._unprotect(key)

    def is_pinned(self, key: Key) -> bool:
        return key in self._pins

    def is_protected(self, key: Key) -> bool:
        return key in self._readers or key in self._pins

    def _protect(self, key: Key) -> None:
        if key not in self._readers and key not in self._pins:
            self._protected += self._entries[key].size
            if key in self._aside:
                self._parents.pop(key, None)
                self._due.pop(key, None)

    def _unprotect(self, key: Key) -> None:
        if key not in self._readers and key not in self._pins:
            entry = self._entries[key]
            self._protected -= entry.size
            if key in self._aside:
                self._restore(entry)
            self._tell("release", entry)

    def _adopt(self, parent: Key) -> None:
        self._children[parent] = self._children.get(parent, 0) + 1
        if parent in self._due:
            del self._due[parent]
            self._parents[parent] = None

    def _evict_down_to(self, limit: int) -> None:
        entries, aside = self._entries, self._aside
        while self.used > limit:
            if aside and (self._due or len(aside) == len(entries)):
                # With no leaf left, as when a pinned block's parent isn't pinned, a parent goes.
                key = next(iter(self._due)) if self._due else next(reversed(self._parents))
                self._recall(key)
                entry = entries[key]
            else:
                try:
                    key = self._policy.evict()
                    if key not in entries or key in aside:
                        raise LookupError(f"it returned {key!r}, which isn't one of its keys")
                    entry = entries[key]
                except Exception as error:
                    self._replace_policy("evict", error)
                    continue
                if key in self._readers or key in self._pins:
                    aside.add(key)
                    continue
                if key in self._children:
                    aside.add(key)
                    self._parents[key] = None
                    continue
            self._drop(entry)
            self.evictions += 1
            if self._on_evict is not None:
                self._on_evict(entry)

    def _drop(self, entry: Entry) -> None:
        del self._entries[entry.key]
        self.used -= entry.size
        if self._leaves_first and (parent := entry.parent) is not None:
            self._children[parent] -= 1
            if not self._children[parent]:
                del self._children[parent]
                if parent in self._parents:
                    del self._parents[parent]
                    self._due[parent] = None

    def _recall(self, key: Key) -> bool:
        """Ends an entry's time aside, and says whether it was there."""
        if key not in self._aside:
            return False
        self._aside.remove(key)
        self._parents.pop(key, None)
        self._due.pop(key, None)
        return True

    def _restore(self, entry: Entry) -> None:
        self._recall(entry.key)
        self._tell("restore", entry)

    def _tell(self, method: str, entry: Entry) -> None:
        """For the rarer calls. The frequent ones are spelled out, which is twice as quick."""
        try:
            getattr(self._policy, method)(entry)
        except Exception as error:
            self._replace_policy(method, error)

    def _replace_policy(self, method: str, error: Exception) -> None:
        name = type(self._policy).__name__
        self.policy_error = PolicyError(
            f"eviction policy {name} failed in {method}(): {type(error).__name__}: {error}"
        )
        self._policy = LRU(self.capacity)
        for key, entry in self._entries.items():
            if key not in self._aside:
                self._policy.insert(entry)
        if self._strict:
            raise self.policy_error from error
        logger.error("%s; this cache goes on with LRU", self.policy_error, exc_info=error)
