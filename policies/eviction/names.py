"""Eviction policies by name."""

from affix.policies.eviction.queues import FIFO, LRU, Sieve
from affix.policies.interface import EvictionPolicy
from affix.policies.plugins import construct, find_class

DEFAULT_EVICTION = "lru"

EVICTION_POLICIES: dict[str, type[EvictionPolicy]] = {
    "fifo": FIFO,
    "lru": LRU,
    "sieve": Sieve,
}


def make_policy(name: str, capacity: int) -> EvictionPolicy:
    """Builds a built-in policy, an installed one, or `module:Class`. Raises `PolicyError`."""
    cls: type[EvictionPolicy] = find_class(name, "eviction", EVICTION_POLICIES, EvictionPolicy)
    return construct(name, cls, capacity)
