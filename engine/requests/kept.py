"""KV that is kept from earlier requests, and read at new positions from the pages that hold it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from affix.engine.attention.interface import KVRun
from affix.engine.requests.arrangement import Arrangement, PreparedRequest
from affix.engine.requests.layout import Private
from affix.engine.requests.run_index import Fingerprints, Symbols, fingerprints
from affix.engine.status import EngineInfo
from affix.kvstore.entries import CacheEntry, joined_sources

WINDOW, _SPACING = 16, 32
_FINGERPRINTS_A_MARK = 4


@dataclass(slots=True, eq=False)
class RowMap:
    """Where the KV of each token of a prompt lies among cached pages."""

    pages: list[CacheEntry]
    rows: NDArray[np.int32]
    """Counted through `pages`; -1 for a token that has none."""
    positions: NDArray[np.int32]
    """At which the keys were rotated."""
    drift: NDArray[np.float32]
    """The share of a token's context that has changed since it was computed, over all edits."""

    @classmethod
    def empty(cls, tokens: int) -> "RowMap":
        rows = np.full(tokens, -1, np.int32)
        return cls([], rows, np.zeros_like(rows), np.zeros(tokens, np.float32))

    @property
    def digest(self) -> bytes:
        keys = b"".join(page.key for page in self.pages)
        return hashlib.sha256(b"kept " + keys + self.rows.tobytes()).digest()

    @property
    def sources(self) -> frozenset[str]:
        # A chain's pages share a few sets.
        return joined_sources(frozenset(), *{id(p.sources): p.sources for p in self.pages}.values())

    def runs(
        self, numbers: Mapping[bytes, int], page_size: int, rotated: NDArray[np.int64]
    ) -> list[KVRun]:
        """Given the number of each page in the pool, and each token's position for RoPE."""
        tokens = np.flatnonzero(self.rows >= 0)
        page, row = np.divmod(self.rows[tokens], page_size)
        slots = np.array([numbers[each.key] for each in self.pages])[page] * page_size + row
        shifts = rotated[tokens] - self.positions[tokens]
        apart = (np.diff(tokens) != 1) | (np.diff(slots) != 1) | (np.diff(shifts) != 0)
        return [
            KVRun(int(slots[low]), high - low, int(tokens[low]), int(shifts[low]))
            for low, high in pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(tokens)])
        ]


class KeptRun(NamedTuple):
    start: int
    end: int
    request: str


@dataclass(frozen=True, slots=True)
class KeptKV:
    """What a sequence reads of earlier ones. Those tokens are gaps in its arrangement."""

    rows: RowMap
    runs: list[KeptRun]
    uncut: Arrangement
    exact_pages: list[CacheEntry]
    """The prefix pages of `uncut`."""


def discoverable(request: PreparedRequest, info: EngineInfo) -> bool:
    """Whether each of its private tokens has a row in the prefix cache that could be moved."""
    arrangement, layout = request.arrangement, request.layout
    movable = info.movable_spans and not (info.absolute_positions or info.recurrent)
    only_image_spans = not layout.inputs and all(each.image for each in arrangement.inputs)
    plain = only_image_spans and not arrangement.anchor_groups and layout.extent == len(layout)
    cached = arrangement.exact_until > layout.extent and arrangement.private_tokens > 0
    return movable and plain and cached and not info.diffusion


def wants_discovery(request: PreparedRequest, info: EngineInfo) -> bool:
    reuse = request.reuse
    return reuse.discover and reuse.anchor_ratio != 1 and discoverable(request, info)


def token_fingerprints(tokens: Symbols, scope: bytes) -> Fingerprints:
    hashes, offsets = fingerprints(tokens, WINDOW, _SPACING)
    return Fingerprints(hashes ^ np.frombuffer(scope, np.uint64, 1), offsets)


def marks_of(found: Fingerprints) -> dict[int, bytes]:
    """By offset, the few fingerprints that a replica tells the router of, as it does cache keys."""
    hashes, offsets = found.where((found.hashes >> 24) % _FINGERPRINTS_A_MARK == 0)
    return dict(zip(offsets.tolist(), hashes.view("V8").tolist(), strict=True))


def marks_after(arrangement: Arrangement, known: int) -> list[CacheEntry]:
    """Those beyond a known prefix, each with the private tokens that it stands for."""
    private = (each.tokens for each in arrangement.segments if isinstance(each, Private))
    tokens = np.concatenate([np.array(each, np.uint32) for each in private])[known:]
    marks = marks_of(token_fingerprints(tokens, arrangement.scope))
    lengths = np.diff([0, *marks]).tolist()
    return [*map(CacheEntry, marks.values(), lengths)]
