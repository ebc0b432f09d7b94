"""The application that an upgrade starts has as many decoders as the one that it replaces."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from affix.bench.common.ray_nodes import LocalNodes
from affix.cluster.launch.handover import announcing_replicas, inherited_replicas
from affix.cluster.launch.scaling import replicas_after_handover
from affix.cluster.launch.settings import Settings
from support.kubernetes import free_ports
from support.redis_server import RedisServer
from support.serve_config import deploy, fresh_serve_client, running_replicas, submit
from support.tiny_models import tiny_model
from support.waiting import wait_for


@pytest.fixture
def redis_server(tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        yield server


def test_the_number_is_kept_within_bounds_and_to_one_name(redis_server):
    settings = Settings(redis_url=(url := redis_server.url), max_replicas=8)
    assert inherited_replicas(settings) == 1

    async def announce():
        async with announcing_replicas(settings, "old", lambda: 5):
            await asyncio.to_thread(wait_for, lambda: inherited_replicas(settings) == 5)

    asyncio.run(announce())
    assert inherited_replicas(Settings(redis_url=url, max_replicas=3)) == 3
    assert inherited_replicas(Settings(redis_url=url, max_replicas=8, replicas=6)) == 6
    assert inherited_replicas(Settings(redis_url=url, max_replicas=8, name="another")) == 1
    assert all(redis_server.command("TTL", key) > 0 for key in redis_server.command("KEYS", "*"))


def test_a_new_cluster_is_outnumbered_until_half_of_the_replicas_have_come_over(redis_server):
    settings, counts = Settings(redis_url=redis_server.url), {"old": 3, "new": 1}

    async def upgrade():
        async with announcing_replicas(settings, "old", lambda: counts["old"]) as old_outnumbered:
            await asyncio.to_thread(wait_for, lambda: not old_outnumbered())
            async with announcing_replicas(settings, "new", lambda: counts["new"]) as outnumbered:
                assert outnumbered()
                counts.update(old=2, new=2)
                await asyncio.to_thread(wait_for, lambda: not outnumbered())
                counts.update(old=1, new=3)
                await asyncio.to_thread(wait_for, old_outnumbered)

    asyncio.run(upgrade())


def test_without_redis_it_starts_small_and_says_why(redis_server, caplog):
    redis_server.kill()
    settings = Settings(redis_url=redis_server.url, max_replicas=8)
    assert inherited_replicas(settings, patience=0) == 1
    assert f"can't use Redis at 127.0.0.1:{redis_server.port}" in caplog.text


def test_idle_replicas_are_kept_until_all_have_started():
    state, decisions = {}, []
    for running, requests in ((1, 0), (2, 80), (3, 0), (2, 0)):
        context = SimpleNamespace(
            policy_state=state,
            target_num_replicas=3,
            current_num_replicas=running,
            aggregated_metrics={"requests": {"a": requests}},
            config=SimpleNamespace(target_ongoing_requests=16),
        )
        decision, state = replicas_after_handover(context)
        decisions.append(decision)
    assert decisions == [3, 5, 0, 0]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_a_new_application_is_running_only_once_it_has_the_old_ones_capacity(
    redis_server, tmp_path
):
    """KubeRay moves the traffic at that moment. Here both share a cluster, to save starting two."""
    from ray import serve

    common = {"model": str(tiny_model("llama")), "redis_url": redis_server.url, "threads": 1}
    common |= {
        "device_cache": "16MiB",
        "host_cache": 0,
        "disk_cache": 0,
        "state_dir": str(tmp_path),
    }
    path = "affix.cluster.application:build"
    old, new = (
        {"name": name, "route_prefix": f"/{name}", "import_path": path, "args": common | args}
        for name, args in (
            ("old", {"replicas": 2}),
            ("new", {"max_replicas": 4, "scale_up_delay": 0, "scale_down_delay": 0}),
        )
    )
    http = {"host": "127.0.0.1", "port": free_ports(1)[0]}
    config = {"proxy_location": "HeadOnly", "http_options": http}
    with LocalNodes() as nodes, fresh_serve_client():
        nodes.add_node(num_cpus=3)
        deploy(config | {"applications": [old]}, "old")
        wait_for(
            lambda: inherited_replicas(Settings(redis_url=redis_server.url, max_replicas=4)) == 2
        )

        # There is room for only one more, as while a new node is on its way.
        submit(config | {"applications": [old, new]})
        wait_for(lambda: all(map(running_replicas("new").get, ["Ingress", "Decoder"])), 300)
        for _ in range(10):
            time.sleep(0.5)
            assert serve.status().applications["new"].status == "DEPLOYING"

        nodes.add_node(num_cpus=1)
        wait_for(lambda: serve.status().applications["new"].status == "RUNNING", 300)
        # With no traffic, it then scales down as any application does.
        wait_for(lambda: "DOWNSCAL" in str(serve.status().applications["new"]), 300)
