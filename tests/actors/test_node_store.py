"""The store and registry actors, on real Ray with two nodes."""

import asyncio
import os
import signal
import uuid
from contextlib import ExitStack, closing
from dataclasses import replace

import psutil
import pytest
import ray

from affix.actors.node_store.actor import StoreSettings
from affix.actors.node_store.client import StoreClient, StoreGroup, shutdown_stores
from affix.actors.node_store.watch import find_stores, start_store
from affix.actors.registry.actor import ACTOR_NAME, RemoteRegistry
from affix.actors.registry.interface import Declaration, RegistryError
from affix.bench.common.ray_nodes import LocalNodes
from affix.kvstore.status import PinError, Place, StoreError
from support.engines import new_engine, request, text
from support.engines import span as shared
from support.kv import SHAPE, block_of, chain, is_intact, span
from support.waiting import wait_for

pytestmark = pytest.mark.slow

HOST, DISK = Place("host"), Place("disk")
MIB = 1 << 20


@pytest.fixture(scope="module")
def nodes():
    with LocalNodes(head_cpus=1, object_store_memory=100 * MIB) as nodes:
        yield nodes


@pytest.fixture
def settings(nodes, tmp_path):
    settings = StoreSettings(uuid.uuid4().hex, 16 * MIB, 64 * MIB, tmp_path, "lru")
    yield settings
    shutdown_stores(settings.scope)


@pytest.fixture
def using(settings):
    with ExitStack() as stack:
        yield lambda thing: stack.enter_context(closing(thing))


def pid_of(actor):
    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))


def address_is_in_plasma(address):
    for region in psutil.Process().memory_maps(grouped=False):
        low, high = (int(end, 16) for end in region.addr.split("-"))
        if low <= address < high:
            return "plasma" in region.path
    return False


def tiers(group):
    return {(state.node, state.tier): state for state in asyncio.run(group.state())}


def test_kv_outlives_its_replica_and_is_read_in_place(nodes, settings, using):
    @ray.remote(max_calls=1)
    def replica(block):
        StoreClient(settings).put([block])
        return os.getpid()

    item, reader = span("a", 3000), using(StoreClient(settings))
    pid = ray.get(replica.remote(block_of(item)))
    wait_for(lambda: not psutil.pid_exists(pid) and reader.places(item.key) == [HOST, DISK])
    block, missing = reader.load([item.key, span("b").key], HOST)
    assert is_intact(block) and missing is None
    assert address_is_in_plasma(block.values.buffers()[1].address)
    assert not block.bytes().flags.writeable


def test_an_engine_loads_what_another_encoded_even_after_the_store_is_killed(
    nodes, settings, using
):
    first, second = (using(new_engine(store=using(StoreClient(settings)))) for _ in range(2))
    group, parts = using(StoreGroup(settings.scope)), (shared(1, 300), text(2, 9))
    expected = first.generate(request(*parts)).tokens

    def source():
        second.clear()
        output = second.generate(request(*parts))
        assert output.tokens == expected
        return output.report.spans[0].source

    wait_for(lambda: [state.entries for state in tiers(group).values()] == [1, 1])
    assert source() == "host"
    epoch = tiers(group)[nodes.head, "host"].epoch
    os.kill(pid_of(find_stores(settings.scope)[nodes.head]), signal.SIGKILL)
    assert source() in ("disk", "computed")
    host = wait_for(lambda: tiers(group).get((nodes.head, "host")))
    assert host.epoch != epoch and host.errors == 1
    wait_for(lambda: source() == "host")


def test_a_replica_reads_runs_and_tells_the_store_of_a_stalled_disk(nodes, settings, using):
    settings = replace(settings, host_bytes=0)
    engine = using(new_engine(pages=24, store=using(StoreClient(settings)), always_load=True))
    group, first = using(StoreGroup(settings.scope)), request(text(1, 330))
    expected = engine.generate(first).tokens

    def cached():
        engine.generate(request(text(2, 370)))
        engine.clear()
        output = engine.generate(first)
        assert output.tokens == expected
        return output.report.cached_tokens

    assert cached() == 320
    engine.clear()
    [path] = settings.folder.rglob("*.arrow")
    os.mkfifo(pipe := settings.folder / "pipe")
    path.unlink()
    os.link(pipe, path)
    assert cached() == 0
    wait_for(lambda: tiers(group)[nodes.head, "disk"].failing)
    os.close(os.open(pipe, os.O_RDWR))


def test_other_nodes_are_read_pinned_dropped_and_lost(nodes, settings, using):
    far = nodes.add_node(num_cpus=1)
    client, group = using(StoreClient(settings)), using(StoreGroup(settings.scope))
    kept, dropped = span("kept", 3000), span("dropped")
    ray.get(start_store(settings, far).put.remote([block_of(kept), block_of(dropped)]))
    remote = [Place("host", far), Place("disk", far)]
    wait_for(lambda: client.places(dropped.key) == remote)
    assert all(is_intact(client.load([kept.key], place)[0]) for place in remote)

    client.put([block_of(dropped)])
    assert client.places(dropped.key) == [HOST, DISK, *remote]
    asyncio.run(group.drop(["dropped"]))
    asyncio.run(group.pin("owner", [kept], SHAPE.bytes_per_token))
    with pytest.raises(PinError, match="budget of 16"):
        asyncio.run(group.pin("owner", [span("huge", MIB)], SHAPE.bytes_per_token))
    assert tiers(group)[far, "host"].pinned_bytes == block_of(kept).size
    wait_for(lambda: not group.holders(dropped.key))
    assert set(group.holders(kept.key)) == {(far, "host"), (far, "disk")}

    nodes.kill_node(far)
    wait_for(lambda: not client.places(kept.key) and not group.holders(kept.key))
    with pytest.raises(StoreError):
        client.load([kept.key], remote[0])
    assert {node for node, _ in tiers(group)} == {nodes.head}


def test_applications_keep_apart_and_a_shutdown_leaves_only_files(settings, using):
    other = replace(settings, scope=settings.scope + "-other", host_bytes=1 << 40)
    (page,) = chain("chat", 1)
    with closing(StoreClient(settings)) as client, closing(StoreClient(other)) as stranger:
        client.put([block_of(page)])
        assert (client.places(page.key), stranger.places(page.key)) == ([HOST], [])
        assert asyncio.run(using(StoreGroup(other.scope)).state())[0].capacity_bytes == 70 * MIB
    scopes = (settings.scope, other.scope)
    pids = [pid_of(actor) for scope in scopes for actor in find_stores(scope).values()]
    for scope in scopes:
        shutdown_stores(scope)
    assert not any(map(find_stores, scopes))
    assert is_intact(using(StoreClient(settings)).load([page.key], DISK)[0])
    wait_for(lambda: not any(map(psutil.pid_exists, pids)))


def test_a_store_without_replicas_exits(nodes, settings):
    pid = pid_of(start_store(replace(settings, idle_seconds=1), nodes.head))
    wait_for(lambda: not psutil.pid_exists(pid) and not find_stores(settings.scope))


def test_a_store_that_cant_start_says_why(settings, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="can't keep the disk cache in"):
        StoreClient(replace(settings, folder=tmp_path / "file"))


def test_the_registry_actor_comes_back_with_its_rows(settings, using, tmp_path):
    registry = using(RemoteRegistry(tmp_path, namespace=settings.scope))
    row = Declaration("acme", "span", "id", "text")
    revision = registry.write({row.key: row}, "")

    def answers():
        try:
            return registry.versions() == (revision, {row.key: revision})
        except RegistryError:
            return False

    os.kill(pid_of(ray.get_actor(ACTOR_NAME, settings.scope)), signal.SIGKILL)
    wait_for(answers)
    ray.kill(ray.get_actor(ACTOR_NAME, settings.scope))  # As when the process that made it dies.
    wait_for(answers)
    assert registry.read([row.key]) == [row]
