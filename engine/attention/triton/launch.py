"""How kernels are launched: the tile sizes that suit a GPU, and each call as data."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

# Cascades cost two launches, in which each processor could have read about this many keys.
_CASCADING_KEYS = 256


class Tiling(NamedTuple):
    lanes: int
    keys: int
    warps: int
    stages: int
    resident: int = 2
    """How many programs to aim for on each processor."""


# For heads of up to 128 components. Outside Hopper, each takes under the 99 KiB of shared memory
# that the smaller Ampere and Ada chips have.
_NARROW = (Tiling(16, 64, 4, 3), Tiling(32, 64, 4, 3))
_AMPERE = (*_NARROW, Tiling(64, 32, 4, 4), Tiling(128, 32, 8, 4, 1))
_HOPPER = (*_NARROW, Tiling(64, 64, 4, 3), Tiling(128, 64, 8, 3, 1))
# True float32 products use no tensor cores, and wider heads or unpacking fill the registers sooner.
_SMALL = (Tiling(16, 32, 4, 2), Tiling(32, 32, 8, 2))
_UNPACKING = (Tiling(16, 32, 8, 2), Tiling(32, 32, 8, 1))
# Beyond 256 components, shared memory holds only one block at a time.
_WIDEST = (Tiling(16, 32, 8, 1),)


@dataclass(frozen=True)
class Gpu:
    """What tile choices depend on. The default is an A100."""

    capability: int = 80
    processors: int = 108
    least_keys: int = 128
    """A program with fewer spends more on starting than on them."""

    def tilings(self, head_dim: int, dtype: torch.dtype) -> tuple[Tiling, ...]:
        """The narrowest first. `dtype` is the pool's."""
        if head_dim > 256:
            return _WIDEST
        if not dtype.is_floating_point:
            return _UNPACKING
        if dtype == torch.float32 or head_dim > 128:
            return _SMALL
        return _HOPPER if self.capability == 90 else _AMPERE

    def cascade_tiling(self, head_dim: int, dtype: torch.dtype) -> Tiling:
        return self.tilings(head_dim, dtype)[:3][-1]

    def jobs(self, tiling: Tiling, kv_heads: int) -> int:
        """How many fill the GPU. A job is a program for each KV head."""
        return max(1, tiling.resident * self.processors // kv_heads)

    def worth_cascading(self, saved_keys: int) -> bool:
        """`saved_keys` counts each KV head's."""
        return saved_keys >= _CASCADING_KEYS * self.processors


def fitting(choices: tuple[Tiling, ...], lanes: int) -> Tiling:
    """The smallest tile that holds this many lanes, or else the largest."""
    return next((choice for choice in choices if choice.lanes >= lanes), choices[-1])


@cache
def describe_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(processors=2)  # The interpreter gains nothing from many splits.
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


# Without a stated limit, ptxas spills a few registers to fit one more program on a processor.
_OPTIONS = {"maxnreg": 255, "enable_fp_fusion": True}
_LARGEST_GRID = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True, slots=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: Mapping[str, object]
    options: Mapping[str, int]

    def __post_init__(self) -> None:
        # The interpreter has no such limit, and CUDA's error names no cause.
        if any(size > most for size, most in zip(self.grid, _LARGEST_GRID, strict=False)):
            raise ValueError(f"a grid of {self.grid} is beyond CUDA's {_LARGEST_GRID}")

    def run(self, device: torch.device) -> None:
        # Triton launches on the current device, whichever the tensors are on.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            self.kernel[self.grid](**self.arguments, **self.options, **_OPTIONS)

    def build(self) -> Any:
        return self.kernel.warmup(grid=self.grid, **self.arguments, **self.options, **_OPTIONS)
