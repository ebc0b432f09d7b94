"""The CPU attention back end: the native kernel where it can be built, and torch elsewhere."""

from collections.abc import Sequence

from affix.engine.attention.cpu.native import NativePlan
from affix.engine.attention.cpu.portable import TorchPlan
from affix.engine.attention.interface import AttentionPlan
from affix.engine.attention.read_map import Indices, Read
from affix.engine.kernels.library import native_library


class CpuAttention:
    def __init__(self) -> None:
        self._library = native_library()

    def plan(self, reads: Sequence[Read], positions: Indices) -> AttentionPlan:
        if self._library is None:
            return TorchPlan(reads, positions)
        return NativePlan(self._library, reads, positions)
