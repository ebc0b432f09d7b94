"""Messages over one TCP connection between an ingress and a replica.

A Serve handle costs milliseconds a call and a chunk; this costs tens of microseconds. Messages are
pickled, so nothing is read before each side has proved that it knows the replica's secret, which
travels only through Ray.
"""

import asyncio
import hmac
import pickle
import secrets
import struct
from dataclasses import dataclass, field

_LENGTH = struct.Struct("!I")
_NONCE_BYTES = 32
_HANDSHAKE_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int
    secret: str = field(repr=False)


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def connect(cls, address: Address) -> "Channel":
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            channel = cls(*await asyncio.open_connection(address.host, address.port))
        await channel._authenticate(address.secret, own=b"ingress", other=b"replica")
        return channel

    @classmethod
    async def accept(
        cls, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, secret: str
    ) -> "Channel":
        channel = cls(reader, writer)
        await channel._authenticate(secret, own=b"replica", other=b"ingress")
        return channel

    def send(self, message: object) -> None:
        """Never blocks. What is sent to a closed channel is dropped; `receive` reports the loss."""
        if not self._writer.is_closing():
            payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
            self._writer.write(_LENGTH.pack(len(payload)) + payload)

    async def receive(self) -> object:
        """Raises OSError once the connection is gone."""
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

    async def _authenticate(self, secret: str, own: bytes, other: bytes) -> None:
        def proof(role: bytes, nonce: bytes) -> bytes:
            return hmac.digest(secret.encode(), role + nonce, "sha256")

        challenge = secrets.token_bytes(_NONCE_BYTES)
        expected = proof(other, challenge)
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                self._writer.write(challenge)
                self._writer.write(proof(own, await self._read(_NONCE_BYTES)))
                if not hmac.compare_digest(await self._read(len(expected)), expected):
                    raise ConnectionRefusedError("the other side doesn't know the secret")
        except BaseException:
            self.close()
            raise
