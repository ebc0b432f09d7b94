"""One simulated replica and its node's lower tiers, over the cache that live tiers use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter

from affix.policies.cache import Cache
from affix.policies.costs import Costs
from affix.policies.interface import Entry, Key
from affix.policies.simulator.trace import TraceRequest

MakeCache = Callable[[int, Callable[[Entry], None] | None], Cache]
"""Given a capacity and a callback for evictions."""
Copies = dict[Key, list["SimulatedNode"]]
"""The node of each copy in the cluster's lower tiers."""

TIERS = ("device", "host", "disk", "remote")
"""The last is any tier of another node."""

_tokens = attrgetter("cost")


def _by_place() -> dict[str, float]:
    return dict.fromkeys((*TIERS, "computed"), 0)


@dataclass(slots=True)
class Tally:
    hits: dict[str, float] = field(default_factory=_by_place)
    """Accesses by where they were found."""
    tokens: dict[str, float] = field(default_factory=_by_place)
    """Prompt tokens by where they came from. A block behind a missing one is computed."""
    moved: int = 0
    """Units of size loaded from lower tiers, or written to them."""


class SimulatedNode:
    """Spans are written through to every tier. Prefix blocks sink a tier at each eviction."""

    def __init__(
        self, host: int, disk: int, make_cache: MakeCache, tally: Tally, copies: Copies
    ) -> None:
        self.tiers: dict[str, Cache] = {}
        self.encoded: set[Key] = set()
        """The spans that have been computed behind a lead-in."""
        self._tally = tally
        self._copies = copies
        for name, capacity in ("host", host), ("disk", disk):
            if capacity:
                self.tiers[name] = make_cache(capacity, partial(self._evicted, name))

    def find(self, key: Key) -> str:
        for name, cache in self.tiers.items():
            if key in cache:
                return name
        return "remote" if key in self._copies else "computed"

    def keeps(self, key: Key) -> bool:
        """A replay of the device alone takes it that the server's lower tiers lose no span."""
        return self.find(key) != "computed" if self.tiers else key in self.encoded

    def load(self, entries: Sequence[Entry]) -> None:
        """A block read from the disk is promoted to the host tier. Another node's isn't kept."""
        by_holder: dict[SimulatedNode, list[Entry]] = {}
        for entry in entries:
            if self.find(entry.key) == "remote":
                by_holder.setdefault(self._copies[entry.key][0], []).append(entry)
        for holder, found in by_holder.items():
            holder.load(found)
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
        if self.find(entry.key) != "remote":
            self._put(next(iter(self.tiers)), entry)

    def _evicted(self, tier: str, entry: Entry) -> None:
        self._copies[entry.key].remove(self)
        if not self._copies[entry.key]:
            del self._copies[entry.key]
        if tier == "host":
            self._put("disk", entry)

    def _put(self, tier: str, entry: Entry) -> None:
        cache = self.tiers.get(tier)
        if cache is not None and entry.key not in cache:
            cache.observe([entry])
            if cache.admit(entry):
                self._copies.setdefault(entry.key, []).append(self)
                self._tally.moved += entry.size


class SimulatedReplica:
    """Takes each access on its own, as cache studies do, and prefills one request at a time."""

    def __init__(self, device: Cache, node: SimulatedNode, costs: Costs, tally: Tally) -> None:
        self.device = device
        self.busy_seconds = 0.0
        self._node = node
        self._costs = costs
        self._rates = costs.seconds_per_token()
        self._tally = tally
        self._free_at = 0.0

    def serve(self, call: TraceRequest, now: float) -> tuple[float, float]:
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

    def _run(
        self, call: TraceRequest, now: float, places: list[str], usable: int
    ) -> tuple[float, float]:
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

    def _move(self, call: TraceRequest, places: list[str], usable: int) -> None:
        found = list(zip(call.entries, places, strict=True))
        spans = found[call.chain :]
        self._node.load([e for e, place in found[:usable] + spans if place in TIERS[1:]])
        for entry, place in spans:
            if place == "computed":
                self._node.write_through(entry)
