"""A simulated replica that takes and gives back room in the order that the engine does."""

import heapq
from collections.abc import Iterator
from itertools import count

from affix.policies.cache import Cache
from affix.policies.costs import Costs
from affix.policies.interface import Entry, Key
from affix.policies.simulator.replica import SimulatedNode, SimulatedReplica, Tally
from affix.policies.simulator.trace import Trace, TraceRequest

_Timeline = Iterator[float]
"""An admitted request. It yields the time of its next change to the cache, then makes it."""


class PagedReplica(SimulatedReplica):
    """A request waits for room, grows with its answer, and holds its entries until it ends."""

    def __init__(
        self, device: Cache, node: SimulatedNode, costs: Costs, tally: Tally, trace: Trace
    ) -> None:
        super().__init__(device, node, costs, tally)
        self._block_tokens = trace.block_tokens
        self._lead_ins = trace.lead_ins
        self._running: list[tuple[float, int, _Timeline]] = []
        self._order = count()
        # Pages that running answers will grow into. Counting them leaves no need to preempt.
        self._promised = 0
        self._filled_at: dict[Key, float] = {}

    def serve(self, call: TraceRequest, now: float) -> tuple[float, float]:
        device = self.device
        start = self._wait_for_room(call, now)
        device.observe(call.entries)
        places = [self._place(entry.key, now - call.queued) for entry in call.entries]
        # What is here is held first, so that making room for the rest can't evict it.
        held: dict[Key, None] = {}
        lead_ins = self._lead_ins_for(call)
        for entry in (*call.entries, *lead_ins):
            if entry.key in device and entry.key not in held:
                device.hit(entry)
                device.acquire(entry.key)
                held[entry.key] = None
        for entry in (*lead_ins, *call.entries):
            if entry.key not in held and device.admit(entry, held=True):
                held[entry.key] = None
                if call.measured:
                    self._filled_at[entry.key] = start + call.measured.first_token
        usable = [*places[: call.chain], "computed"].index("computed")
        modelled = self._run(call, start - call.queued, places, usable)
        first_token, end = modelled
        if call.measured:
            first_token, end = start + call.measured.first_token, start + call.measured.last_token
        if lead_ins:
            self._node.encoded.update(entry.key for entry in call.entries[call.chain :])
        for lead_in in lead_ins:
            if lead_in.key in held:
                del held[lead_in.key]
                self._advance(self._hold_until(lead_in.key, first_token))
        self._advance(self._live(call, list(held), first_token, end))
        return modelled

    def _lead_ins_for(self, call: TraceRequest) -> list[Entry]:
        """Those of the spans that no tier holds."""
        wanted = (
            self._lead_ins[entry.key]
            for entry in (call.entries[call.chain :] if self._lead_ins else ())
            if entry.key in self._lead_ins and entry.key not in self.device
            if not self._node.keeps(entry.key)
        )
        return list(dict.fromkeys(wanted))

    def _hold_until(self, key: Key, time: float) -> _Timeline:
        yield time
        self.device.release(key)

    def _place(self, key: Key, arrival: float) -> str:
        if key not in self.device:
            return self._node.find(key)
        # A server counts no hit on KV that was still being filled when the request came.
        return "device" if self._filled_at.get(key, arrival) <= arrival else "computed"

    def _wait_for_room(self, call: TraceRequest, now: float) -> float:
        """Brings the running requests up to the time that this one is admitted, and returns it."""
        running = self._running
        while running and (running[0][0] <= now or not self._has_room(call)):
            time, _, life = heapq.heappop(running)
            now = max(now, time)
            self._advance(life)
        return now

    def _has_room(self, call: TraceRequest) -> bool:
        device = self.device
        needed = (*call.entries, *self._lead_ins_for(call))
        entries = sum([entry.size for entry in needed if not device.in_use(entry.key)])
        private = self._pages(call.other_tokens + _steps(call))
        return entries + private <= device.available - self._promised

    def _advance(self, life: _Timeline) -> None:
        if (time := next(life, None)) is not None:
            heapq.heappush(self._running, (time, next(self._order), life))

    def _live(
        self, call: TraceRequest, held: list[Key], first_token: float, end: float
    ) -> _Timeline:
        device, steps = self.device, _steps(call)
        pages = min(self._pages(call.other_tokens + steps), device.available)
        private = min(self._pages(call.other_tokens or 1), pages)
        device.reserve(private)
        to_come = pages - private
        self._promised += to_come
        for page in range(pages):
            full_at_step = (page + 1) * self._block_tokens - call.other_tokens
            if full_at_step > steps:
                break
            yield first_token + (end - first_token) * max(0, full_at_step) / (steps or 1)
            if page < len(call.generated):
                device.unreserve(1)
                private -= 1
                device.admit(call.generated[page], held=True)
                held.append(call.generated[page].key)
            if to_come and full_at_step >= 0:
                device.reserve(1)
                private += 1
                to_come -= 1
                self._promised -= 1
        yield end
        device.unreserve(private)
        for key in reversed(held):
            device.release(key)

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self._block_tokens)


def _steps(call: TraceRequest) -> int:
    """The output tokens that take room: the last is never fed back."""
    return max(0, call.output_tokens - 1)
