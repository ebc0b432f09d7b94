"""`affix serve --ingresses 2`, called as its users call it."""

import os
import signal
from contextlib import closing

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from affix.bench.common.server_process import ServerProcess
from affix.cluster.commands import status
from support.tiny_models import tiny_model
from support.waiting import wait_for

pytestmark = pytest.mark.slow


def connections(url):
    """One kept-alive client for each ingress, by its id."""
    found = {}

    def find_another():
        client = httpx.Client(base_url=url, timeout=120, trust_env=False)
        [id] = [i["id"] for i in client.get("/v1/cluster").json()["ingresses"] if i["answering"]]
        if found.setdefault(id, client) is not client:
            client.close()
        return len(found) == 2

    wait_for(find_another)
    return found


def finished(client):
    samples = (
        s for f in text_string_to_metric_families(client.get("/metrics").text) for s in f.samples
    )
    return {s.labels["ingress"]: s.value for s in samples if "request_success_total" in s.name}


def test_two_ingresses_serve_as_one_and_the_second_comes_back():
    model = tiny_model("llama")
    with ServerProcess(model, ingresses=2, device_cache="32MiB", host_cache="32MiB") as server:
        clients = connections(server.url)
        one, two = clients.values()
        span = one.post("/v1/spans", json={"text": "Oslo is cold. " * 9, "pin": True}).json()
        content = [{"type": "span", "id": span["id"]}, {"type": "text", "text": "Why?"}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 5, "seed": 1}
        answers = [each.post("/v1/chat/completions", json=body).json() for each in (one, two, two)]
        assert len({answer["choices"][0]["message"]["content"] for answer in answers}) == 1
        assert answers[1]["usage"]["prompt_tokens_details"]["cached_tokens"] >= span["tokens"]

        counts = dict(zip(clients, (1, 2), strict=True))
        wait_for(lambda: finished(one) == counts == finished(two))
        assert sum(one.get("/v1/cluster").json()["routing"].values()) >= 3
        stored = one.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 16}).json()
        assert two.get(f"/v1/responses/{stored['id']}").json()["id"] == stored["id"]

        members = one.get("/v1/cluster").json()["ingresses"]
        assert sum(member["reconciler"] for member in members) == 1
        assert status.describe(one.get("/v1/cluster").json()).count("(reconciler)") == 1
        [second] = [member for member in members if member["pid"] != server.process.pid]
        os.kill(second["pid"], signal.SIGKILL)
        for client in clients.values():
            client.close()
        server.wait_for_log(r"(?s)(replica \S+ joined.*){3}")
        clients = connections(server.url)
        assert second["id"] not in clients
        for client in clients.values():
            with closing(client):
                assert client.post("/v1/chat/completions", json=body).status_code == 200
        server.stop()
        assert "Traceback" not in server.log
