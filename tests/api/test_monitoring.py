"""Metrics, the dashboard, logs and `affix status`."""

import json
import logging
import re
from contextlib import aclosing
from pathlib import Path

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from affix.cluster.cli import main
from affix.cluster.routing.interface import UnavailableError
from affix.kvstore.tiers.store import LocalStore
from affix.policies.routing import make_router
from support.http_calls import chat, complete, fresh, ok, refusal, span, text, user
from support.local_server import MODEL_NAME, local_server
from support.tiny_models import tiny_model
from support.waiting import wait_for

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def tiered(tmp_path_factory):
    """Has served a span cold, then from the device with anchors."""
    store = LocalStore(2**22, 2**22, tmp_path_factory.mktemp("kv"), "lru")
    with local_server(tiny_model("llama"), store=store, api_key="key") as running:
        prompt = [span(fresh(100)), text("?")]
        complete(running, prompt, stream=True)
        complete(running, prompt, anchor_ratio=0.2)
        running.wait_until_idle()
        wait_for(lambda: all(tier.entries for tier in store.state()))
        yield running
    store.close()


def families(server):
    return list(text_string_to_metric_families(server.http.get("/metrics").text))


def total(server, name, **labels):
    return sum(
        sample.value
        for family in families(server)
        for sample in family.samples
        if sample.name == f"affix:{name}" and labels.items() <= sample.labels.items()
    )


def test_metrics_count_what_was_served(tiered):
    expected = {
        "prompt_tokens_total": 202,
        "generation_tokens_total": 12,
        "prefix_cache_queries_total": 202,
        "prefix_cache_hits_total": 80,
        "anchor_tokens_total": 20,
        "encoded_spans_total": 1,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 10,
        "e2e_request_latency_seconds_count": 2,
        "num_requests_running": 0,
        "num_requests_waiting": 0,
        "kv_cache_usage_perc": 0,
        "replicas": 1,
    }
    assert {name: total(tiered, name, model_name=MODEL_NAME) for name in expected} == expected
    assert total(tiered, "cache_hit_tokens_total", tier="device") == 80
    assert total(tiered, "request_success_total", finished_reason="length") == 2
    assert total(tiered, "http_requests_total", route="/v1/completions", status="200") == 2
    span_bytes = 100 * tiered.engine.info.kv_bytes_per_token
    for tier in ("device", "host", "disk"):
        assert total(tiered, "tier_used_bytes", tier=tier) >= span_bytes


def test_the_dashboard_asks_for_real_metrics_and_labels(tiered):
    exported = families(tiered)
    assert "affix:routing_decisions" in {family.name for family in exported}
    labels = {s.name: set(s.labels) for family in exported for s in family.samples}
    panels = json.loads((DOCS / "grafana-dashboard.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        [first, *_] = names = re.findall(r"affix:\w+", target["expr"])
        assert set(names) <= labels.keys()
        used = re.findall(
            r"by \((\w+)\)|(\w+)[=!]~|\{\{(\w+)", target["expr"] + target["legendFormat"]
        )
        assert set(map("".join, used)) <= labels[first], target


def test_the_docs_list_every_metric(tiered):
    page = (DOCS / "operations.md").read_text()
    names = [family.name.removeprefix("affix:") for family in families(tiered)]
    assert [name for name in names if name not in page and not name.endswith("_created")] == []


def test_status_prints_replicas_and_tiers(tiered, capsys):
    assert main(["status", "--url", tiered.url, "--api-key", "key"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"^local +local +\d+ +0 +0 ", printed, re.MULTILINE)
    assert re.search(r"^host .* 4 MiB .*\ndisk ", printed, re.MULTILINE)
    assert "39.6% of 202 prompt tokens were cached" in printed

    assert main(["status", "--url", tiered.url]) == 1
    assert "API key" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "pool", "metric"),
    [
        ("gpt_oss", "thin_pages", "kv_thin_pages"),
        ("qwen3_5_text", "state_slots", "recurrent_state_slots"),
    ],
)
def test_a_models_second_pool_is_shown(family, pool, metric, capsys):
    with local_server(tiny_model(family)) as server:
        complete(server, fresh(200))
        server.wait_until_idle()
        counts = server.http.get("/v1/cluster").json()["replicas"][0][pool]
        assert total(server, metric) == counts["total"] == getattr(server.engine.info, pool)
        assert bool(total(server, metric, state="cached")) == (pool == "thin_pages")
        size = total(server, "tier_capacity_bytes", tier="device")
        assert size == pytest.approx(32 * 2**20, rel=0.01)
        assert main(["status", "--url", server.url]) == 0
        assert f" 0 of {counts['total']} " in capsys.readouterr().out


def test_a_router_that_has_fallen_back_is_shown(capsys, monkeypatch):
    with local_server(tiny_model("llama")) as server:
        complete(server, "Before.")
        assert total(server, "routing_policy_fallback") == 0
        monkeypatch.setattr(type(make_router("ttft")), "choose", lambda *_: 1 / 0)
        complete(server, "After.")
        assert total(server, "routing_policy_fallback") == 1
        assert main(["status", "--url", server.url]) == 0
    assert "The router fell back to least-loaded" in capsys.readouterr().out


def test_logs_have_request_ids_and_none_of_the_callers_text(server, caplog):
    caplog.set_level(logging.DEBUG, "affix")
    body = {"messages": user([span("SECRET one"), text("SECRET two")]), "max_tokens": 2}
    named = server.http.post("/v1/chat/completions", json=body, headers={"X-Request-Id": "trace-1"})
    refused = server.http.post("/v1/chat/completions", json=body | {"SECRET_salt": 1})
    server.http.get("/v1/schemas/SECRET")
    last = server.http.get("/SECRET", headers={"X-Request-Id": "SECRET status=200"})

    wait_for(lambda: last.headers["x-request-id"] in caplog.text)
    assert named.headers["x-request-id"] == "trace-1"
    assert re.search(r"request=trace-1 .*status=200 .*cached_tokens=", caplog.text)
    assert re.search(rf"request={refused.headers['x-request-id']} .*status=400", caplog.text)
    assert not any("SECRET" in r.getMessage() for r in caplog.records if r.name.startswith("affix"))


@pytest.mark.filterwarnings("ignore:deprecated")
def test_failures_are_clean_errors_before_and_during_a_stream(server, monkeypatch, caplog):
    generate = server.backend.generate

    def failing(error, after):
        async def generate_then_fail(requests):
            async with aclosing(generate(requests)) as batches:
                for _ in range(after):
                    yield await anext(batches)
            raise error

        monkeypatch.setattr(server.backend, "generate", generate_then_fail)

    body = {"prompt": "Hi", "stream": True, "max_tokens": 2000}
    failing(UnavailableError("no replica is left"), after=0)
    response = server.http.post("/v1/completions", json=body)
    assert "no replica" in refusal(response, 503) and "retry-after" in response.headers

    failing(UnavailableError("no replica is left"), after=1)
    stream = server.openai.completions.create(model=MODEL_NAME, **body)
    assert next(stream).choices
    with pytest.raises(openai.APIError, match="no replica"):
        next(stream)

    failing(KeyError("SECRET"), after=0)
    assert "SECRET" not in refusal(server.http.post("/v1/completions", json=body), 500)
    assert "KeyError" in caplog.text and "SECRET" not in caplog.text

    monkeypatch.undo()
    assert chat(server, "Hi")["choices"]


def test_health_follows_the_engine():
    with local_server(tiny_model("llama")) as server:
        ok(server.http.get("/health"))
        server.stop_engine()
        refusal(server.http.get("/health"), 503)
        ok(server.http.get("/health/live"))
