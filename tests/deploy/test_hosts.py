"""The plain overlay's pods on separate hosts, through faults. The tests share them, in order."""

import socket
import time

import pytest
import redis

from support.http_calls import fresh, generated, ok, sources, span, text
from support.plain_cluster import DECODERS, HEAD, INGRESSES, SECRETS, plain_cluster
from support.steady_load import QUESTIONS, SteadyLoad
from support.tiny_models import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # In turn, so that every fault meets requests. Only float32's answers ignore their batch.
    settings = {"routing": "round-robin", "device_cache": "64MiB", "dtype": "float32"}
    with plain_cluster(tiny_model("llama"), tmp_path_factory.mktemp("pods"), **settings) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def answers(cluster):
    return [generated(cluster.complete(question)) for question in QUESTIONS]


@pytest.fixture
def load(cluster, answers):
    with SteadyLoad(cluster, answers, INGRESSES) as load:
        load.go_on(4)
        yield load
    assert not load.failures


def declare(cluster, words, ingress=INGRESSES[0]):
    return cluster.request("POST", "/v1/spans", {"text": words}, ingress)


def is_known(cluster, id, ingress):
    return cluster.request("GET", f"/v1/spans/{id}", ingress=ingress).is_success


def is_fetched_from_another_host(cluster):
    """A replica computes a span that it hasn't yet heard of, so this may take several tries."""
    prompt = [span("Dogs travel free, on the lower deck. " * 30), text("Cats?")]
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 8, "cache_salt": fresh()}
    first = cluster.complete(body)
    time.sleep(0.5)
    second = cluster.complete(body)
    assert second["choices"] == first["choices"]
    return second["affix"]["replica"] != first["affix"]["replica"] and sources(second) == ["host"]


def test_the_pods_work_as_an_ordinary_user_with_a_read_only_root(cluster):
    [container] = cluster.pods.running[DECODERS[0]].containers
    assert container.execute(["id", "-u"]).stdout == "10001\n"
    assert "Read-only" in container.execute(["touch", "/usr/file"]).stderr
    assert all("native" in replica["kernels"] for replica in cluster.state()["replicas"])


@pytest.mark.parametrize("ingress", INGRESSES)
def test_each_ingress_has_the_keys(cluster, ingress):
    for key, status in (("tenant-key", 200), ("another", 401)):
        assert cluster.request("GET", "/v1/models", ingress=ingress, key=key).status_code == status


def test_a_span_comes_from_another_hosts_tier(cluster):
    cluster.wait_for(lambda: is_fetched_from_another_host(cluster))


def test_a_slow_link_to_a_decoder(cluster, load):
    host, replicas = cluster.pods.running[DECODERS[0]].host, cluster.replicas()
    with host.delayed(0.1):
        began = time.monotonic()
        cluster.caller.call(socket.create_connection, (host.address, 8000)).close()
        assert time.monotonic() - began >= 0.2
        cluster.wait_for(lambda: load.go_on() == replicas)


def test_the_head_is_lost_and_another_takes_over(cluster, load):
    replicas = cluster.replicas()
    cluster.pods.running[HEAD].host.unplug()
    cluster.pods.kill(HEAD)

    assert load.go_on(40) == replicas
    cluster.wait_for(lambda: is_fetched_from_another_host(cluster))
    id = ok(declare(cluster, "Declared with no head."))["id"]
    cluster.wait_for(lambda: is_known(cluster, id, INGRESSES[1]))
    assert cluster.request("DELETE", f"/v1/spans/{id}", ingress=INGRESSES[1]).is_success
    for ingress in INGRESSES:
        assert len(cluster.state(ingress)["tiers"]) == 2 * len(DECODERS)
        assert cluster.request("GET", "/metrics", ingress=ingress).is_success
    for pod in (*INGRESSES, *DECODERS):
        assert cluster.passes(pod, "readinessProbe") and cluster.passes(pod, "livenessProbe")

    cluster.pods.start(HEAD)
    cluster.wait_until_whole()
    assert load.go_on() == cluster.replicas() == replicas


def test_a_decoder_is_killed_and_replaced(cluster, load):
    before = cluster.replicas()
    cluster.pods.kill(DECODERS[1])
    assert load.go_on() < before
    cluster.pods.start(DECODERS[1])
    cluster.wait_until_whole()
    assert len(cluster.replicas() - before) == 1
    cluster.wait_for(lambda: len(load.go_on()) == 2)


def test_an_ingress_is_killed_and_replaced(cluster, answers):
    doomed, other = INGRESSES
    id = ok(declare(cluster, "Declared through the first.", doomed))["id"]
    with SteadyLoad(cluster, answers, INGRESSES) as load:
        load.go_on(4)
        cluster.pods.kill(doomed)
        load.ingresses = [other]
        killed = time.monotonic()
        load.go_on()
        cluster.pods.start(doomed)
        cluster.wait_until_whole()
        load.ingresses = INGRESSES
        load.go_on()
    # One that was open then may have been on it, whichever proxy it came through.
    assert not [failure for failure in load.failures if failure.began > killed]
    assert is_known(cluster, id, doomed) and is_known(cluster, id, other)


def test_the_primary_redis_is_killed(cluster, load):
    def role(name):
        password = SECRETS["affix"]["redis-password"]
        with redis.Redis(cluster.pods.running[name].host.address, password=password) as server:
            return cluster.caller.call(server.info, "replication")["role"]

    replicas, [head] = cluster.replicas(), cluster.pods.running[HEAD].containers
    id = ok(declare(cluster, "Declared before."))["id"]
    assert role("redis-0") == "master"
    cluster.pods.kill("redis-0")
    cluster.wait_for(lambda: declare(cluster, "Declared afterwards.", INGRESSES[1]).is_success)
    assert is_known(cluster, id, INGRESSES[1])

    # Ray's control store ends with its connection, and finds the new primary when it restarts.
    cluster.wait_for(lambda: head.starts > 1)
    cluster.pods.start("redis-0")
    cluster.wait_until_whole()
    cluster.wait_for(lambda: role("redis-0") == "slave")
    assert load.go_on() == replicas


def test_a_decoder_is_cut_off_and_comes_back(cluster, load):
    """Ray may still give its node up a little later, so no later test needs both decoders."""
    host = cluster.pods.running[DECODERS[0]].host
    host.unplug()
    try:
        cluster.wait_for(lambda: all(len(cluster.replicas(each)) == 1 for each in INGRESSES))
        assert load.go_on() == cluster.replicas()
    finally:
        host.plug_in()
    cluster.wait_until_whole()
    cluster.wait_for(lambda: len(load.go_on()) == 2)


def test_the_stop_hook_has_serve_move_the_pods_replica(cluster, load):
    pod = cluster.pods.running[INGRESSES[0]]
    load.ingresses = [INGRESSES[1]]
    *shell, script = pod.template["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"][
        "command"
    ]
    result = pod.containers[0].execute([*shell, script.rpartition(";")[0]])
    assert result.returncode == 0, result.stderr

    def states():
        return {
            each["state"] for each in cluster.serve_status()["deployments"]["Ingress"]["replicas"]
        }

    cluster.wait_for(lambda: "PENDING_MIGRATION" in states())


def test_nothing_tried_to_reach_beyond_the_hosts(cluster):
    assert not any(host.attempts_to_leave() for host in cluster.pods.network.hosts)
