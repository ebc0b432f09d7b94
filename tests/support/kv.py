"""Random KV, and stores with their transfers, for the tests of the tiers."""

import hashlib
import threading

import numpy as np

from affix.kvstore import LocalStore
from affix.kvstore.entries import CacheEntry
from affix.kvstore.shapes import KVShape
from affix.kvstore.tiers.block import Block, byte_dimensions

SHAPE = KVShape(layers=3, kv_heads=2, head_dim=8, dtype="float32")


class GatedStore(LocalStore):
    """Writes wait at a gate."""

    def __init__(self):
        super().__init__(1 << 30)
        self.gate = threading.Event()
        self.puts = 0

    def put(self, blocks):
        self.gate.wait(60)
        self.puts += 1
        super().put(blocks)


def span(name, tokens=40, tenant=""):
    key = hashlib.sha256(f"{tenant}/{name}".encode()).digest()
    return CacheEntry(key, tokens, span_ids=(name,), tenant=tenant)


def chain(name, pages, tokens=16):
    keys = [hashlib.sha256(f"{name}/{page}".encode()).digest() for page in range(pages)]
    return [
        CacheEntry(key, tokens, parent=parent)
        for key, parent in zip(keys, [None, *keys], strict=False)
    ]


def block_of(item, shape=SHAPE):
    """Bytes that follow from the key."""
    random = np.random.default_rng(list(item.key))
    data = random.integers(0, 256, byte_dimensions(shape, item.tokens), np.uint8)
    return Block.of_bytes(item, shape, data)


def is_intact(block):
    return np.array_equal(block.bytes(), block_of(block.item, block.shape).bytes())


def tier_state(store, name):
    return next(state for state in store.state() if state.tier == name)
