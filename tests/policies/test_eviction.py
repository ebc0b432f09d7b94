import functools
import random
import sys
import tracemalloc

import pytest

from affix.policies import Entry, PolicyError, make_policy
from affix.policies.cache import Cache
from affix.policies.eviction import history
from affix.policies.eviction.shadow import ShadowLRU
from affix.policies.simulator import Case, generate, read_trace, replay
from affix.policies.simulator.generators import GENERATORS
from affix.policies.simulator.trace import Trace, TraceRequest, chain

CAPACITIES = (1000, 5000, 20000)
# libCacheSim 0.3.5 with its default parameters.
REFERENCE_HITS = {
    "fifo": (12559, 30780, 76718),
    "lru": (12831, 31840, 82939),
    "lfu": (13871, 26626, 60553),
    "sieve": (13871, 26626, 60553),
    "arc": (15275, 32777, 83435),
    "s3fifo": (15676, 41650, 66130),
    "belady": (54994, 98444, 105710),
}
BEST_ONLINE_HITS = (15719, 42206, 83435)

read_once = functools.cache(read_trace)


@pytest.fixture
def mooncake(reference_dir):
    return read_once(reference_dir / "data/mooncake/conversation_trace.jsonl")


def hits(trace, policy, capacity, **settings):
    return replay(trace, Case(policy, capacity, **settings))["hits"]


def accesses(entries):
    return Trace([TraceRequest(None, (entry,)) for entry in entries])


def survivors(policy, capacity, entries):
    cache = Cache(capacity, make_policy(policy, capacity), strict=True)
    for entry in entries:
        (cache.hit if entry.key in cache else cache.admit)(entry)
    return set(cache.keys())


@pytest.mark.parametrize("policy", REFERENCE_HITS)
def test_hits_equal_the_reference(mooncake, policy):
    assert hits(mooncake, policy, 5000) == REFERENCE_HITS[policy][1]


@pytest.mark.slow
@pytest.mark.parametrize("policy", REFERENCE_HITS)
def test_hits_equal_the_reference_at_the_other_capacities(mooncake, policy):
    assert (
        tuple(hits(mooncake, policy, size) for size in CAPACITIES[::2])
        == REFERENCE_HITS[policy][::2]
    )


@pytest.mark.parametrize(("index", "margin"), [(0, 1.1), (1, 1.1), (2, 1.03)])
@pytest.mark.slow
def test_adaptive_beats_the_best_online_policy(mooncake, index, margin):
    assert hits(mooncake, "adaptive", CAPACITIES[index]) >= margin * BEST_ONLINE_HITS[index]


@pytest.mark.parametrize("spec", [*GENERATORS, "shift:period=100,documents=300"])
def test_adaptive_keeps_up_with_lru(spec):
    trace = generate(spec, requests=1500, seed=3)
    for share in 0.05, 0.2:
        capacity = int(share * trace.footprint)
        assert hits(trace, "adaptive", capacity) >= 0.98 * hits(trace, "lru", capacity)


def test_adaptive_learns_a_loop_that_defeats_lru():
    trace = accesses(Entry(step % 150) for step in range(4500))
    assert hits(trace, "lru", 100) == 0
    assert hits(trace, "adaptive", 100) > 0.7 * hits(trace, "belady", 100)


@pytest.mark.parametrize(("lost_requests", "yields"), [(1, False), (2, False), (8, True)])
def test_adaptive_yields_to_lru_on_evidence_and_not_on_luck(lost_requests, yields):
    shadow = ShadowLRU()
    for we_hit in [False] + [True] * 5 + [False] * lost_requests:
        for block in chain(range(20), 16):
            shadow.access(block, we_hit)
        shadow.next_request(room=20)
    assert shadow.is_ahead == yields


def test_adaptive_has_bounded_memory(monkeypatch):
    monkeypatch.setattr(history, "_LEAST_KEYS", 512)
    cache = Cache(64, make_policy("adaptive", 64), strict=True)

    def memory_after(requests):
        for request in requests:
            blocks = chain(range(4 * request, 4 * request + 6), 16)
            cache.observe(blocks)
            for block in blocks:
                (cache.hit if block.key in cache else cache.admit)(block)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert memory_after(range(600)) * 1.3 > memory_after(range(600, 2400))
    finally:
        tracemalloc.stop()


def test_belady_equals_exhaustive_search():
    @functools.cache
    def most_hits(keys, held):
        if not keys:
            return 0
        if keys[0] in held:
            return 1 + most_hits(keys[1:], held)
        kept = [held - {victim} for victim in held] if len(held) == 3 else [held]
        return max(most_hits(keys[1:], others | {keys[0]}) for others in kept)

    for seed in range(20):
        keys = tuple(random.Random(seed).choices(range(6), k=30))
        # Five to a request, with repeats.
        calls = [TraceRequest(None, tuple(map(Entry, keys[at : at + 5]))) for at in range(0, 30, 5)]
        assert hits(Trace(calls), "belady", 3) == most_hits(keys, frozenset())


def test_belady_leads_across_replicas_too():
    trace = generate("rag:documents=200", requests=500)
    settings = {"replicas": 3, "routing": "round-robin"}
    assert hits(trace, "belady", 40, **settings) > 1.1 * hits(trace, "lru", 40, **settings)


def test_gdsf_keeps_what_is_dear_for_its_size():
    entries = [Entry("dear", 1, 50), Entry("bulky", 4, 60), Entry("new", 1, 20)]
    assert survivors("gdsf", 5, entries) == {"dear", "new"}
    assert survivors("lru", 5, entries) == {"bulky", "new"}


def test_the_schema_policy_keeps_a_unions_favourite():
    entries = [Entry(key, group="city") for key in ["oslo"] * 9 + ["lima", "rome", "kyiv", "baku"]]
    assert "oslo" in survivors("schema", 3, entries)
    plain = [entry._replace(group=None) for entry in entries]
    assert survivors("schema", 3, plain) == survivors("lru", 3, plain) == {"rome", "kyiv", "baku"}


PLUGIN = """
from affix.policies import EvictionPolicy
from affix.policies.eviction.queues import LRU

class Newest(LRU):
    def evict(self):
        return self._queue.popitem()[0]

class Partial(EvictionPolicy):
    def insert(self, entry): ...
    def hit(self, entry): ...

class NoCapacity(LRU):
    def __init__(self): ...

class Unrelated: ...
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    (tmp_path / "my_policies.py").write_text(PLUGIN)
    metadata = tmp_path / "mine-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[affix.eviction]\nnewest = my_policies:Newest\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_policies", None)


@pytest.mark.parametrize("name", ["my_policies:Newest", "newest"])
def test_plugins_load_by_import_path_and_entry_point(plugin, name):
    assert survivors(name, 2, map(Entry, "abcd")) == {"a", "d"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lur", "unknown eviction policy 'lur': choose from fifo, lru.*newest"),
        ("nowhere:Policy", "No module named 'nowhere'"),
        ("my_policies:Absent", "no attribute 'Absent'"),
        ("my_policies:Partial", r"must define evict\(\), remove\(\)"),
        ("my_policies:NoCapacity", r"failed in __init__\(\)"),
        ("my_policies:Unrelated", "must be a subclass of EvictionPolicy"),
        ("belady", "only `affix simulate`"),
    ],
)
def test_a_policy_that_cannot_load_says_why(plugin, name, message):
    with pytest.raises(PolicyError, match=message):
        make_policy(name, 10)
