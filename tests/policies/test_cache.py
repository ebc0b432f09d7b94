import logging
import random

import pytest

from affix.policies import Entry, PolicyError, make_policy
from affix.policies.cache import LRU, Cache
from affix.policies.eviction import EVICTION_POLICIES
from affix.policies.simulator.trace import chain
from affix.utils.sizes import format_size, parse_size

ONLINE = [name for name in EVICTION_POLICIES if name != "belady"]
ONLINE += [f"adaptive:start={name},head_start=0,memory=9" for name in ("lru", "arc", "s3fifo")]


def churn(policy, seed, steps=1500):
    """Random operations, checked after each against plain sets. Returns the cache."""
    rng = random.Random(seed)
    # Parents are arbitrary, so some are absent and some form cycles.
    entries = [
        Entry(key, rng.randint(1, 6), rng.randint(0, 9), rng.choice([None, rng.randrange(60)]))
        for key in range(50)
    ]
    entries = [entry._replace(group=entry.key % 3 or None) for entry in entries]
    resident, held, pins, reserved = set(), [], set(), 0

    def evicted(entry):
        assert entry.key not in held and entry.key not in pins
        resident.remove(entry.key)

    cache = Cache(40, policy, evicted)
    for _ in range(steps):
        request = rng.sample(entries, rng.randint(1, 3))
        entry, action = request[0], rng.random()
        room = 40 - reserved - sum(entries[key].size for key in {*held, *pins})
        assert cache.available == room
        before = set(resident)
        if action < 0.5:
            if rng.random() < 0.8:
                cache.observe(request)
            if entry.key in resident:
                cache.hit(entry)
            elif cache.admit(entry):
                resident.add(entry.key)
            else:
                assert entry.size > room and resident == before
        elif action < 0.62 and entry.key in resident:
            cache.acquire(entry.key)
            held.append(entry.key)
        elif action < 0.72 and held:
            cache.release(held.pop(rng.randrange(len(held))))
        elif action < 0.76 and entry.key in resident:
            cache.pin(entry.key)
            pins.add(entry.key)
        elif action < 0.8 and pins:
            cache.unpin(pins.pop())
        elif action < 0.86 and entry.key not in held:
            cache.remove(entry.key)
            resident.discard(entry.key)
            pins.discard(entry.key)
        elif action < 0.93:
            size = rng.randint(1, 30)
            assert cache.reserve(size) == (size <= room)
            assert size <= room or resident == before
            reserved += size * (size <= room)
        else:
            cache.unreserve(reserved)
            reserved = 0
        assert set(cache.keys()) == resident
        assert cache.used == sum(entries[key].size for key in resident) <= 40 - reserved
        assert cache.pinned == sum(entries[key].size for key in pins)
    return cache


@pytest.mark.parametrize("name", ONLINE)
def test_every_policy_keeps_the_accounts(name):
    for seed in range(3):
        cache = churn(make_policy(name, 40), seed)
        assert cache.policy_error is None
        assert cache.evictions > 50


@pytest.mark.parametrize("name", ONLINE)
def test_chains_go_tail_first(name):
    gone = []
    cache = Cache(6, make_policy(name, 6), lambda entry: gone.append(entry.key), strict=True)
    blocks = chain(range(6), 16)
    cache.observe(blocks)
    for block in blocks:
        cache.admit(block)
    assert cache.reserve(6)
    assert gone == [5, 4, 3, 2, 1, 0]


def test_pinned_entries_are_passed_over_once_not_at_every_eviction():
    class Counting(LRU):
        asked = 0

        def evict(self):
            self.asked += 1
            return super().evict()

    policy = Counting(101)
    cache = Cache(101, policy)
    for key in range(1101):
        cache.admit(Entry(key))
        if key < 100:
            cache.pin(key)
    assert policy.asked == 100 + cache.evictions == 1100


def test_an_entry_in_use_cannot_be_removed():
    cache = Cache(1, LRU(1))
    cache.admit(Entry("a"), held=True)
    with pytest.raises(ValueError, match="in use"):
        cache.remove("a")
    assert "a" in cache


def faulty(method, behaviour):
    def misbehave(self, *arguments):
        self.calls = getattr(self, "calls", 0) + 1
        return behaviour() if self.calls > 3 else getattr(LRU, method)(self, *arguments)

    return type("Faulty", (LRU,), {method: misbehave})(40)


FAULTS = [
    *[(m, lambda: 1 / 0) for m in ("observe", "miss", "insert", "hit", "evict", "remove")],
    ("release", lambda: 1 / 0),
    ("restore", lambda: 1 / 0),
    ("insert", lambda: None),
    ("evict", lambda: None),
    ("evict", lambda: []),
    ("evict", lambda: 7),
]


@pytest.mark.parametrize(("method", "behaviour"), FAULTS)
def test_a_faulty_policy_is_replaced_and_the_cache_stays_right(method, behaviour, caplog):
    with caplog.at_level(logging.ERROR):
        cache = churn(faulty(method, behaviour), seed=1)
    assert "Faulty failed in" in str(cache.policy_error)
    assert len(caplog.records) == 1


def test_a_strict_cache_raises_and_stays_usable():
    cache = Cache(2, faulty("evict", lambda: "stranger"), strict=True)
    with pytest.raises(PolicyError, match=r"Faulty failed in evict\(\).*'stranger'"):
        for key in range(10):
            cache.admit(Entry(key))
    assert cache.admit(Entry("next"))
    assert (cache.used, set(cache.keys())) == (2, {4, "next"})


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 512 << 20), ("1.5 gb", 1_500_000_000), ("2Gi", 2 << 30), (" 0 ", 0), (7, 7)],
)
def test_sizes(text, size):
    assert parse_size(text) == size
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.01)


@pytest.mark.parametrize("text", ["", "-1", "1.5", "MiB", "1,5GiB", "3 bananas"])
def test_bad_sizes(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)
