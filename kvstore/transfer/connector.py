"""What a scheduler asks of the lower tiers, in terms of keys and page numbers."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeVar

from affix.kvstore.entries import CacheEntry
from affix.kvstore.status import TierName
from affix.kvstore.tiers.block import Block

T = TypeVar("T")

_BATCH_BYTES = 32 << 20
_BATCH_BLOCKS = 512


@dataclass(frozen=True, slots=True)
class Found:
    """KV that is ready to restore. Keeping it keeps its memory, so let go of it afterwards."""

    tier: TierName
    block: Block
    index: int = 0
    """Which of the block's keys it is, or with `page_size`, which of a span's pages."""
    page_size: int | None = None


class Writing(NamedTuple):
    copied: Future[Any]
    """The caller holds the pages until this is done, which never waits for the store."""
    stored: Future[None]


class KVConnector(Protocol):
    """No call waits for the store, and no future fails."""

    def might_hold(self, key: bytes) -> bool: ...

    def fetch(
        self, items: Sequence[CacheEntry], seconds_per_token: float | None
    ) -> Future[dict[bytes, Found]]:
        """Leaves out what is missing, damaged or quicker to compute, and prefix pages after it."""

    def restore(self, pairs: Sequence[tuple[Found, Sequence[int]]]) -> Future[bool]:
        """Copies each into its pages. After False, none of those pages holds valid KV."""

    def write_through(self, spans: Sequence[tuple[CacheEntry, Sequence[int]]]) -> Writing:
        """Stores those that the store lacks, in one call."""

    def spill(self, chain: Iterable[tuple[CacheEntry, Sequence[int]]]) -> None:
        """Stores the first item, which is being evicted, in one run with some that follow it.

        Each of those is the page before the last. Their pages may be reused on return.
        """


def one_batch(queue: Iterable[T], size_of: Callable[[T], int]) -> list[T]:
    """The first few, which go to the store in one call, since a call costs milliseconds."""
    batch: list[T] = []
    size = 0
    for each in islice(queue, _BATCH_BLOCKS):
        size += size_of(each)
        if batch and size > _BATCH_BYTES:
            break
        batch.append(each)
    return batch
