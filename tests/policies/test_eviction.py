import functools
import random
import sys
import tracemalloc

import pytest

from affix.policies import Entry, PolicyError, make_policy
from affix.policies.cache import Cache
from affix.policies.eviction import history
from affix.policies.eviction.shadow import Scoreboard, Shadow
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


def best_of_the_three(trace, capacity, **settings):
    return max(hits(trace, name, capacity, **settings) for name in ("lru", "arc", "s3fifo"))


@pytest.mark.parametrize("spec", [*GENERATORS, "shift:period=100,documents=300"])
def test_adaptive_keeps_up_with_lru_arc_and_s3fifo(spec):
    trace = generate(spec, requests=1500, seed=3)
    for share in 0.05, 0.2:
        capacity = int(share * trace.footprint)
        best = best_of_the_three(trace, capacity)
        assert hits(trace, "adaptive:tolerance=1000", capacity) >= 0.97 * best
        # By default it first has to win what it stakes, which is much of so short a trace.
        least = max(0.87 * best, 0.98 * hits(trace, "lru", capacity))
        assert hits(trace, "adaptive", capacity) >= least


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.03, 0.1, 0.3])
def test_adaptive_keeps_up_on_agents_conversations(reference_dir, share):
    trace = read_once(reference_dir / "data/weka")
    capacity = int(share * trace.footprint)
    assert hits(trace, "adaptive", capacity) >= 0.98 * best_of_the_three(trace, capacity)


@pytest.mark.parametrize("name", ["learned", "lru", "arc", "s3fifo"])
def test_adaptive_hits_exactly_as_a_leader_that_stays(name):
    trace = generate("shift:period=200,documents=300", requests=600)
    assert hits(trace, f"adaptive:start={name},head_start=1000,tolerance=1000", 60) == hits(
        trace, name, 60
    )


def recent_ones_return(rng, requests):
    stack, usual = [], rng.choice([20, 100, 300])
    for key in range(requests):
        depth = int(rng.expovariate(1 / usual))
        stack.append(stack.pop(-1 - depth) if depth < len(stack) and key % 3 else key)
        yield stack[-1]


def a_loop_and_then_a_drift(rng, requests):
    """What wins the first part holds nothing that the second wants."""
    yield from (-1 - step % rng.choice([90, 91]) for step in range(requests // 4))
    yield from (step // 3 + rng.randrange(40) for step in range(requests))


@pytest.mark.parametrize("start", ["auto", "learned", "arc"])
@pytest.mark.parametrize("keys", [recent_ones_return, a_loop_and_then_a_drift])
def test_adaptive_never_trails_lru_by_more_than_its_tolerance(keys, start):
    """At every moment, and even behind a leader that it is told to trust."""
    for seed, capacity in enumerate([8, 40, 150]):
        names = f"adaptive:start={start},head_start=1000", "lru"
        caches = [Cache(capacity, make_policy(name, capacity), strict=True) for name in names]
        counts = [0, 0]
        for key in keys(random.Random(seed), 1500):
            for index, cache in enumerate(caches):
                counts[index] += key in cache
                (cache.hit if key in cache else cache.admit)(Entry(key))
            assert counts[0] >= counts[1] - max(0.015 * counts[1], 1)


@pytest.mark.parametrize("admission", ["classic", "engine"])
@pytest.mark.parametrize("spec", ["chat:think=5,turns=2", "chat:think=30,turns=8,blocks=1"])
def test_adaptive_keeps_up_with_lru_on_conversations_that_return_soon(spec, admission):
    trace = generate(spec, requests=400)
    for share in 0.1, 0.3:
        cases = (
            Case(policy, int(share * trace.footprint), admission=admission)
            for policy in ("adaptive", "lru")
        )
        adaptive, lru = (replay(trace, case)["usable_token_hits"] for case in cases)
        assert adaptive >= 0.98 * lru


def test_adaptive_leaves_s3fifo_early_when_documents_go_out_of_fashion():
    trace = generate("shift:period=250,documents=5000,skew=0.9", requests=2000)
    assert hits(trace, "lru", 1200) > 1.1 * hits(trace, "s3fifo", 1200)
    assert hits(trace, "adaptive", 1200) >= 0.97 * best_of_the_three(trace, 1200)


def test_adaptive_changes_its_leader_with_the_workload():
    rng = random.Random(0)
    drift = [step // 4 + rng.randrange(45) for step in range(3000)]
    loop = [-1 - step % 75 for step in range(4000)]
    trace = accesses(map(Entry, [*drift, *loop]))
    assert hits(trace, "adaptive", 50) > 1.1 * best_of_the_three(trace, 50)


def test_a_chain_is_kept_from_its_start_even_where_the_cache_does_not_insist():
    result = replay(generate("chat", requests=2000), Case("learned", 500))
    assert result["usable_token_hits"] > 0.98 * 512 * result["hits"]


def test_adaptive_learns_a_loop_that_defeats_lru():
    trace = accesses(Entry(step % 150) for step in range(4500))
    assert hits(trace, "lru", 100) == 0
    assert hits(trace, "adaptive", 100) > 0.7 * hits(trace, "belady", 100)


@pytest.mark.parametrize(("won", "lost", "lead"), [(1, 0, 0), (11, 9, 0), (8, 1, 7 * 320)])
def test_a_lead_counts_on_evidence_and_not_on_luck(won, lost, lead):
    scoreboard = Scoreboard(2)
    for gains in [(0, 320)] * won + [(320, 0)] * lost + [(320, 320)] * 5:
        scoreboard.record(gains, half_life=100)
    assert scoreboard.challenger(0) == (1, lead)


def test_a_shadow_has_only_the_room_that_the_real_cache_has():
    cache = Cache(6, make_policy("lru", 6))
    cache.admit(Entry("pinned"))
    cache.pin("pinned")
    cache.reserve(3)
    shadow = Shadow(make_policy("lru", 6), ())
    shadow.cache = cache
    for key in ["pinned", *"abcd"]:
        shadow.look_up(Entry(key))
        shadow.insert(Entry(key))
    assert [shadow.look_up(Entry(key)) for key in ["pinned", *"dcb"]] == [True] * 3 + [False]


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
from affix.policies.cache import LRU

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
