"""The device's KV memory. `PageAllocator` keeps track of which part is whose."""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch

from affix.kvstore.shapes import BorrowedKV, KVShape, LayerCache, WindowShape, cache_groups


class KVPool:
    """One tensor, for the layers that cache alike."""

    def __init__(
        self,
        shape: KVShape,
        pages: int,
        page_size: int,
        device: torch.device,
        extra_pages: int = 0,
    ) -> None:
        """`extra_pages` follow the others: thin pages, or one that is never handed out."""
        self.shape = shape
        self.pages = pages
        self.page_size = page_size
        self.kv = _uncleared_kv(shape, (pages + extra_pages) * page_size, device)


class LayerPools:
    """A pool for each shape that the layers declare. A page's number is the same in all."""

    def __init__(
        self,
        caches: Sequence[LayerCache],
        dtype: str,
        pages: int,
        page_size: int,
        device: torch.device,
        scratch_pages: int = 0,
        thin_pages: int = 0,
    ) -> None:
        """`thin_pages` follow the others, in every pool but those of windowed layers."""
        groups = cache_groups(caches, dtype)
        self.pools = [
            KVPool(
                shape,
                pages,
                page_size,
                device,
                scratch_pages + thin_pages * (not isinstance(shape, WindowShape)),
            )
            for shape in groups
        ]
        self.written = {
            layer: pool.kv[place]
            for pool, layers in zip(self.pools, groups.values(), strict=True)
            for place, layer in enumerate(layers)
        }
        """By layer, [parts, kv_heads, slots, head_dim]."""
        self.read = self.written | {
            layer: self.written[cache.layer]
            for layer, cache in enumerate(caches)
            if isinstance(cache, BorrowedKV)
        }

    def move(self, moves: Sequence[tuple[int, int]]) -> None:
        """Copies each whole page to a thin one."""
        sources, targets = torch.tensor(moves, device=self.pools[0].kv.device).T
        for pool in self.pools:
            if not isinstance(pool.shape, WindowShape):
                pages = torch.unflatten(pool.kv, 3, (-1, pool.page_size))
                pages.index_copy_(3, targets, pages.index_select(3, sources))


def _uncleared_kv(shape: KVShape, slots: int, device: torch.device) -> torch.Tensor:
    """Only written slots are ever read, and what a CPU never touches takes no memory."""
    dtype = torch.uint8 if shape.dtype == "int4" else getattr(torch, shape.dtype)
    size = shape.layers, shape.parts, shape.kv_heads, slots, shape.row_bytes // dtype.itemsize
    if device.type != "cpu" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=dtype, device=device)
    # Decoding streams through the whole context at each step, and huge pages spare it TLB misses.
    region = mmap.mmap(-1, slots * shape.bytes_per_token, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=dtype).view(size)
