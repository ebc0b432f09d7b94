"""The Cluster screen."""

import pytest
from playwright.sync_api import expect

from affix.policies.cache import LRU
from support.console import MARKUP, go_to, put_collection, put_schema, rows, run, visit
from support.http_calls import complete, span, text
from support.local_server import local_server
from support.tiny_models import tiny_model

pytestmark = pytest.mark.slow


class Broken(LRU):
    def insert(self, entry):
        raise RuntimeError(MARKUP)


def test_it_follows_the_server(page, server):
    declared = server.http.post("/v1/spans", json={"text": MARKUP, "pin": True}).json()
    complete(server, [{"type": "span", "id": declared["id"]}, text("Why?")])
    page.get_by_label("Filter spans").fill("onerror")
    for words in (MARKUP, "pinned", "device · local", "host · local", "disk · local"):
        expect(rows(page, "#spans")).to_contain_text(words)
    cluster = server.http.get("/v1/cluster").json()
    expect(page.locator("#figures strong").first).to_have_text(
        f"{cluster['cache']['hit_rate']:.1%}"
    )
    expect(page.locator("#figures")).to_contain_text(f"pid {cluster['ingresses'][0]['pid']}")
    host = rows(page, "#tiers").first
    expect(host).to_contain_text("of 16 MiB")
    policy = cluster["tiers"][0]["eviction"]["policy"]
    expect(host.locator("[data-heading=Policy]")).to_have_text(policy)
    server.http.delete(f"/v1/spans/{declared['id']}")
    expect(page.locator("#spans")).to_have_text("No span matches.")


def test_spans_have_their_names_and_lengths_and_are_found_by_tier(page, server):
    put_schema(server, "warm", "A module.", warm=True)
    put_schema(server, "cold", "Another module.")
    put_collection(server, "island", {"sea/ferry.txt": "A stored document."}, warm=True)
    complete(server, [span("Sent inline."), text("Why?")], span_encoding="head")
    for search, content, words in [
        ("disk schema", "warm: note", "A module."),
        ("not cached", "cold: note", "Another module."),
        ("HOST ferry", "island: sea/ferry.txt", "A stored document."),
        ("inline device", "unnamed", "Sent inline."),
    ]:
        page.get_by_label("Filter spans").fill(search)
        expect(page.locator("#spans [data-heading=Content]")).to_have_text([content])
        expect(page.locator("#spans [data-heading=Tokens]")).to_have_text(str(len(words)))


def test_a_hybrids_running_states_have_a_meter_of_their_own(browser):
    with local_server(tiny_model("qwen3_5_text")) as server, visit(browser, server) as page:
        meters = page.locator("#replicas .meter")
        expect(meters).to_contain_text([" cached, of ", "Running states: 0 B in use of "])


def test_two_replicas_each_show_their_spans_and_their_policy(browser):
    broken = {"eviction": f"{__name__}:Broken"}
    with (
        local_server(tiny_model("llama"), engine=broken, more_engines=[broken]) as server,
        visit(browser, server) as page,
    ):
        expect(rows(page, "#replicas")).to_have_count(2)
        go_to(page, "Playground")
        page.get_by_label("Max tokens").fill("2")
        run(page, "encoded its spans")
        reused, _ = run(page, "With reuse")
        holder, other = sorted(
            server.http.get("/v1/cluster").json()["replicas"], key=lambda each: -len(each["spans"])
        )
        expect(reused.locator(".chip")).to_have_text(
            ["3 spans from device", f"replica {holder['id']}"]
        )
        go_to(page, "Cluster")
        places = page.locator("#spans [data-heading='Held in']")
        expect(places).to_have_text([f"device · {holder['id']}"] * 3)
        fallen = (
            rows(page, "#replicas")
            .filter(has=page.get_by_title(holder["id"], exact=True))
            .filter(has_text="in place of")
        )
        expect(fallen.first).to_contain_text(f"lru, in place of {broken['eviction']}")
        expect(fallen.first).to_contain_text(MARKUP)

        server.portal.call(server.cluster.replicas[holder["id"]].close)
        expect(page.locator("#replicas [data-heading=Replica]")).to_have_text([other["id"]])
        expect(page.locator("#spans")).to_contain_text("No spans yet")
        go_to(page, "Playground")
        reused, _ = run(page, "encoded its spans")
        expect(reused.locator(".chip").last).to_have_text(f"replica {other['id']}")


def test_cold_documents_are_among_what_is_not_cached(page, server):
    put_collection(server, "island", {"ferry": "At seven.", "lamp": "Lit.", "b": "B."}, warm=False)
    complete(server, [{"type": "span", "collection": "island", "name": "ferry"}, text("Why?")])
    page.get_by_label("Filter spans").fill("not cached")
    expect(page.locator("#spans [data-heading=Content]")).to_have_text("island: 2 other documents")
    expect(page.locator("#spans [data-heading=Tokens]")).to_have_text("6")
    page.get_by_label("Filter spans").fill("lamp")
    expect(page.locator("#spans")).to_contain_text("search for them under Collections")
