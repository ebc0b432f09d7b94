"""The built-in eviction policies, and any policy by name."""

from affix.policies.cache import FIFO, LRU
from affix.policies.eviction.adaptive import Adaptive
from affix.policies.eviction.belady import Belady
from affix.policies.eviction.frequency import GDSF, LFU, SchemaAware
from affix.policies.eviction.learned import Learned
from affix.policies.eviction.queues import ARC, S3FIFO, Sieve
from affix.policies.interface import EvictionPolicy, PolicyError
from affix.policies.plugins import construct, find_class

DEFAULT_EVICTION = "adaptive"

EVICTION_POLICIES: dict[str, type[EvictionPolicy]] = {
    "fifo": FIFO,
    "lru": LRU,
    "lfu": LFU,
    "sieve": Sieve,
    "arc": ARC,
    "s3fifo": S3FIFO,
    "gdsf": GDSF,
    "schema": SchemaAware,
    "learned": Learned,
    "adaptive": Adaptive,
    "belady": Belady,
}


def policy_class(name: str) -> type[EvictionPolicy]:
    found: type[EvictionPolicy] = find_class(name, "eviction", EVICTION_POLICIES, EvictionPolicy)
    return found


def make_policy(name: str, capacity: int) -> EvictionPolicy:
    """Builds a built-in policy, an installed one, or `module:Class`. Raises `PolicyError`.

    Parameters follow the name, as in `s3fifo:small=0.2,promote=1`.
    """
    cls = policy_class(name)
    if issubclass(cls, Belady):
        raise PolicyError(f"{name} needs to know the future, so only `affix simulate` can run it")
    return construct(name, cls, capacity)
