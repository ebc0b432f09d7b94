"""Engines on random weights, and the requests that `affix bench gpu` sends them."""

import gc
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from affix.bench.gpu.workload import SPANS, GpuWorkload
from affix.engine import Engine, Layout
from affix.engine.attention.triton.backend import TritonAttention
from affix.engine.requests.layout import Encoding, Private, Shared

_PLAIN_TOKENS = range(2, 256)


class Prompts:
    """The same spans in a new order each time, and then a question that is always new."""

    def __init__(self, workload: GpuWorkload) -> None:
        self._random = random.Random(0)
        count = 1 if workload.spec.diffusion else SPANS
        self._length = workload.span_tokens // count
        self._encodings = [Encoding(self._tokens(self._length)) for _ in range(count)]

    def layout(self, question: int) -> Layout:
        self._random.shuffle(self._encodings)
        length = self._length
        spans = [
            Shared(encoding, 0, length, index * length, encoding.digest.hex())
            for index, encoding in enumerate(self._encodings)
        ]
        return Layout((*spans, Private(self._tokens(question), len(spans) * length)))

    def _tokens(self, count: int) -> tuple[int, ...]:
        return tuple(self._random.choices(_PLAIN_TOKENS, k=count))


@contextmanager
def warm_engine(workload: GpuWorkload, tokens: int, **options: Any) -> Iterator[Engine]:
    """With room for this many tokens, and the spans of `Prompts` cached."""
    # The last engine's memory is free only once nothing refers to it.
    gc.collect()
    torch.cuda.empty_cache()
    with Engine(
        workload.spec.folder,
        device=workload.device.type,
        dtype=workload.dtype,
        device_cache=tokens * workload.token_bytes,
        random_weights=True,
        **{"attention": TritonAttention(), **options},
    ) as engine:
        engine.warm(Prompts(workload).layout(1).shared)
        yield engine
