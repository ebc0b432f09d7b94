"""An item's KV outside the page pool, as an Arrow array."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from affix.kvstore.items import Item, KVShape

Bytes = NDArray[np.uint8]

# Arrow has no bfloat16, so its bits are kept as integers.
ARROW_TYPES = {"float32": pa.float32(), "float16": pa.float16(), "bfloat16": pa.uint16()}


@dataclass(frozen=True, slots=True)
class Block:
    item: Item
    shape: KVShape
    values: pa.Array
    """The tensor [layers, 2, kv_heads, tokens, head_dim], flattened. Never written to."""
    mapped: tuple[Path, int] | None = None
    """The file that `values` is a view of, if any, and its size."""

    @classmethod
    def of_bytes(cls, item: Item, shape: KVShape, data: Bytes) -> "Block":
        """Wraps a contiguous array from `empty_bytes`, without a copy."""
        kind = ARROW_TYPES[shape.dtype]
        buffers = [None, pa.py_buffer(data)]
        return cls(item, shape, pa.Array.from_buffers(kind, data.size // kind.byte_width, buffers))

    @property
    def size(self) -> int:
        return self.item.tokens * self.shape.bytes_per_token

    def bytes(self) -> Bytes:
        """A view of the tensor whose last axis counts bytes."""
        flat = np.frombuffer(self.values.buffers()[1], np.uint8, self.size)
        return flat.reshape(byte_dimensions(self.shape, self.item.tokens))

    def readable(self) -> bool:
        """False if its file has been cut short, when touching the view would end the process."""
        try:
            return self.mapped is None or os.stat(self.mapped[0]).st_size >= self.mapped[1]
        except FileNotFoundError:
            return True  # Evicted, which leaves a mapping whole.


def byte_dimensions(shape: KVShape, tokens: int) -> tuple[int, ...]:
    row = shape.head_dim * ARROW_TYPES[shape.dtype].byte_width
    return shape.layers, 2, shape.kv_heads, tokens, row


def empty_bytes(shape: KVShape, tokens: int) -> Bytes:
    return np.empty(byte_dimensions(shape, tokens), np.uint8)
