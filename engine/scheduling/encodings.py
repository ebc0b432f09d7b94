"""The spans that are being encoded. Each is computed once, for all who hold it."""

import numpy as np

from affix.engine.attention.read_map import KVRun
from affix.engine.decoding.interface import DecodingMode
from affix.engine.decoding.passes import ForwardPass
from affix.engine.requests.layout import Encoding
from affix.kvstore.device.allocator import PageTable
from affix.kvstore.device.cache import DeviceCache, Resident


class PendingEncodings:
    def __init__(self, mode: DecodingMode, cache: DeviceCache) -> None:
        self.passes: dict[Resident, ForwardPass] = {}
        self._mode = mode
        self._cache = cache
        self._lead_ins: dict[Resident, Resident] = {}
        """The lead-in that each of them holds until it is done."""

    @property
    def tokens_left(self) -> int:
        return sum(encoding.rows for encoding in self.passes.values())

    def start(
        self,
        resident: Resident,
        encoding: Encoding,
        moved: int = 0,
        lead_in: Resident | None = None,
    ) -> None:
        """The tokens after the head are encoded `moved` positions later."""
        positions = encoding.offset + np.arange(len(encoding.tokens))
        positions[encoding.head :] += moved
        tokens = np.array(encoding.tokens)
        filling = self.passes[resident] = self._mode.encode(
            self._table(resident), tokens, positions
        )
        if lead_in:
            self._cache.hold(lead_in)
            self._lead_ins[resident] = lead_in
            filling.after = self.passes.get(lead_in)
            ranges = self._table(lead_in).slot_ranges(0, encoding.offset)
            filling.context.shared = KVRun.over(ranges, position=0)

    def finish(self) -> list[Resident]:
        """Returns the spans that the last step completed."""
        done = [resident for resident, filling in self.passes.items() if not filling.rows]
        for resident in done:
            self._cache.filled(resident)
            self._forget(resident)
        return [resident for resident in done if resident.item.is_span]

    def release(self, resident: Resident) -> None:
        """Lets go of a cache entry, and gives up encoding it if nothing else holds it."""
        self._cache.release(resident)
        if resident.item.key not in self._cache.residents:
            self._forget(resident)

    def _forget(self, resident: Resident) -> None:
        self.passes.pop(resident, None)
        if lead_in := self._lead_ins.pop(resident, None):
            self.release(lead_in)

    def _table(self, resident: Resident) -> PageTable:
        return PageTable(self._cache.allocator.page_size, resident.pages)
