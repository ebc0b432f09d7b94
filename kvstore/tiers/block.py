"""The KV of an item, or of a run of prefix pages, outside the page pool, as an Arrow array."""

import builtins
import os
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from affix.kvstore.entries import CacheEntry
from affix.kvstore.shapes import KVShape

Bytes = NDArray[np.uint8]
Keys = tuple[bytes, ...]

# Arrow has no bfloat16, so its bits are kept as integers.
ARROW_TYPES = {
    "float32": pa.float32(),
    "float16": pa.float16(),
    "bfloat16": pa.uint16(),
    "int8": pa.int8(),
    "int4": pa.uint8(),
    "uint8": pa.uint8(),
}


class MappedFile(NamedTuple):
    path: Path
    size: int
    checksums: list[int]


@dataclass(frozen=True, slots=True)
class Block:
    item: CacheEntry
    shape: KVShape
    values: pa.Array
    """The tensor that `shape` describes, flattened. Never written to."""
    mapped: MappedFile | None = None
    """The file that `values` is a view of, if any."""
    pages: Keys = ()
    """Makes it a run: the keys of several pages of a prefix. `item` is named after the last."""

    @classmethod
    def of_bytes(cls, item: CacheEntry, shape: KVShape, data: Bytes, pages: Keys = ()) -> "Block":
        """Wraps a contiguous array from `empty_bytes`, without a copy."""
        kind = ARROW_TYPES[shape.dtype]
        buffers = [None, pa.py_buffer(data)]
        values = pa.Array.from_buffers(kind, data.size // kind.byte_width, buffers)
        return cls(item, shape, values, pages=pages if len(pages) > 1 else ())

    @property
    def keys(self) -> Keys:
        return self.pages or (self.item.key,)

    @property
    def tokens_per_key(self) -> int:
        return self.item.tokens // len(self.keys)

    @property
    def size(self) -> int:
        return self.item.tokens * self.shape.bytes_per_token

    def bytes(self) -> Bytes:
        """A view of the tensor whose last axis counts bytes."""
        flat = np.frombuffer(self.values.buffers()[1], np.uint8, self.size)
        return flat.reshape(byte_dimensions(self.shape, self.item.tokens))

    def without(self, held: Container[builtins.bytes]) -> Iterator["Block"]:
        """The stretches of it whose keys aren't `held`."""
        done, size = 0, self.tokens_per_key
        for is_held, group in groupby(self.keys, held.__contains__):
            keys = tuple(group)
            first, done = done, done + len(keys)
            if not is_held and len(keys) == len(self.keys):
                yield self
            elif not is_held:
                parent = self.keys[first - 1] if first else self.item.parent
                item = replace(self.item, key=keys[-1], tokens=len(keys) * size, parent=parent)
                data = self.bytes()[..., first * size : done * size, :].copy()
                yield Block.of_bytes(item, self.shape, data, keys)

    def readable(self) -> bool:
        """False if its file has been cut short, when touching the view would end the process."""
        try:
            return self.mapped is None or os.stat(self.mapped.path).st_size >= self.mapped.size
        except FileNotFoundError:
            return True  # Evicted, which leaves a mapping whole.


def byte_dimensions(shape: KVShape, tokens: int) -> tuple[int, ...]:
    return shape.layers, shape.parts, shape.kv_heads, tokens, shape.row_bytes


def empty_bytes(shape: KVShape, tokens: int) -> Bytes:
    return np.empty(byte_dimensions(shape, tokens), np.uint8)
