"""An ingress and a replica of different versions refuse each other, and say why."""

import asyncio
import hmac
import logging
import pickle
import struct
from contextlib import asynccontextmanager, closing

import pytest

from affix.actors.replica.server import ReplicaServer
from affix.actors.transport.channel import PROTOCOL_VERSION, Address
from affix.cluster.backend import UnavailableError
from affix.cluster.routing.backend import RoutedBackend
from affix.cluster.routing.router import RequestRouter
from affix.engine.loop import EngineLoop
from support.engines import empty_engine, new_engine, request, text
from support.local_cluster import until

LATER = PROTOCOL_VERSION + 1
GREETINGS = {0: bytes(range(32)), LATER: b"affix\0" + struct.pack("!H", LATER) + bytes(24)}
# A class that has since moved, as in any message of another version.
UNREADABLE = b"caffix.actors.messages\nHello\n."

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("version", GREETINGS)]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def speak(reader, writer, secret, role, version):
    """Acts as a peer of that version, and returns the messages that it is sent, still pickled."""
    with closing(writer):
        writer.write(GREETINGS[version])
        writer.write(hmac.digest(secret.encode(), role + await reader.readexactly(32), "sha256"))
        await reader.readexactly(32)
        writer.write(struct.pack("!I", len(UNREADABLE)) + UNREADABLE)
        rest, received = await reader.read(), []
    while rest:
        end = 4 + struct.unpack("!I", rest[:4])[0]
        received.append(rest[4:end])
        rest = rest[end:]
    return received


@asynccontextmanager
async def router_for_replica_of(version):
    """Also gives what that replica was sent, on each connection."""
    connections = []

    async def answer(reader, writer):
        connections.append(await speak(reader, writer, "secret", b"replica", version))

    router = RequestRouter("ttft", max_queue=8, wait_seconds=0.05)
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        router.update({"odd": Address("127.0.0.1", server.sockets[0].getsockname()[1], "secret")})
        try:
            yield router, connections
        finally:
            await router.close()


def reason(ingress, replica):
    return f"the ingress speaks protocol version {ingress} and the replica version {replica}"


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]


async def test_an_ingress_with_only_such_replicas_fails_to_start(version):
    async with router_for_replica_of(version) as (router, _):
        with pytest.raises(ConnectionError, match=reason(PROTOCOL_VERSION, version)):
            await router.info()


async def test_an_ingress_tells_its_log_and_its_callers_and_tries_no_more(version, caplog):
    expected = reason(PROTOCOL_VERSION, version)
    async with router_for_replica_of(version) as (router, connections):
        await until(lambda: router.refused and not router._followers)
        router.update(router._addresses)
        assert not router._followers and len(connections) == 1
        backend = RoutedBackend(router, empty_engine().info)
        with pytest.raises(UnavailableError, match=f"replica odd won't be used: {expected}"):
            await anext(backend.generate([request(text(0, 3))]))
    (logged,) = errors(caplog)
    assert expected in logged


async def test_a_replica_tells_its_log_and_that_of_an_ingress_with_no_version(version, caplog):
    expected = reason(version, PROTOCOL_VERSION)
    with closing(EngineLoop(new_engine())) as loop:
        replica = ReplicaServer(loop, "r0", "node")
        address = await replica.listen("127.0.0.1")
        try:
            streams = await asyncio.open_connection(address.host, address.port)
            received = await speak(*streams, address.secret, b"ingress", version)
            await until(lambda: errors(caplog))
        finally:
            await replica.close()
    (logged,) = errors(caplog)
    assert expected in logged

    caplog.clear()
    assert [*map(pickle.loads, received)] == ([] if version else [None, None])
    assert [expected in line for line in errors(caplog)] == ([] if version else [True])
