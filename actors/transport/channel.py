"""Messages over one TCP connection between an ingress and a replica.

`affix bench transport` compares it with gRPC and with Serve's handles. Messages are pickled, so
none is read before each side has proved that it knows the replica's secret, which travels only
through Ray, and has named the same protocol version.
"""

import asyncio
import contextlib
import hmac
import logging
import pickle
import secrets
import struct
from dataclasses import dataclass, field
from typing import NoReturn, Protocol

PROTOCOL_VERSION = 1

_LENGTH = struct.Struct("!I")
# The magic, the version and a nonce. Version 0 sends 32 random bytes in its place.
_GREETING = struct.Struct("!6sH24s")
_MAGIC = b"affix\0"
_HANDSHAKE_SECONDS = 30
_GOODBYE_SECONDS = 2


class ProtocolMismatchError(ConnectionError):
    """The other side runs another version of Affix, so trying again won't help."""


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int
    secret: str = field(repr=False)


class MessageStream(Protocol):
    """Carries messages both ways, in order."""

    def send(self, message: object) -> None:
        """Never blocks. What is sent once it has closed is dropped; `receive` reports the loss."""

    async def receive(self) -> object:
        """Raises OSError once the connection is gone."""

    def close(self) -> None: ...


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def connect(cls, address: Address) -> "Channel":
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            channel = cls(*await asyncio.open_connection(address.host, address.port))
        await channel._shake_hands(address.secret, own="ingress", other="replica")
        return channel

    @classmethod
    async def accept(
        cls, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: str
    ) -> "Channel":
        channel = cls(reader, writer)
        await channel._shake_hands(secret, own="replica", other="ingress")
        return channel

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            self._writer.write(_LENGTH.pack(len(payload)) + payload)

    async def receive(self) -> object:
        (length,) = _LENGTH.unpack(await self._read(_LENGTH.size))
        return pickle.loads(await self._read(length))

    def close(self) -> None:
        # What the other side hasn't read by now it may never read.
        transport = self._writer.transport
        transport.abort() if transport.get_write_buffer_size() else transport.close()

    async def _read(self, count: int) -> bytes:
        try:
            return await self._reader.readexactly(count)
        except asyncio.IncompleteReadError:
            raise ConnectionResetError("the other side closed the connection") from None

    async def _shake_hands(self, secret: str, own: str, other: str) -> None:
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                version = await self._authenticate(secret, own, other)
                if version != PROTOCOL_VERSION:
                    await self._refuse({own: PROTOCOL_VERSION, other: version}, tell=not version)
        except BaseException:
            self.close()
            raise

    async def _authenticate(self, secret: str, own: str, other: str) -> int:
        """Returns the other side's protocol version. Keep this exchange as it is in all of them."""

        def proof(role: str, greeting: bytes) -> bytes:
            return hmac.digest(secret.encode(), role.encode() + greeting, "sha256")

        ours = _GREETING.pack(_MAGIC, PROTOCOL_VERSION, secrets.token_bytes(_GREETING.size))
        self._writer.write(ours)
        theirs = await self._read(_GREETING.size)
        self._writer.write(proof(own, theirs))
        expected = proof(other, ours)
        if not hmac.compare_digest(await self._read(len(expected)), expected):
            raise ConnectionRefusedError("the other side doesn't know the secret")
        magic, version, _ = _GREETING.unpack(theirs)
        return int(version) if magic == _MAGIC else 0

    async def _refuse(self, versions: dict[str, int], tell: bool) -> NoReturn:
        reason = (
            f"the ingress speaks protocol version {versions['ingress']} and the replica version "
            f"{versions['replica']}; run the same version of Affix on every node"
        )
        if tell:
            # Version 0 checks no version. Such an ingress reads two messages, then stops retrying.
            self.send(_LogLine(reason))
            self.send(None)
        with contextlib.suppress(OSError):  # Closing with bytes unread could lose what we sent.
            self._writer.write_eof()
            async with asyncio.timeout(_GOODBYE_SECONDS):
                while await self._reader.read(2**16):
                    pass
        raise ProtocolMismatchError(reason)


@dataclass(frozen=True, slots=True)
class _LogLine:
    """Unpickles as an error in the reader's log, since version 0 has no message for one."""

    text: str

    def __reduce__(self) -> tuple[object, ...]:
        return logging.Logger.error, (logging.getLogger("affix"), self.text)
