"""A Triton kernel call as data, so that it can be compiled where it can't be run."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

# Without a stated limit, ptxas spills a few registers to fit one more program on a processor.
_OPTIONS = {"maxnreg": 255, "enable_fp_fusion": True}


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: Mapping[str, object]
    options: Mapping[str, int]

    def run(self, device: torch.device) -> None:
        # Triton launches on the current device, whichever the tensors are on.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            self.kernel[self.grid](**self.arguments, **self.options, **_OPTIONS)

    def build(self) -> Any:
        return self.kernel.warmup(grid=self.grid, **self.arguments, **self.options, **_OPTIONS)
