"""The built image on a real kubelet, through an operator's chores. The tests share it, in order."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.http_calls import GREEDY, generated, sources
from support.pod_cluster import KEY, pod_cluster
from support.steady_load import QUESTIONS, SteadyLoad
from support.tiny_models import tiny_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not os.environ.get("TEST_IMAGE"), reason="`make test-image` runs these"),
]
NOTICE = "The ferry to the island leaves at 07:40, and returns at dusk. " * 10
ABOUT_THE_NOTICE = {"prompt": f"Read this: {NOTICE}\nWhen?", **GREEDY}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    image, folder = Path(os.environ["TEST_IMAGE"]), tmp_path_factory.mktemp("pods")
    with pod_cluster(image, tiny_model("llama"), folder) as cluster:
        cluster.wait_for(lambda: len(cluster.replicas()) == 2)
        yield cluster


@pytest.fixture(scope="module")
def answers(cluster):
    return [generated(cluster.request("POST", "/v1/completions", each)) for each in QUESTIONS]


@pytest.fixture
def load(cluster, answers):
    with SteadyLoad(cluster, answers, ["the Service"]) as load:
        load.go_on(4)
        yield load
        load.go_on()
    assert not load.failures


def is_cached(cluster):
    return sources(cluster.request("POST", "/v1/completions", ABOUT_THE_NOTICE)) in (
        [tier] for tier in ("device", "host", "disk")
    )


def images(cluster, *pod):
    return cluster.kubectl("get", "pods", *pod, "-o=jsonpath={..containers[0].image}")


def test_a_collection_is_synced_through_the_service_and_then_cached(cluster, tmp_path):
    (tmp_path / "ferry.txt").write_text(NOTICE)
    command = sys.executable, "-m", "affix.cluster", "collection", "sync", "notices", tmp_path
    options = "--match", "--url", cluster.url, "--api-key", KEY
    subprocess.run(cluster.caller.command(*command, *options), check=True)
    cluster.wait_for(lambda: is_cached(cluster))


def test_redis_speaks_only_tls(cluster):
    ping = "exec", "redis-1", "-c", "redis", "--", "redis-cli"
    assert cluster.node.kubectl.attempt("-n", "affix", *ping, "ping").returncode
    assert cluster.kubectl(*ping, "--tls", "--cacert", "/tls/ca.crt", "ping") == "PONG\n"


def test_a_decoders_pod_is_deleted_and_its_volumes_keep_the_model_and_the_kv(cluster, load):
    def stored():
        files = "find", "/state", "-name", "*.arrow"
        return set(cluster.kubectl("exec", "affix-decoder-1", "--", *files).split())

    before, files = cluster.replicas(), cluster.wait_for(stored)
    cluster.downloads.clear()
    cluster.kubectl("delete", "pod", "affix-decoder-1")
    cluster.wait_for(lambda: len(load.go_on() - before) == 1)
    assert files <= stored() and "model.safetensors" not in cluster.downloads


def test_the_decoders_are_scaled(cluster, load):
    before = cluster.replicas()
    cluster.kubectl("scale", "statefulset/affix-decoder", "--replicas=3")
    cluster.wait_for(lambda: load.go_on() > before)
    cluster.kubectl("scale", "statefulset/affix-decoder", "--replicas=2")
    cluster.kubectl("wait", "pod/affix-decoder-2", "--for=delete", "--timeout=4m")
    assert load.go_on() == before


def test_a_version_that_cannot_start_takes_one_decoder_and_is_rolled_back(cluster, load):
    def restarts():
        path = "-o=jsonpath={..restartCount}"
        return int(cluster.kubectl("get", "pod/affix-decoder-1", "--ignore-not-found", path) or 0)

    cluster.push(2, "docker.io/library/redis:7.2-alpine")
    cluster.apply(2)
    cluster.wait_for(lambda: restarts() >= 3)
    assert images(cluster, "affix-decoder-0").endswith(":v1") and len(load.go_on()) == 1

    cluster.apply(1)
    cluster.kubectl("delete", "pod/affix-decoder-1", "deploy/affix-head-2", "svc/affix-head-2")
    cluster.wait_for_rollout()
    cluster.wait_for(lambda: len(load.go_on()) == 2)


def test_a_new_version_is_rolled_out(cluster, load):
    before = cluster.replicas()
    cluster.downloads.clear()
    cluster.push(3)
    cluster.apply(3)
    cluster.wait_for_rollout()
    cluster.kubectl("delete", "deployment,service", "affix-head-1")
    cluster.wait_for(lambda: len(load.go_on() - before) == 2)
    cluster.wait_for(lambda: "affix:v1" not in images(cluster))
    assert is_cached(cluster) and "model.safetensors" not in cluster.downloads
