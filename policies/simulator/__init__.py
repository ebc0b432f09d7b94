"""Replays traces against eviction and routing policies."""

from affix.policies.simulator.cluster import Case, replay
from affix.policies.simulator.generators import generate
from affix.policies.simulator.readers import read_trace

__all__ = ["Case", "generate", "read_trace", "replay"]
