"""The unit of work. Decoding is written as generators that yield these and are resumed after."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from torch import Tensor

from affix.engine.attention.probe import Probe
from affix.engine.attention.read_map import Indices
from affix.engine.decoding.context import Context
from affix.engine.execution.sampling import Sampler
from affix.engine.requests.outputs import Logprob


@dataclass(eq=False)
class Pass:
    """Computes rows [start, end) of a context. A causal one may take several steps."""

    context: Context
    start: int
    end: int
    outputs: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    """The rows whose logits are wanted, rising."""
    sink: Callable[[Tensor], None] | None = None
    """Takes those logits in order, some rows at a time."""
    sampler: Sampler | None = None
    """Chooses `token` from the last of them."""
    probe: Probe | None = None
    depth: int | None = None
    opens_block: bool = False
    """A diffusion request's recompute, or the anchor selection before its first."""

    token: int = 0
    logprob: Logprob | None = None
    error: Exception | None = None

    @property
    def rows(self) -> int:
        return self.end - self.start


Result = TypeVar("Result")
Program = Generator[Pass, None, Result]
