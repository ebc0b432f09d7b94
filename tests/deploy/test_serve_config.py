"""The CPU overlay's own Serve config, environment and Redis options, on a local Ray cluster."""

import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import httpx
import pytest
import redis

from affix.bench.common.ray_nodes import LocalNodes
from support.kubernetes import (
    background,
    container_of,
    environment_of,
    expand,
    free_ports,
    manifests,
    ray_groups,
    serve_config,
)
from support.programs import find_program
from support.serve_config import deploy, fresh_serve_client, parsed, running_replicas
from support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]

SECRETS = {"affix": {"api-key": "test-key", "redis-password": "0123abcd"}}


@pytest.mark.parametrize("overlay", ["cpu", "gpu", "gpu-70b", "plain"])
def test_serve_knows_every_key_of_the_config(overlay):
    """Its schema drops a misspelled key without a word."""
    config = serve_config(overlay)
    assert parsed(config).model_dump(mode="json", exclude_unset=True) == config


@pytest.fixture
def redis_port(tmp_path):
    [port] = free_ports(1)
    [stateful_set] = manifests("cpu", "StatefulSet")
    container = container_of(stateful_set["spec"])
    local = {"/data": str(tmp_path), "6379": str(port)}
    options = [
        expand(local.get(word, word), environment_of(container, SECRETS))
        for word in container["args"]
    ]
    command = [find_program(*container["command"]), *options, "--bind", "127.0.0.1"]
    with background(command, tmp_path / "redis.log"):
        wait_for(lambda: "Ready to accept" in (tmp_path / "redis.log").read_text())
        yield port


@pytest.mark.timeout(600)
def test_the_cpu_overlay_answers_and_survives_the_draining_of_a_worker(redis_port, tmp_path):
    head, workers, _ = ray_groups("cpu")
    variables = environment_of(container_of(head), SECRETS)
    url = variables["AFFIX_REDIS_URL"].replace("@redis:6379", f"@127.0.0.1:{redis_port}")
    head_port, port, worker_port, spare_port = free_ports(4)
    config = serve_config("cpu")
    # Only addresses, paths and sizes change.
    config["http_options"] |= {"host": "127.0.0.1", "port": head_port}
    config["applications"][0]["args"] |= {
        "state_dir": str(tmp_path / "state"),
        "threads": 1,
        **dict.fromkeys(["device_cache", "host_cache", "disk_cache"], "64MiB"),
    }
    key = {"Authorization": f"Bearer {SECRETS['affix']['api-key']}"}
    with (
        mock.patch.dict(os.environ, variables, AFFIX_REDIS_URL=url),
        LocalNodes(head_cpus=int(head["rayStartParams"]["num-cpus"])) as nodes,
        fresh_serve_client(),
        httpx.Client(
            base_url=f"http://127.0.0.1:{worker_port}", timeout=120, trust_env=False
        ) as http,
    ):
        worker = add_worker(nodes, worker_port)
        ingress = add_worker(nodes, port, num_cpus=0, resources={"affix-ingress": 1})
        assert deploy(config) == {"Ingress": [ingress], "Decoder": [worker]}
        wait_for(lambda: is_ready(container_of(workers), worker_port))
        assert http.get("/v1/models").status_code == 401
        http.headers.update(key)

        text = "The harbour of Tromsund is guarded by a lighthouse called Old Greta."
        span = http.post("/v1/spans", json={"text": text}).raise_for_status().json()["id"]
        with redis.Redis.from_url(url) as registry:
            assert registry.dbsize() > 0
        assert "Greta" in ask(http, span)

        spare = add_worker(nodes, spare_port)
        http.base_url = f"http://127.0.0.1:{port}"
        run_stop_hook(container_of(workers), nodes.address, worker)

        def moved():
            time.sleep(1)
            assert "Greta" in ask(http, span)
            return running_replicas().get("Decoder") == [spare]

        wait_for(moved, 240)
        wait_for(lambda: not is_ready(container_of(workers), worker_port))
        wait_for(lambda: is_ready(container_of(workers), spare_port))


def add_worker(nodes, port, num_cpus=1, resources=None):
    """Pods each have an address. Nodes on one machine each need a port."""
    with mock.patch.dict(os.environ, RAY_SERVE_WORKER_PROXY_HTTP_PORT=str(port)):
        return nodes.add_node(num_cpus, resources)


def is_ready(container, port):
    path = container["readinessProbe"]["httpGet"]["path"]
    try:
        return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False).is_success
    except httpx.TransportError:
        return False


def run_stop_hook(container, address, node):
    """Only its drain. In a pod the node needn't be named, being the only one there."""
    *shell, script = container["lifecycle"]["preStop"]["exec"]["command"]
    [command] = [each for each in script.split(";") if "drain-node" in each]
    drain = f"{command} --address {address} --node-id {node}"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([*shell, drain], env=os.environ | {"PATH": path}, check=True)


def ask(http, span):
    question = {"type": "text", "text": "\nWhat is the lighthouse called?"}
    messages = [{"role": "user", "content": [{"type": "span", "id": span}, question]}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 24}
    response = http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]
