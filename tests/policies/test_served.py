"""A server says which policy each tier runs, and when one has failed."""

import re
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from affix.cluster.cli import main
from affix.kvstore.tiers.store import LocalStore
from affix.policies.cache import FIFO
from support.http_calls import complete, fresh, span, text
from support.local_server import local_server
from support.tiny_models import tiny_model
from support.waiting import wait_for


class Brittle(FIFO):
    def __init__(self, capacity, above: int = 0):
        super().__init__(capacity)
        self.breaks = capacity > above

    def insert(self, entry):
        if self.breaks:
            raise RuntimeError("no\x1b[2Jluck")
        super().insert(entry)


def shown(server, capsys):
    """Each tier's policy and whether it fell back, which the three places must agree on."""
    cluster = server.http.get("/v1/cluster").json()
    states = {"device": cluster["replicas"][0]["eviction"]}
    states |= {tier["tier"]: tier["eviction"] for tier in cluster["tiers"]}
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = {family.name: family.samples for family in families}
    assert {
        s.labels["tier"]: (s.labels["policy"], s.labels["configured"])
        for s in samples["affix:tier_policy"]
    } == {tier: (state["policy"], state["configured"]) for tier, state in states.items()}
    failed = {s.labels["tier"]: s.value for s in samples["affix:tier_policy_fallback"]}
    assert failed == {tier: bool(state["error"]) for tier, state in states.items()}

    assert main(["status", "--url", server.url]) == 0
    printed = capsys.readouterr().out
    for row, state in zip(("local", "host", "disk"), states.values(), strict=True):
        cell = state["policy"] + (" (fallback)" if state["error"] else "")
        assert re.search(rf"(?m)^{row} .*  {re.escape(cell)}$", printed)
    return {tier: state["policy"] for tier, state in states.items()}, printed


@pytest.fixture
def store(tmp_path):
    """Only its disk tier is large enough to break the policy."""
    with closing(LocalStore(2**22, 2**23, tmp_path, f"{__name__}:Brittle:above={2**22}")) as store:
        yield store


def test_a_fall_back_to_lru_shows_for_the_tiers_that_fell(store, capsys):
    device, lower = f"{__name__}:Brittle", f"{__name__}:Brittle:above={2**22}"
    with local_server(tiny_model("llama"), engine={"eviction": device}, store=store) as server:
        policies, printed = shown(server, capsys)
        assert policies == {"device": device, "host": lower, "disk": lower}
        assert "fell back" not in printed

        complete(server, [span(fresh(100)), text("?")])
        wait_for(lambda: all(tier.entries for tier in store.state()))
        wait_for(lambda: server.replica()["eviction"]["error"])
        policies, printed = shown(server, capsys)

    assert policies == {"device": "lru", "host": lower, "disk": "lru"}
    assert f"The device of replica local fell back from {device} to LRU" in printed
    assert r"Brittle failed in insert(): RuntimeError: no\x1b[2Jluck" in printed
