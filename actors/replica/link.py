"""The link between an ingress and a replica: one gRPC stream, which carries all of their calls.

Each side proves that it knows the replica's secret before the other reads a message. The secret
itself travels only through Ray.
"""

import asyncio
import contextlib
import hmac
import itertools
import logging
import secrets
import ssl
import time
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import grpc
from msgspec import msgpack

from affix.actors.replica import protocol
from affix.engine.errors import ContextLengthError, RequestError
from affix.engine.requests.outputs import Output, OutputBuffer

logger = logging.getLogger(__name__)

Incoming = TypeVar("Incoming")

_SERVICE, _METHOD = "affix.Replica", "Link"
# Nodes' addresses come and go, so certificates are issued for a name.
_TLS_NAME = "affix"
_TLS_FILES = "tls.crt", "tls.key", "ca.crt"
_OPTIONS: list[tuple[str, int | str]] = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.address_http_proxy_enabled_addresses", ""),
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", -1),
    # The router reconnects and moves requests itself.
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # A fixed window saves the pings that would size one, each of which wakes both processes.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2**22),
]
_HELLO_SECONDS = 30
# A call is paused once this many tokens and alternatives have waited this long for their reader.
_MOST_UNREAD = 8192
_UNREAD_SECONDS = 0.5
_FAILURES = {
    "context_length": ContextLengthError,
    "request": RequestError,
    "internal": RuntimeError,
}


class ProtocolMismatchError(ConnectionError):
    """The replica runs another version of Affix, so trying again won't help."""


class ReplicaLostError(Exception):
    """The replica went away before it had answered in full."""


class ReaderBehindError(Exception):
    """The call was cancelled because its outputs lay unread. Resume it from those."""


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int
    secret: str = field(repr=False)
    protocol: int = 1
    """The replica's `PROTOCOL_VERSION`."""


class MessageStream(Generic[Incoming]):
    """Carries messages both ways, in order. Those that wait together share a gRPC message."""

    def __init__(self, rpc: Any, decoder: msgpack.Decoder[list[Incoming]]) -> None:
        self._rpc = rpc
        self._decoder = decoder
        self._received: deque[Incoming] = deque()
        self._unsent: list[object] = []
        self._closed = False
        self._changed = asyncio.Event()

    def send(self, message: object) -> None:
        """Never blocks. What is sent once it has closed is dropped."""
        if not self._closed:
            self._unsent.append(message)
            self._changed.set()

    async def receive(self) -> Incoming:
        while not self._received:
            if (packet := await self._rpc.read()) is grpc.aio.EOF:
                raise ConnectionResetError("the other side closed the link")
            self._received += self._decoder.decode(packet)
        return self._received.popleft()

    def close(self) -> None:
        """Ends `carry`, once what was sent has been written."""
        self._closed = True
        self._changed.set()

    async def carry(self, talk: "Talk[Incoming]") -> None:
        tasks = asyncio.create_task(talk(self)), asyncio.create_task(self._write())
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._closed = True
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for task in done:
            task.result()

    async def _write(self) -> None:
        while self._unsent or not self._closed:
            if messages := self._unsent:
                self._unsent = []
                # The reader reports a lost stream, after it has read all that came before.
                with contextlib.suppress(
                    grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError
                ):
                    await self._rpc.write(msgpack.encode(messages))
            else:
                self._changed.clear()
                await self._changed.wait()


Talk = Callable[[MessageStream[Incoming]], Coroutine[None, None, None]]


async def listen(
    host: str, tls: Path | None, talk: Talk[protocol.IngressMessage]
) -> tuple[grpc.aio.Server, Address]:
    """Runs `talk` for each ingress that connects."""
    secret, used = secrets.token_hex(32), set[str]()

    async def answer(_: object, context: Any) -> None:
        given = dict(context.invocation_metadata())
        nonce = given.get("nonce", "")
        if nonce in used or not _proves(given.get("proof"), secret, "ingress", nonce):
            logger.warning("refused a connection from %s, which lacks the secret", context.peer())
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the replica has another secret")
        used.add(nonce)
        await context.send_initial_metadata([("proof", _proof(secret, "replica", nonce))])
        try:
            await MessageStream(context, protocol.FROM_INGRESS).carry(talk)
        except ConnectionError:
            logger.debug("an ingress has left")
        except Exception:
            logger.exception("the link to an ingress failed")

    methods: dict[str, Any] = {_METHOD: grpc.stream_stream_rpc_method_handler(answer)}
    handler = grpc.method_handlers_generic_handler(_SERVICE, methods)
    server = grpc.aio.server(handlers=[handler], options=_OPTIONS)
    if tls:

        def certificates() -> Any:
            certificate, key, authority = _read_tls(tls)
            return grpc.ssl_server_certificate_configuration([(key, certificate)], authority)

        # They are read for each connection, so that renewed ones are taken up.
        credentials = grpc.dynamic_ssl_server_credentials(certificates(), certificates, True)
        port = server.add_secure_port(_target(host, 0), credentials)
    else:
        port = server.add_insecure_port(_target(host, 0))
    await server.start()
    return server, Address(host, port, secret, protocol.PROTOCOL_VERSION)


async def connect(address: Address, tls: Path | None, talk: Talk[protocol.ReplicaMessage]) -> None:
    """Runs `talk` with the replica. Raises OSError if that can't be reached, or is lost."""
    if address.protocol != protocol.PROTOCOL_VERSION:
        raise ProtocolMismatchError(
            f"the ingress speaks protocol version {protocol.PROTOCOL_VERSION} and the replica "
            f"version {address.protocol}; run the same version of Affix on every node"
        )
    target, nonce = _target(address.host, address.port), secrets.token_hex(16)
    if tls:
        certificate, key, authority = _read_tls(tls)
        credentials = grpc.ssl_channel_credentials(authority, key, certificate)
        options = [*_OPTIONS, ("grpc.ssl_target_name_override", _TLS_NAME)]
        channel = grpc.aio.secure_channel(target, credentials, options)
    else:
        channel = grpc.aio.insecure_channel(target, _OPTIONS)
    try:
        ours = ("nonce", nonce), ("proof", _proof(address.secret, "ingress", nonce))
        rpc: Any = channel.stream_stream(f"/{_SERVICE}/{_METHOD}")(metadata=ours)
        async with asyncio.timeout(_HELLO_SECONDS):
            if not (theirs := (await rpc.initial_metadata()).get("proof")):
                raise ConnectionRefusedError(await rpc.details())
        if not _proves(theirs, address.secret, "replica", nonce):
            raise ConnectionRefusedError("the other side doesn't know the replica's secret")
        await MessageStream(rpc, protocol.FROM_REPLICA).carry(talk)
    except grpc.aio.AioRpcError as error:
        raise ConnectionResetError(error.details()) from None
    finally:
        await channel.close()


async def check_tls(folder: Path) -> None:
    """Raises ValueError unless an ingress and a replica with these files accept each other."""

    async def hang_up(stream: object) -> None:
        pass

    certificate, key, authority = (folder / name for name in _TLS_FILES)
    try:
        _read_tls(folder)  # Names a missing file, which `ssl` doesn't.
        ssl.create_default_context(cafile=authority).load_cert_chain(certificate, key, b"")
        server, address = await listen("127.0.0.1", folder, hang_up)
        try:
            await connect(address, folder, hang_up)
        finally:
            await server.stop(None)
    except OSError as error:
        raise ValueError(
            f"--link-tls: {folder} needs a tls.crt that its ca.crt has signed for the name "
            f"{_TLS_NAME!r}, as server and client, and its tls.key with no password: {error}"
        ) from None


def _read_tls(folder: Path) -> list[bytes]:
    return [(folder / name).read_bytes() for name in _TLS_FILES]


def _target(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _proof(secret: str, role: str, nonce: str) -> str:
    return hmac.digest(secret.encode(), f"{role} {nonce}".encode(), "sha256").hex()


def _proves(proof: str | None, secret: str, role: str, nonce: str) -> bool:
    return hmac.compare_digest((proof or "").encode(), _proof(secret, role, nonce).encode())


class RemoteCall:
    """A command in progress. Close it, and the replica stops working on it."""

    def __init__(self, cancel: Callable[[], None]) -> None:
        self.close = cancel
        self._outputs = OutputBuffer()
        self._unread = 0
        self._unread_since = 0.0
        self._done = False
        self._result: protocol.Result | Exception = None
        self._changed = asyncio.Event()

    async def outputs(self) -> list[Output]:
        """What has come since last time, merged, waiting for some. Empty once the call is over."""
        while not self._outputs and not self._done:
            self._changed.clear()
            await self._changed.wait()
        outputs, self._unread = self._outputs.take(), 0
        if not outputs and isinstance(self._result, Exception):
            raise self._result
        return outputs

    async def result(self) -> Any:
        try:
            await self.outputs()
        finally:
            self.close()
        return self._result

    def _extend(self, outputs: list[Output]) -> None:
        now = time.monotonic()
        if not self._outputs:
            self._unread_since = now
        for output in outputs:
            self._unread += len(output.tokens) + sum(len(each.top) for each in output.logprobs)
        self._outputs.put(outputs)
        self._changed.set()
        if self._unread > _MOST_UNREAD and now - self._unread_since > _UNREAD_SECONDS:
            self.close()
            self._finish(ReaderBehindError())

    def _finish(self, result: protocol.Result | Exception) -> None:
        self._done, self._result = True, result
        self._changed.set()


class ReplicaLink:
    """An ingress's calls to one life of one replica."""

    def __init__(
        self, stream: MessageStream[protocol.ReplicaMessage], hello: protocol.Hello
    ) -> None:
        self.hello = hello
        self._stream = stream
        self._calls: dict[int, RemoteCall] = {}
        self._numbers = itertools.count()
        self._lost = False

    @classmethod
    async def open(
        cls, stream: MessageStream[protocol.ReplicaMessage]
    ) -> tuple["ReplicaLink", protocol.StatusReport]:
        async with asyncio.timeout(_HELLO_SECONDS):
            hello, report = await stream.receive(), await stream.receive()
        assert isinstance(hello, protocol.Hello) and isinstance(report, protocol.StatusReport)
        return cls(stream, hello), report

    def start(self, command: protocol.Command) -> RemoteCall:
        number = next(self._numbers)
        self._stream.send(protocol.StartCall(number, protocol.encode_command(command)))
        call = self._calls[number] = RemoteCall(lambda: self._cancel(number))
        if self._lost:
            self._fail_calls()
        return call

    async def run(
        self,
        on_report: Callable[[protocol.StatusReport], None],
        on_others: Callable[[protocol.OthersLoad], None],
        silence_seconds: float,
    ) -> None:
        """Delivers the replica's messages until it is lost, and then fails its open calls.

        A killed process closes its socket. A lost node or a frozen process only falls silent.
        """
        try:
            async with asyncio.timeout(silence_seconds) as silence:
                loop = asyncio.get_running_loop()
                while True:
                    match message := await self._stream.receive():
                        case protocol.OutputBatch(outputs):
                            for number in outputs.keys() & self._calls.keys():
                                for output in outputs[number]:
                                    output.replica = self.hello.id
                                self._calls[number]._extend(outputs[number])
                        case protocol.CallResult(number, result) if number in self._calls:
                            self._calls.pop(number)._finish(result)
                        case protocol.CallFailure(number, kind, reason) if number in self._calls:
                            self._calls.pop(number)._finish(_FAILURES[kind](reason))
                        case protocol.StatusReport():
                            silence.reschedule(loop.time() + silence_seconds)
                            on_report(message)
                        case protocol.OthersLoad():
                            on_others(message)
        finally:
            self._lost = True
            self._fail_calls()

    def _cancel(self, number: int) -> None:
        if self._calls.pop(number, None):
            self._stream.send(protocol.CancelCall(number))

    def _fail_calls(self) -> None:
        while self._calls:
            self._calls.popitem()[1]._finish(ReplicaLostError(self.hello.id))
