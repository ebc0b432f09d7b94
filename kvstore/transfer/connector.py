"""What a scheduler asks of the lower tiers, in terms of keys and page numbers."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from affix.kvstore.items import Item
from affix.kvstore.status import TierName
from affix.kvstore.tiers.block import Block


@dataclass(frozen=True, slots=True)
class Found:
    """KV that is ready to restore. Keeping it keeps its memory, so let go of it afterwards."""

    tier: TierName
    block: Block


class KVConnector(Protocol):
    """No call waits for the store, and no future fails."""

    def might_hold(self, key: bytes) -> bool: ...

    def fetch(
        self, items: Sequence[Item], seconds_per_token: float | None
    ) -> Future[dict[bytes, Found]]:
        """Leaves out what is missing, damaged or quicker to compute, and prefix pages after it."""

    def restore(self, pairs: Sequence[tuple[Found, Sequence[int]]]) -> Future[bool]:
        """Copies each into its pages. After False, none of those pages holds valid KV."""

    def write_through(self, item: Item, pages: Sequence[int]) -> Future[None]:
        """Stores an item unless the store has it. The caller holds the pages until it is done."""

    def spill(self, item: Item, pages: Sequence[int]) -> None:
        """Stores an item that is being evicted. The pages may be reused on return."""
