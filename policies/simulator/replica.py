"""One simulated replica and its node's lower tiers, over the cache that live tiers use."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from affix.policies.cache import Cache
from affix.policies.costs import Costs
from affix.policies.interface import Entry, Key
from affix.policies.simulator.trace import Call

MakeCache = Callable[[int, Callable[[Entry], None] | None], Cache]
"""Given a capacity and a callback for evictions."""

_tokens = attrgetter("cost")


def _by_place() -> dict[str, float]:
    return dict.fromkeys(("device", "host", "disk", "computed"), 0)


@dataclass(slots=True)
class Tally:
    hits: dict[str, float] = field(default_factory=_by_place)
    """Accesses by where they were found."""
    tokens: dict[str, float] = field(default_factory=_by_place)
    """Prompt tokens by where they came from. A block behind a missing one is computed."""
    moved: int = 0
    """Units of size loaded from lower tiers, or written to them."""


class Node:
    """Spans are written through to every tier. Prefix blocks sink a tier at each eviction."""

    def __init__(self, host: int, disk: int, make_cache: MakeCache, tally: Tally) -> None:
        self.tiers: dict[str, Cache] = {}
        self._tally = tally
        if host:
            self.tiers["host"] = make_cache(host, lambda entry: self._put("disk", entry))
        if disk:
            self.tiers["disk"] = make_cache(disk, None)

    def find(self, key: Key) -> str:
        for name, cache in self.tiers.items():
            if key in cache:
                return name
        return "computed"

    def load(self, entries: Sequence[Entry]) -> None:
        """A block read from the disk is promoted to the host tier."""
        on_disk = [entry for entry in entries if self.find(entry.key) == "disk"]
        for name, cache in self.tiers.items():
            if found := [entry for entry in entries if self.find(entry.key) == name]:
                cache.observe(found)
                for entry in found:
                    cache.hit(entry)
                    self._tally.moved += entry.size
        for entry in on_disk:
            self._put("host", entry)

    def write_through(self, entry: Entry) -> None:
        for name in self.tiers:
            self._put(name, entry)

    def spill(self, entry: Entry) -> None:
        self._put(next(iter(self.tiers)), entry)

    def _put(self, tier: str, entry: Entry) -> None:
        cache = self.tiers.get(tier)
        if cache is not None and entry.key not in cache:
            cache.observe([entry])
            if cache.admit(entry):
                self._tally.moved += entry.size


class Replica:
    """Takes each access on its own, as cache studies do, and prefills one request at a time."""

    def __init__(self, device: Cache, node: Node, costs: Costs, tally: Tally) -> None:
        self.device = device
        self.busy_seconds = 0.0
        self._node = node
        self._costs = costs
        self._rates = costs.seconds_per_token()
        self._tally = tally
        self._free_at = 0.0

    def serve(self, call: Call, now: float) -> tuple[float, float]:
        """Returns the times of the request's first and last tokens."""
        device, entries, chain = self.device, call.entries, call.chain
        resident, hit, admit = device.keys(), device.hit, device.admit
        find = self._node.find if self._node.tiers else None
        places = []
        device.observe(entries)
        for entry in entries:
            if entry.key in resident:
                hit(entry)
                places.append("device")
            else:
                places.append(find(entry.key) if find else "computed")
                admit(entry)
        if "computed" in places[:chain]:
            chain = places.index("computed")
        return self._run(call, now, places, chain)

    def _run(self, call: Call, now: float, places: list[str], usable: int) -> tuple[float, float]:
        """Does the accounts, given where each entry was and how many prefix blocks are of use."""
        tally = self._tally if call.query else Tally()
        hits, tokens, rates = tally.hits, tally.tokens, self._rates
        entries, chain = call.entries, call.chain
        computed = call.other_tokens + sum(map(_tokens, entries[usable:chain]))
        tokens["computed"] += computed
        work = computed * rates["computed"]
        for index in (*range(usable), *range(chain, len(entries))):
            place, cost = places[index], entries[index].cost
            tokens[place] += cost
            work += cost * rates[place]
        for place in set(places):
            hits[place] += places.count(place)
        if self._node.tiers:
            self._move(call, places, usable)
        self.busy_seconds += work
        self._free_at = work + (now if now > self._free_at else self._free_at)
        first_token = self._free_at + self._costs.request_seconds
        return first_token, first_token + call.output_tokens * self._costs.decode_seconds_per_token

    def _move(self, call: Call, places: list[str], usable: int) -> None:
        found = list(zip(call.entries, places, strict=True))
        spans = found[call.chain :]
        self._node.load([e for e, place in found[:usable] + spans if place in ("host", "disk")])
        for entry, place in spans:
            if place == "computed":
                self._node.write_through(entry)


class HoldingReplica(Replica):
    """Admits as the engine does: a request waits for room, and holds its entries until it ends."""

    def __init__(
        self, device: Cache, node: Node, costs: Costs, tally: Tally, block_tokens: int
    ) -> None:
        super().__init__(device, node, costs, tally)
        self._block_tokens = block_tokens
        self._running: list[tuple[float, int, Call, list[Key], int]] = []
        self._order = count()
        self._filled_at: dict[Key, float] = {}

    def serve(self, call: Call, now: float) -> tuple[float, float]:
        device = self.device
        private = -(-(call.other_tokens + call.output_tokens) // self._block_tokens)
        device.observe(call.entries)
        start = self._wait_for_room(call, private, now)
        places = [
            "device" if entry.key in device else self._node.find(entry.key)
            for entry in call.entries
        ]
        # What is here is held first, so that making room for the rest can't evict it.
        held = {}
        for entry in call.entries:
            if entry.key in device and entry.key not in held:
                device.hit(entry)
                device.acquire(entry.key)
                held[entry.key] = False
        for entry in call.entries:
            if entry.key not in held and device.admit(entry, held=True):
                held[entry.key] = True
        reserved = min(private, device.available)
        device.reserve(reserved)
        if call.measured:
            self._discount_unfilled(call, now, places, [key for key in held if held[key]])
        usable = [*places[: call.chain], "computed"].index("computed")
        first_token, end = self._run(call, start, places, usable)
        # A recorded request holds its pages for as long as it really did.
        until = max(start, now + call.measured[1]) if call.measured else end
        heapq.heappush(self._running, (until, next(self._order), call, list(held), reserved))
        return first_token, end

    def _wait_for_room(self, call: Call, private: int, now: float) -> float:
        device, running = self.device, self._running
        while running and (
            running[0][0] <= now
            or device.available
            < private + sum([e.size for e in call.entries if not device.in_use(e.key)])
        ):
            end, _, finished, keys, reserved = heapq.heappop(running)
            now = max(now, end)
            device.unreserve(reserved)
            keys += [page.key for page in finished.generated if device.admit(page, held=True)]
            for key in reversed(keys):
                device.release(key)
        return now

    def _discount_unfilled(self, call: Call, now: float, places: list[str], new: list[Key]) -> None:
        """A server counts no hit on KV that was still being computed when the request came."""
        assert call.measured
        for index, entry in enumerate(call.entries):
            if places[index] == "device" and self._filled_at.get(entry.key, now) > now:
                places[index] = "computed"
        # The ingress timed this, and a later request has the same way to go to the replica.
        filled = now + call.measured[0] - self._costs.request_seconds
        self._filled_at.update(dict.fromkeys(new, filled))
