"""Several catalogs over one Redis, of which one makes the stores match it."""

import asyncio
import signal
from contextlib import AsyncExitStack
from unittest import mock

import pytest

from affix.cluster.catalog import peers
from affix.cluster.catalog.collections import Edit
from affix.cluster.catalog.reconciler import owner_of
from affix.cluster.routing.interface import UnavailableError
from support.catalog_rig import LIMA, OSLO, Rig, until
from support.local_cluster import until as until_true
from support.redis_server import RedisServer

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(peers, "_LEASE_SECONDS", 600)
    with RedisServer(tmp_path) as redis:
        async with AsyncExitStack() as stack:
            rig = Rig(stack, tmp_path)
            rig.redis = redis
            await rig.restart()
            yield rig


async def joined(rig):
    catalog = rig.catalog(rig.redis.url)
    catalog.start()
    await until_true(lambda: catalog.peers.leader)
    return catalog


async def pins_are(rig, count):
    return len(await rig.backend.pin_owners()) == count


async def test_only_the_reconciler_restores_pins_and_another_takes_over(rig):
    first, second = await joined(rig), await joined(rig)
    assert (first.peers.leading, second.peers.leading) == (True, False)
    await second.put_span("", OSLO, pin=True)
    with mock.patch.object(second._reconciler, "_spans_of") as used:
        await rig.restart()
        await until(pins_are, rig, 1)
    assert not used.called

    await first._periodic.close()  # It dies, and says no goodbye.
    await first.peers._attend("{}", 0.05)
    await until_true(lambda: second.peers.leading)
    await rig.restart()
    await until(pins_are, rig, 1)


async def test_a_deletion_outlives_the_ingress_that_acknowledged_it(rig):
    async def refuse(span_ids, tenant):
        raise UnavailableError("restarting")

    writer = await joined(rig)
    gone, back = [await writer.put_span("", text, warm=True) for text in (OSLO, LIMA)]
    rig.drop = refuse
    for row in (gone, back):
        await writer.delete("", "span", row.name)
    await writer.put_span("", LIMA)
    await writer.close()
    del rig.drop
    assert await rig.holds_everywhere([gone.name, back.name])

    heir = await joined(rig)
    await until(rig.holds_everywhere, [back.name])
    await until_true(lambda: not heir._rows._registry.releases())


async def test_pins_that_a_dying_writer_left_half_done_are_mended(rig):
    await joined(rig)
    writer = await joined(rig)
    kept = await writer.put_span("", OSLO, pin=True)
    owners = {owner_of(kept.key, "")}

    async def never(edit):
        stuck.append(edit)
        await asyncio.Future()

    stuck, writer._rows.change = [], never
    writes = [writer.update("", "span", kept.name, pin=False), writer.put_span("", LIMA, pin=True)]
    tasks = [*map(asyncio.create_task, writes)]
    await until_true(lambda: len(stuck) == 2)
    for task in tasks:
        task.cancel()
    await writer._periodic.close()

    async def mended():
        return await rig.backend.pin_owners() == owners

    await until(mended)


async def test_the_reconciler_warms_a_collection_and_the_others_hear_of_it(rig):
    reconciler, other = await joined(rig), await joined(rig)
    edit = Edit({"oslo": OSLO, "lima": LIMA}, settings={"warm": True})
    row = await other.collections.put("", "cities", edit)
    await until_true(lambda: other.collections.warmer.is_done(row))
    assert len((await rig.held())[0]) == 2
    assert reconciler.collections.warmer._jobs and not other.collections.warmer._jobs


async def test_roles_outlast_an_outage_of_the_registry(rig, monkeypatch):
    first, second = await joined(rig), await joined(rig)
    monkeypatch.setattr(peers, "_PATIENCE_SECONDS", 0.05)
    rig.redis.process.send_signal(signal.SIGSTOP)
    try:
        await asyncio.gather(first.peers.heartbeat(), second.peers.heartbeat())
        assert (first.peers.leading, second.peers.leading) == (True, False)
    finally:
        rig.redis.process.send_signal(signal.SIGCONT)


async def test_catching_up_reads_only_what_changed(rig, monkeypatch):
    writer, reader = await joined(rig), await joined(rig)
    oslo = await writer.put_span("", OSLO)
    assert await reader.list("", "span") == [oslo]
    monkeypatch.setattr(reader._rows._registry, "versions", None)
    lima = await writer.put_span("", LIMA)
    await writer.delete("", "span", oslo.name)
    assert await reader.list("", "span") == [lima]
