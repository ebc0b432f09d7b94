"""Pages for a model whose windowed layers needn't keep what lies behind the window.

A thin page has room only for the layers that attend to everything. A running sequence moves each
page that it leaves behind to a thin one, and lets go of the whole one. That stays cached while
there is room, and is what goes to the lower tiers. A prompt goes on from thin pages and a window
of whole ones.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from affix.engine.decoding.passes import ForwardPass, Grants
from affix.engine.decoding.sequence import DecodingMode, SequenceState
from affix.engine.execution.plan import StepPlan
from affix.engine.requests.validation import shared_pages, sheds_pages
from affix.engine.scheduling.kv_manager import HEADROOM_PAGES, KVManager
from affix.engine.scheduling.offloading import Available, TierLoader
from affix.engine.status import EngineInfo
from affix.kvstore.device.cache import DeviceCache, PageTable
from affix.kvstore.entries import CacheEntry
from affix.kvstore.transfer.connector import Found


@dataclass(eq=False)
class _Trail:
    sequence: SequenceState
    pages: int
    """How many of the sequence's first pages are thin."""
    reserve: list[int]
    """Thin pages for the rest of its prompt. It gets a whole page for each that it fills."""
    filling: list[int] = field(default_factory=list)
    """In this step."""


class WindowKVManager(KVManager):
    def __init__(
        self,
        mode: DecodingMode,
        cache: DeviceCache,
        loader: TierLoader,
        info: EngineInfo,
        thin: DeviceCache,
    ) -> None:
        super().__init__(mode, cache, loader, info)
        self._thin = thin
        self._trails: dict[PageTable, _Trail] = {}

    def wanted_prefix(self, sequence: SequenceState, available: Available) -> list[CacheEntry]:
        return sequence.chain.items[slice(*self._whole_pages(sequence, available))]

    def claim(self, sequence: SequenceState, found: dict[bytes, Found], spare_pages: int) -> bool:
        thin, items = self._thin, sequence.chain.items
        first, end = self._whole_pages(sequence, lambda k: k in self._cache.blocks or k in found)
        blocks = [thin.blocks[item.key] for item in items[:first]]
        idle = sum(not thin.accounts.in_use(item.key) for item in items[:first])
        beyond = self._private_pages(sequence) - end - self._info.reach_pages
        reserve = max(0, min(beyond, thin.accounts.available - idle))
        reserve *= sheds_pages(sequence.request)

        sequence.prefix += blocks
        sequence.pages.extend(block.pages[0] for block in blocks)
        if not self._claim(sequence, found, spare_pages, items[first:end], later=reserve):
            sequence.prefix = []
            sequence.pages.truncate(0)
            return False
        sequence.reused_pages = end
        thin.accounts.observe([*map(thin.entry, items[:first])])
        for block in blocks:
            thin.accounts.hit(thin.entry(block.item))
            thin.hold(block)
        self._trails[sequence.pages] = _Trail(
            sequence, first, self._allocate(sequence, first, reserve)
        )
        return True

    def fit(self, sequence: SequenceState, slots: int) -> bool:
        if reserve := self._trails[sequence.pages].reserve:
            size = self._info.page_size
            slots = max(slots - len(reserve) * size, len(sequence.pages) * size)
        return super().fit(sequence, slots)

    def plan(self, grants: Grants) -> StepPlan:
        moves: list[tuple[int, int]] = []
        for ready, rows in grants.items():
            trail = self._trails.get(ready.context.pages)
            if not (trail and trail.sequence.anchors.settled):
                continue
            # Other kinds of pass have rows that will be computed again.
            final = ready.start + (rows if type(ready) is ForwardPass else 0)
            behind = (final - self._info.window) // self._info.page_size - trail.pages
            if behind > 0:
                trail.filling, trail.reserve = trail.reserve[:behind], trail.reserve[behind:]
                more = min(behind - len(trail.filling), self._thin.accounts.available)
                trail.filling += self._allocate(trail.sequence, trail.pages, more)
                for index, page in enumerate(trail.filling, trail.pages):
                    moves.append((trail.sequence.pages[index], page))
        return super().plan(grants)._replace(moves=moves)

    def end_step(self) -> None:
        for trail in self._trails.values():
            if trail.filling:
                self._shed(trail)
                if step := trail.sequence.current_pass:  # Before a newcomer takes the room.
                    self.fit(trail.sequence, step.slots_needed)

    def publish(self, sequence: SequenceState) -> None:
        if self._trails[sequence.pages].pages <= len(sequence.prefix):
            super().publish(sequence)

    def release(self, sequence: SequenceState) -> None:
        trail, pages = self._trails.pop(sequence.pages), sequence.pages.truncate(0)
        cached, sequence.prefix = sequence.prefix[: trail.pages], sequence.prefix[trail.pages :]
        self._thin.free([*pages[len(cached) : trail.pages], *trail.filling, *trail.reserve])
        for block in reversed(cached):
            self._thin.release(block)
        sequence.pages.extend(pages[trail.pages :])
        super().release(sequence)

    def _whole_pages(self, sequence: SequenceState, available: Available) -> tuple[int, int]:
        """Where they begin and end, in the longest prefix that it can go on from."""
        pages, info = sequence.chain.reusable, self._info
        thin = len([*takewhile(lambda page: page.key in self._thin.blocks, pages)])
        window = self._allocator.pages_for(info.window)
        # Alone, it must fit whenever it would have with nothing cached.
        room = info.pages - shared_pages(sequence.request, info)
        total, best, run = self._private_pages(sequence), (0, 0), 0
        for end, page in enumerate(pages, 1):
            run = run + 1 if available(page.key) else 0
            first = max(0, min(thin, end - window))
            ahead = min(total - end, info.reach_pages)
            if end - first <= min(run, room - ahead):
                best = first, end
            elif end > thin + window:
                break
        return best

    def _allocate(self, sequence: SequenceState, held: int, count: int) -> list[int]:
        after = sequence.pages[held - 1] if held else None
        return self._thin.allocate(count, after=after, headroom=HEADROOM_PAGES) if count else []

    def _shed(self, trail: _Trail) -> None:
        sequence, thin = trail.sequence, self._thin
        pages = sequence.pages.truncate(trail.pages)
        for place, page in enumerate(trail.filling):
            if (index := trail.pages + place) >= len(sequence.prefix):
                self._cache.free([pages[place]])
                pages[place] = page
                continue
            whole = sequence.prefix[index]
            if twin := thin.blocks.get(whole.item.key):
                thin.hold(twin)
                thin.free([page])
            else:
                twin = thin.adopt(whole.item, [page], whole.origin)
                thin.filled(twin)
                twin.ready_at, twin.doomed = whole.ready_at, whole.doomed
            sequence.prefix[index], pages[place] = twin, twin.pages[0]
            self._cache.release(whole)
        sequence.pages.extend(pages)
        trail.pages, trail.filling = trail.pages + len(trail.filling), []


def usable_thin_keys(
    thin: Mapping[bytes, CacheEntry], whole: Mapping[bytes, CacheEntry]
) -> set[bytes]:
    """Those that lead up to some whole page, without which no prompt goes on from them."""
    usable: set[bytes] = set()
    for page in whole.values():
        while page.parent and page.parent in thin and page.parent not in usable:
            usable.add(page.parent)
            page = thin[page.parent]
    return usable
