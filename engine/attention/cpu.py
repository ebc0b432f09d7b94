"""The CPU attention back end."""

from collections.abc import Sequence

from affix.engine.attention.cpu_torch import TorchPlan
from affix.engine.attention.interface import AttentionPlan, Indices, Read


class CpuAttention:
    def plan(self, reads: Sequence[Read], positions: Indices) -> AttentionPlan:
        return TorchPlan(reads, positions)
