"""Eviction and routing policies, and a simulator that compares them on traces."""

from affix.policies.eviction import DEFAULT_EVICTION, make_policy
from affix.policies.interface import Entry, EvictionPolicy, PolicyError

__all__ = ["DEFAULT_EVICTION", "Entry", "EvictionPolicy", "PolicyError", "make_policy"]
