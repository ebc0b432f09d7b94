"""The device's KV memory. `PageAllocator` keeps track of which part is whose."""

import mmap
from contextlib import suppress

import torch

from affix.kvstore.entries import KVShape


class KVPool:
    def __init__(
        self,
        shape: KVShape,
        pages: int,
        page_size: int,
        device: torch.device,
        scratch_pages: int = 0,
    ) -> None:
        """`scratch_pages` follow the others, and are never handed out."""
        self.shape = shape
        self.pages = pages
        self.page_size = page_size
        self.kv = _uncleared_kv(shape, (pages + scratch_pages) * page_size, device)


def _uncleared_kv(shape: KVShape, slots: int, device: torch.device) -> torch.Tensor:
    """Only written slots are ever read, and what a CPU never touches takes no memory."""
    dtype = getattr(torch, shape.dtype)
    size = shape.layers, 2, shape.kv_heads, slots, shape.row_bytes // dtype.itemsize
    if device.type != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=dtype, device=device)
    # Decoding streams through the whole context at each step, and huge pages spare it TLB misses.
    region = mmap.mmap(-1, slots * shape.bytes_per_token, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=dtype).view(size)
