"""One replica, and three ways to carry the same messages to it and back.

The rivals get all that makes ours cheap: one long-lived stream for every request, one message for
a whole step, and plain pickle, with no protobuf of the contents and no encryption.
"""

import asyncio
import contextlib
import pickle
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, cast

import grpc
from ray.serve.handle import DeploymentHandle

from affix.actors.replica.server import ReplicaServer
from affix.actors.serve_internals import keep_replica_on_loopback
from affix.actors.transport.channel import Address, Channel, MessageStream
from affix.bench.transport.paced_engine import PacedEngine
from affix.engine.loop import EngineLoop

_HOST = "127.0.0.1"
_GRPC_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    # Retries buffer what is sent, and the other two measure what nobody reads here.
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    ("grpc.http2.bdp_probe", 0),
]

Handle = DeploymentHandle[Any]


class PacketStream:
    """A `MessageStream` over packets, each of which holds all the messages that were waiting."""

    def __init__(self, read: Callable[[], Awaitable[bytes | None]]) -> None:
        self._read = read
        self._received: deque[object] = deque()
        self._unsent: list[object] = []
        self._changed = asyncio.Event()
        self._closed = False

    def send(self, message: object) -> None:
        self._unsent.append(message)
        self._changed.set()

    async def receive(self) -> object:
        if not self._received:
            if not (packet := await self._read()):
                raise ConnectionResetError("the other side closed the stream")
            self._received.extend(pickle.loads(packet))
        return self._received.popleft()

    def close(self) -> None:
        self._closed = True
        self._changed.set()

    async def packets(self) -> AsyncIterator[bytes]:
        while await self._changed.wait() and not self._closed:
            self._changed.clear()
            unsent, self._unsent = self._unsent, []
            yield pickle.dumps(unsent, pickle.HIGHEST_PROTOCOL)

    async def write_to(self, write: Callable[[bytes], Awaitable[object]]) -> None:
        async for packet in self.packets():
            await write(packet)


class PacedReplica:
    """A Serve replica that answers over all three, so that they share one process."""

    async def __init__(self) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        self._engine = EngineLoop(cast(Any, PacedEngine()))
        self._server = ReplicaServer(self._engine, "paced", "local")
        self._address = await self._server.listen(_HOST)
        self._from_handle: asyncio.Queue[bytes] = asyncio.Queue()
        methods = {"Talk": grpc.stream_stream_rpc_method_handler(self._talk_over_grpc)}
        service = grpc.method_handlers_generic_handler("Replica", methods)
        self._grpc = grpc.aio.server(handlers=[service], options=_GRPC_OPTIONS)
        self._grpc_port: int = self._grpc.add_insecure_port(f"{_HOST}:0")
        await self._grpc.start()

    async def address(self) -> Address:
        return self._address

    async def grpc_port(self) -> int:
        return self._grpc_port

    async def cpu_seconds(self) -> float:
        """Of this process, but for the engine's thread."""
        return await self._engine.call(lambda _: time.process_time() - time.thread_time())

    async def put(self, packet: bytes) -> None:
        self._from_handle.put_nowait(packet)

    async def packets(self) -> AsyncIterator[bytes]:
        stream = PacketStream(self._from_handle.get)
        serving = asyncio.create_task(self._server.serve(stream))
        async for packet in stream.packets():
            yield packet
        await serving

    async def _talk_over_grpc(self, _: object, context: Any) -> None:
        stream = PacketStream(context.read)
        await asyncio.gather(self._server.serve(stream), stream.write_to(context.write))


@contextlib.asynccontextmanager
async def over_affix(replica: Handle) -> AsyncIterator[MessageStream]:
    with contextlib.closing(await Channel.connect(await _ask(replica, "address"))) as channel:
        yield channel


@contextlib.asynccontextmanager
async def over_grpc(replica: Handle) -> AsyncIterator[MessageStream]:
    target = f"{_HOST}:{await _ask(replica, 'grpc_port')}"
    async with grpc.aio.insecure_channel(target, _GRPC_OPTIONS) as channel:
        call = channel.stream_stream("/Replica/Talk")()
        stream = PacketStream(call.read)
        async with _writing(stream, call.write):
            yield stream
        await call.done_writing()
        while await call.read():
            pass


@contextlib.asynccontextmanager
async def over_serve(replica: Handle) -> AsyncIterator[MessageStream]:
    """A handle streams only one way, so each packet to the replica is a call."""
    direct: Any = replica.options(
        _by_reference=False, request_serialization="pickle", response_serialization="pickle"
    )
    put = direct.options(method_name="put")
    packets = direct.options(method_name="packets", stream=True).remote()
    stream = PacketStream(packets.__anext__)
    async with _writing(stream, put.remote):
        yield stream
    await put.remote(b"")
    async for _ in packets:
        pass


CARRIERS = {"Affix": over_affix, "grpc.aio": over_grpc, "Serve handle": over_serve}


async def cpu_seconds(replica: Handle) -> float:
    """Of this process and the replica's, with all their threads but the engine's."""
    return float(await _ask(replica, "cpu_seconds")) + time.process_time()


async def _ask(replica: Handle, method: str) -> Any:
    return await getattr(replica, method).remote()


@contextlib.asynccontextmanager
async def _writing(
    stream: PacketStream, write: Callable[[bytes], Awaitable[object]]
) -> AsyncIterator[None]:
    writer = asyncio.create_task(stream.write_to(write))
    try:
        yield
    finally:
        stream.close()
        await writer
