"""Servers that join a Ray cluster of several nodes. The tests share it, and run in order."""

import itertools
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import psutil
import pytest

from affix.bench.common.ray_nodes import LocalNodes
from support.http_calls import sources
from support.server import SMALL, Server, text_of, titled, with_spans
from support.tiny_models import tiny_model
from support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

DOCUMENT = "Dogs travel free, on the lower deck. " * 30
LONG = {"max_tokens": 600, "ignore_eos": True, "temperature": 1, "seed": 3}


@pytest.fixture(scope="module")
def nodes():
    with LocalNodes() as nodes:
        nodes.add_node(num_cpus=1)
        nodes.add_node(num_cpus=1)
        yield nodes


def named_actors(namespace):
    import ray

    actors = ray.util.list_named_actors(all_namespaces=True)
    return sorted(actor["name"] for actor in actors if actor["namespace"] == namespace)


def kill_every(title):
    victims = titled(title, psutil.Process().children(recursive=True))
    assert victims
    for victim in victims:
        victim.kill()


@pytest.fixture(scope="class")
def server(nodes):
    options = {"replicas": 2, "routing": "round-robin", "max_queue": 2}
    with Server(tiny_model("llama"), ray_address=nodes.address, **options) as server:
        yield server


class TestTwoReplicas:
    def test_a_span_encoded_on_one_node_is_loaded_on_the_other(self, server):
        assert len({replica["node"] for replica in server.replicas().values()}) == 2
        salts = map(str, itertools.count())

        def stored():
            return sum(tier["used_bytes"] for tier in server.cluster()["tiers"])

        def loaded():
            before, salt = stored(), next(salts)
            first = server.complete(with_spans(DOCUMENT), cache_salt=salt)
            wait_for(lambda: stored() > before)
            second = server.complete(with_spans(DOCUMENT), cache_salt=salt)
            assert second["affix"]["replica"] != first["affix"]["replica"]
            assert second["choices"] == first["choices"]
            return sources(second) == ["host"]

        # A replica hears of a newer node's store within seconds, and computes until then.
        wait_for(loaded)

    def test_overload_is_refused_cleanly(self, server):
        def ask(_):
            body = {"prompt": "On", "stream": True, **LONG, "max_tokens": 200}
            return server.http.post("/v1/completions", json=body)

        with ThreadPoolExecutor(16) as pool:
            responses = list(pool.map(ask, range(16)))
        assert {response.status_code for response in responses} == {200, 429}
        for response in responses:
            if response.status_code == 200:
                assert '"length"' in response.text and response.text.endswith("[DONE]\n\n")
            else:
                assert int(response.headers["retry-after"]) > 0

    def test_the_name_of_a_running_server_is_refused(self, server, nodes):
        with closing(Server(tiny_model("llama"), ray_address=nodes.address)) as twin:
            assert twin.process.wait(200) == 1
            assert "--name" in twin.log.splitlines()[-1]
        assert server.complete("Still here")["choices"]

    def test_the_registry_comes_back_with_its_rows(self, server):
        id = server.http.post("/v1/spans", json={"text": DOCUMENT, "pin": True}).json()["id"]
        kill_every("RegistryActor")
        assert server.complete([{"type": "span", "id": id}])["choices"]
        wait_for(lambda: server.http.post("/v1/spans", json={"text": "new"}).is_success, 120)
        assert id in server.http.get("/v1/spans").text

    def test_stores_come_back_and_pins_with_them(self, server):
        def host_tiers():
            return [tier for tier in server.cluster()["tiers"] if tier["tier"] == "host"]

        old = {tier["epoch"] for tier in host_tiers()}
        expected = server.complete(with_spans("Meanwhile. " + DOCUMENT), cache_salt="before")
        kill_every("NodeStore")
        assert (
            server.complete(with_spans("Meanwhile. " + DOCUMENT))["choices"] == expected["choices"]
        )
        wait_for(lambda: len({tier["epoch"] for tier in host_tiers()} - old) == 2, 120)
        wait_for(lambda: any(tier["pinned_bytes"] and tier["spans"] for tier in host_tiers()), 120)

    def test_a_stream_outlives_its_node_and_the_replica_is_replaced(self, server, nodes):
        undisturbed = server.complete(with_spans(DOCUMENT), **LONG)
        replicas = server.replicas()
        del replicas[undisturbed["affix"]["replica"]]  # They take turns.
        (victim,) = replicas.values()
        with server.stream(with_spans(DOCUMENT), **LONG) as stream:
            chunks = [next(stream)]
            os.kill(victim["pid"], signal.SIGSTOP)  # So that it can't finish first.
            nodes.kill_node(victim["node"])
            chunks += stream
        assert chunks[-1]["affix"]["replica"] != victim["id"]
        assert text_of(chunks) == text_of([undisturbed])
        nodes.add_node(num_cpus=1)
        server.wait_for_replicas(2, without=[victim["id"]])

    def test_stopping_leaves_nothing_on_the_cluster(self, server):
        assert server.stop() == 0
        wait_for(lambda: not named_actors("affix") + named_actors("serve"))


def test_an_application_and_a_server_share_a_cluster_and_nothing_else(nodes, tmp_path):
    from ray import serve

    from affix.cluster.application import build

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    arguments = {"model": tiny_model("llama"), "state_dir": tmp_path / "first", **SMALL}
    serve.run(build(arguments), name="first")
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
    with http, Server(tiny_model("llama"), ray_address=nodes.address) as second:
        id = http.post("/v1/spans", json={"text": DOCUMENT, "warm": True}).json()["id"]
        body = {"prompt": with_spans(DOCUMENT), "max_tokens": 8, "temperature": 0}
        answer = http.post("/v1/completions", json=body).json()
        assert sources(answer) == ["device"]
        assert second.http.get(f"/v1/spans/{id}").status_code == 404
        theirs = second.complete(with_spans(DOCUMENT))
        assert (sources(theirs), theirs["choices"]) == (["computed"], answer["choices"])
        serve.delete("first")
        wait_for(lambda: not named_actors("first"))
        assert sources(second.complete(with_spans(DOCUMENT))) == ["device"]
    serve.shutdown()


def test_replicas_follow_the_load_up_and_down(nodes):
    scaling = {"max_replicas": 2, "target_requests": 2, "scale_up_delay": 0, "scale_down_delay": 2}
    with Server(tiny_model("llama"), ray_address=nodes.address, **scaling) as server:
        assert server.http.get("/v1/spans").json()["data"] == []
        enough, served_by = threading.Event(), set()

        def keep_asking():
            while not enough.is_set():
                served_by.add(
                    server.complete("On", max_tokens=200, ignore_eos=True)["affix"]["replica"]
                )

        with ThreadPoolExecutor(8) as pool:
            users = [pool.submit(keep_asking) for _ in range(8)]
            try:
                wait_for(lambda: len(served_by) == 2, 250)
            finally:
                enough.set()
        assert not any(user.exception() for user in users)
        wait_for(lambda: server.complete("Off") and len(server.replicas()) == 1, 120)
