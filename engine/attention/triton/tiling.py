"""How the kernel's work is cut up: tile sizes, and how many ways the keys are split."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
import triton

MAX_SPLITS = 32
_LEAST_KEYS_PER_SPLIT = 128


class Tiling(NamedTuple):
    lanes: int
    keys: int
    warps: int
    stages: int


# For heads of up to 128 components. Each builds without register spills, and outside Hopper takes
# under the 99 KiB of shared memory that the smaller Ampere and Ada chips have.
_AMPERE = (Tiling(16, 64, 4, 3), Tiling(32, 64, 4, 3), Tiling(64, 32, 4, 4), Tiling(128, 64, 8, 3))
if triton.__version__.startswith("3.6."):  # It needs more registers than later ones.
    _AMPERE = (*_AMPERE[:3], Tiling(128, 32, 8, 4))
_HOPPER = (Tiling(16, 64, 4, 3), Tiling(32, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(128, 64, 8, 3))
# True float32 products use no tensor cores, and wider heads or unpacking fill the registers sooner.
_SMALL = (Tiling(16, 32, 4, 2), Tiling(32, 32, 8, 2))


@dataclass(frozen=True)
class Gpu:
    """What tile choices depend on. The default is an A100."""

    capability: int = 80
    processors: int = 108

    def tiling(self, lanes: int, head_dim: int, dtype: torch.dtype) -> Tiling:
        """The smallest tile that holds a read of this many lanes, or else the largest."""
        choices: tuple[Tiling, ...] = _HOPPER if self.capability == 90 else _AMPERE
        if dtype in (torch.float32, torch.int8) or head_dim > 128:
            choices = _SMALL
        return next((choice for choice in choices if choice.lanes >= lanes), choices[-1])

    def splits(self, programs: int, keys: int | None = None) -> int:
        """Enough for two programs on each processor, while each keeps a useful number of keys."""
        most = MAX_SPLITS if keys is None else min(MAX_SPLITS, keys // _LEAST_KEYS_PER_SPLIT)
        return max(1, min(2 * self.processors // programs, most))


@cache
def describe_gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(processors=2)  # The interpreter gains nothing from many splits.
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)
