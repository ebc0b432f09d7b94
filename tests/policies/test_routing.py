from collections import Counter
from types import SimpleNamespace

import pytest

from affix.policies import PolicyError
from affix.policies.costs import Costs
from affix.policies.routing import ROUTING_POLICIES, Choice, Fleet, ReplicaView, Router, make_router
from affix.policies.simulator import Case, generate, replay


def request(spans="", prefix="", tokens=1000, question=20):
    """A piece for each letter."""
    return SimpleNamespace(
        spans=[SimpleNamespace(key=key, tokens=tokens) for key in spans],
        prefix=[SimpleNamespace(key=key, tokens=tokens) for key in prefix],
        private_tokens=question + tokens * len(prefix),
    )


def fleet_of(routing="ttft", clock=lambda: 0.0, stored=None, **devices):
    """`stored` has the nodes and tiers that hold each key."""
    holders = None if stored is None else lambda key: stored.get(key, ())
    fleet = Fleet(make_router(routing), clock=clock, strict=True, holders=holders)
    for name, keys in devices.items():
        fleet.join(name, epoch=1, node=name)
        fleet.report_changes(name, 1, set(keys), set())
    return fleet


def test_spans_count_at_any_position_but_not_for_prefix_routers():
    assert fleet_of(a="x", b="yz").route(request("xyz")).replica == "b"
    for routing in "prefix", "sglang", "dynamo":
        assert fleet_of(routing, a="yz", b="x").route(request("xyz")).replica == "b"


def test_prefix_routers_match_the_order_that_they_sent():
    fleet = fleet_of("prefix", a="xy", b="xy")
    fleet.finished(fleet.route(request("xy"), among=["b"]))
    fleet.finished(fleet.route(request("yx"), among=["a"]))
    assert [fleet.route(request(spans)).replica for spans in ("xy", "xy", "yx")] == list("bba")


def test_a_prefix_counts_only_up_to_its_first_gap():
    ticket = fleet_of(a="qrs", b="p").route(request(prefix="pqrs"))
    assert (ticket.replica, ticket.reason) == ("b", "device")


def test_nearer_tiers_are_preferred():
    stored = {"x": [("b", "disk"), ("c", "host")]}
    fleet = fleet_of(stored=stored, a="", b="", c="", d="x")
    assert fleet.replicas["a"].locate("x") == "remote"
    picks = []
    for among in "abcd", "abc", "ab":
        ticket = fleet.route(request("x"), among)
        picks.append((ticket.replica, ticket.reason))
        fleet.finished(ticket)
    assert picks == [("d", "device"), ("c", "host"), ("b", "disk")]
    stored.clear()
    assert fleet.route(request("x"), "a").reason == "load"


def test_queued_work_outweighs_a_cached_span_until_its_first_token():
    fleet = fleet_of(a="x", b="")
    long_prompt = fleet.route(request(question=5000), among=["a"])
    ticket = fleet.route(request("x"))
    assert (ticket.replica, ticket.reason) == ("b", "spread")
    fleet.finished(ticket)
    fleet.started(long_prompt)
    assert fleet.route(request("x")).replica == "a"


def test_load_from_another_router_counts():
    fleet = fleet_of(a="x", b="")
    fleet.report_others("a", 1, 5000)
    assert fleet.route(request("x")).replica == "b"


def test_a_span_just_sent_counts_until_a_report_could_have_shown_it():
    now = [0.0]
    fleet = fleet_of(clock=lambda: now[0], a="", b="")
    first = fleet.route(request("x"))
    fleet.report_changes(first.replica, 1, set(), set())
    second = fleet.route(request("x"))
    assert (second.replica, second.reason) == (first.replica, "device")
    for ticket in first, second:
        fleet.started(ticket)
        fleet.finished(ticket)
    assert fleet.replicas[first.replica].locate("x") == "device"
    now[0] = 10.0
    assert fleet.route(request("x")).reason == "load"


def test_a_hot_span_spreads_and_counters_return_to_zero():
    fleet = fleet_of(a="x", b="")
    tickets = []
    while not fleet.decisions["spread"] and len(tickets) < 20:
        tickets.append(fleet.route(request("x", tokens=4000)))
    assert len(tickets) > 4 and tickets[-1].replica == "b"
    fleet.started(tickets[-1])
    tickets += [fleet.route(request("x", tokens=4000)) for _ in range(64 - len(tickets))]
    assert min(Counter(ticket.replica for ticket in tickets).values()) >= 24
    for ticket in tickets * 2:
        fleet.finished(ticket)
    for view in fleet.replicas.values():
        assert (view.requests, view.queued_tokens, view.active_tokens) == (0, 0, 0)
    # Only the request that got as far as a token has left its span anywhere.
    assert [view.sent for view in fleet.replicas.values()] == [{}, {"x": 1}]


def test_a_late_report_from_an_old_life_earns_no_credit():
    fleet = fleet_of(a="x", b="")
    old = fleet.route(request("x"))
    fleet.join("a", epoch=2)
    assert not fleet.report_changes("a", 1, {"x"}, set())
    fleet.started(old)
    fleet.finished(old)
    assert (fleet.replicas["a"].locate("x"), fleet.replicas["a"].requests) == ("computed", 0)
    fleet.leave("a")
    assert not fleet.report_changes("a", 2, {"x"}, set())
    with pytest.raises(LookupError):
        fleet.route(request("x"), among=["a"])


def test_round_robin_and_least_loaded():
    fleet = fleet_of("round-robin", a="x", b="", c="")
    assert [fleet.route(request("x")).replica for _ in range(4)] == list("abca")
    fleet = fleet_of("least-loaded", a="x", b="")
    fleet.route(request(), among=["a"])
    assert fleet.route(request("x")).replica == "b"


@pytest.mark.parametrize(("active_tokens", "expected"), [(400, "host"), (600, "disk")])
def test_dynamo_credits_the_host_three_quarters_and_the_disk_one(active_tokens, expected):
    stored = {"p": [("host", "host"), ("disk", "disk")]}
    fleet = fleet_of("dynamo", stored=stored, host="", disk="")
    fleet.started(fleet.route(request(question=active_tokens), among=["host"]))
    assert fleet.route(request(prefix="p")).replica == expected


@pytest.mark.parametrize(
    ("question", "loads", "reason"),
    [
        (2300, (64, 0), "prefix"),
        (2400, (64, 0), "least-loaded"),
        (20, (65, 0), "imbalance"),
        (20, (270, 200), "prefix"),
    ],
)
def test_sglang_thresholds(question, loads, reason):
    fleet = fleet_of("sglang", a="p", b="")
    for name, load in zip("ab", loads, strict=True):
        fleet.report_others(name, load, 0)
    ticket = fleet.route(request(prefix="p", question=question))
    assert (ticket.reason, ticket.replica) == (reason, "a" if reason == "prefix" else "b")


class Inventive(Router):
    def choose(self, request, fleet):
        return Choice(ReplicaView("a"), "made up")


def test_a_faulty_router_is_an_error_or_is_replaced(caplog):
    strict, live = Fleet(Inventive(), strict=True), Fleet(Inventive())
    for fleet in strict, live:
        fleet.join("a")
    with pytest.raises(PolicyError, match=r"Inventive failed.*isn't a candidate"):
        strict.route(request())
    assert [live.route(request()).reason for _ in range(2)] == ["fallback"] * 2
    assert len(caplog.records) == 1


@pytest.mark.parametrize("per_request", [1, 3])
def test_two_replicas_partition_a_working_set_of_one_and_a_half_caches(per_request):
    trace = generate(f"rag:documents=24,blocks=1,per_request={per_request},rate=20", 1500)
    results = {
        routing: replay(trace, Case("lru", 16, 100, replicas=2, routing=routing), Costs())
        for routing in ROUTING_POLICIES
    }
    ours = results.pop("ttft")
    assert ours["device_hits"] > (0.97 if per_request == 1 else 0.9) * ours["accesses"]
    if per_request == 3:
        for other in results.values():
            assert ours["device_hits"] > other["device_hits"]
            assert ours["modelled_ttft_p95_ms"] <= other["modelled_ttft_p95_ms"] + 1e-6


def large_fleet(stored=None, **devices):
    """500 replicas, ten to a node. All hold the page p, and those named hold more."""
    fleet = Fleet(make_router("ttft"), strict=True, holders=lambda key: (stored or {}).get(key, ()))
    for number in range(500):
        fleet.join(name := f"r{number}", node=f"n{number // 10}")
        fleet.report_changes(name, 0, {"p", *devices.get(name, "")}, set())
    return fleet


def test_a_large_fleet_finds_the_best_holder_among_a_few(monkeypatch):
    scattered = {f"r{number}": "xyz"[number % 3] for number in range(100, 250)}
    fleet = large_fleet({"h": [("n33", "host")]}, r7="xyz", r8="q", r9="qrs", r10="w", **scattered)
    weighed, locate = set(), ReplicaView.locate
    monkeypatch.setattr(ReplicaView, "locate", lambda r, key: weighed.add(r.id) or locate(r, key))
    assert fleet.route(request("xyz")).replica == "r7"
    assert len(weighed) < 32
    assert fleet.route(request(prefix="pqrst")).replica == "r9"
    assert fleet.route(request("h", prefix="p")).replica[:3] == "r33"
    assert fleet.route(request("n")).replica == fleet.route(request("n")).replica

    fleet.report_changes("r10", 0, set(), {"w"})
    fleet.leave("r7")
    assert fleet.route(request("w")).reason == "load"
    assert fleet.route(request("xyz")).replica in scattered


def test_a_large_fleet_spreads_a_common_opening_and_finds_the_last_with_room():
    fleet = large_fleet()
    loads = Counter(fleet.route(request(prefix="p")).replica for _ in range(1000))
    assert max(loads.values()) <= 4
    assert fleet.route(request(prefix="p"), eligible="r321".__eq__).replica == "r321"


def test_a_request_queues_for_a_device_hit_only_where_loading_would_take_longer():
    for prefill_seconds, expected in [(1e-4, "a"), (1e-2, "b")]:
        fleet = fleet_of(stored={key: [("b", "host")] for key in "xyz"}, a="xyz", b="")
        fleet.report_changes("a", 1, set(), set(), prefill_seconds)
        fleet.route(request(question=30), among=["a"])
        assert fleet.route(request("xyz", tokens=200)).replica == expected
