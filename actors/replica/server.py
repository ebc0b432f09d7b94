"""Serves one engine to the ingresses that connect to it. Needs no Ray."""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections import Counter
from typing import TYPE_CHECKING, assert_never

from affix.actors.transport import messages
from affix.actors.transport.channel import Address, Channel
from affix.engine.errors import RequestError
from affix.engine.requests.outputs import Output

if TYPE_CHECKING:
    from affix.engine.loop import EngineLoop

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0
_BUSY_REPORT_SECONDS = 0.1
# Tokens that come faster than this share a message. First and last tokens never wait.
_COALESCE_SECONDS = 0.015


class ReplicaServer:
    def __init__(self, engine: "EngineLoop", id: str, node: str) -> None:
        self._engine = engine
        self._hello = messages.Hello(id, time.time_ns(), os.getpid(), node, engine.info)
        self._secret = secrets.token_hex(32)
        self._sessions: set[_Session] = set()

    async def listen(self, host: str) -> Address:
        self._server = await asyncio.start_server(self._serve, host, 0)
        return Address(host, self._server.sockets[0].getsockname()[1], self._secret)

    async def close(self, drain_seconds: float = 0.0) -> None:
        """Gives running calls time to finish. Their ingress moves what is left elsewhere."""
        self._server.close()
        deadline = time.monotonic() + drain_seconds
        while time.monotonic() < deadline and any(session.busy for session in self._sessions):
            await asyncio.sleep(0.05)
        for session in self._sessions:
            session.close()
        while self._sessions:
            await asyncio.sleep(0.001)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not self._engine.alive:
            return writer.close()  # Or the ingress would take it for ready, each time it retries.
        try:
            channel = await Channel.accept(reader, writer, self._secret)
        except OSError as error:
            logger.warning("refused a connection: %r", error)
            return
        session = _Session(self._engine, self._hello, channel)
        self._sessions.add(session)
        try:
            await session.run()
        finally:
            self._sessions.remove(session)


class _Session:
    """One ingress's calls. They are cancelled when it goes away."""

    def __init__(self, engine: "EngineLoop", hello: messages.Hello, channel: Channel) -> None:
        self._engine = engine
        self._hello = hello
        self._channel = channel
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._active = asyncio.Event()
        self._unsent: dict[int, list[Output]] = {}
        self._flush_timer: asyncio.TimerHandle | None = None
        self._flushed_at = 0.0
        self._reported_keys: frozenset[bytes] = frozenset()
        self._reported_version: object = None

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    def close(self) -> None:
        self._channel.close()

    async def run(self) -> None:
        self._channel.send(self._hello)
        self._report()
        reporter = asyncio.create_task(self._keep_reporting())
        try:
            with contextlib.suppress(OSError):
                while True:
                    self._dispatch(await self._channel.receive())
        finally:
            self.close()
            for task in (reporter, *self._calls.values()):
                task.cancel()

    def _dispatch(self, message: object) -> None:
        match message:
            case messages.Start(call, command):
                task = self._calls[call] = asyncio.create_task(self._answer(call, command))
                task.add_done_callback(lambda _: self._calls.pop(call))
                self._active.set()
            case messages.Cancel(call) if call in self._calls:
                self._calls[call].cancel()

    async def _answer(self, call: int, command: messages.Command) -> None:
        try:
            done = messages.Done(call, await self._execute(call, command))
        except RequestError as error:
            done = messages.Done(call, error=RequestError(str(error)))
        except Exception as error:
            logger.exception("a call failed")
            if not self._engine.alive:
                self.close()  # The ingress then treats it as any other death.
            done = messages.Done(call, error=RuntimeError(f"the replica failed: {error!r}"))
        self._flush()
        self._channel.send(done)

    async def _execute(self, call: int, command: messages.Command) -> object:
        match command:
            case messages.Generate(requests):
                async with contextlib.aclosing(self._engine.generate(requests)) as stream:
                    async for outputs in stream:
                        self._queue(call, outputs)
            case messages.Warm(spans, reuse):
                await self._engine.warm(spans, reuse)
            case messages.Pin(owner, spans, reuse):
                await self._engine.call(lambda engine: engine.pin(owner, spans, reuse))
            case messages.Drop(span_ids, tenant):
                await self._engine.call(lambda engine: engine.drop(span_ids, tenant))
                self._report()
            case messages.Describe():
                self._report()
                return self._span_tokens()
            case _:
                assert_never(command)
        return None

    def _queue(self, call: int, outputs: list[Output]) -> None:
        self._unsent.setdefault(call, []).extend(outputs)
        if any(output.report for output in outputs):
            self._flush()
        elif self._flush_timer is None:
            # Even with no delay, this runs after the step's outputs for the other calls are in.
            delay = max(0.0, self._flushed_at + _COALESCE_SECONDS - time.monotonic())
            self._flush_timer = asyncio.get_running_loop().call_later(delay, self._flush)

    def _flush(self) -> None:
        if self._flush_timer:
            self._flush_timer.cancel()
            self._flush_timer = None
        if self._unsent:
            self._channel.send(messages.Progress(self._unsent))
            self._unsent = {}
            self._flushed_at = time.monotonic()

    async def _keep_reporting(self) -> None:
        cost = 0.0
        while self._engine.alive:
            if not self._calls:
                self._active.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._active.wait(), _HEARTBEAT_SECONDS)
            # Comparing a large pool's keys holds the GIL, so it gets at most 2% of the time.
            await asyncio.sleep(min(max(_BUSY_REPORT_SECONDS, 50 * cost), _HEARTBEAT_SECONDS))
            started = time.thread_time()
            self._report()
            cost = time.thread_time() - started
        self.close()

    def _report(self) -> None:
        added = removed = frozenset[bytes]()
        version = self._engine.resident_version
        if version != self._reported_version:
            keys = frozenset(self._engine.resident())
            added, removed = keys - self._reported_keys, self._reported_keys - keys
            self._reported_keys, self._reported_version = keys, version
        stats = self._engine.stats()
        self._channel.send(messages.Report(self._hello.epoch, stats, added, removed))

    def _span_tokens(self) -> dict[str, int]:
        tokens = Counter[str]()
        for item in self._engine.resident().values():
            for id in item.span_ids:
                tokens[id] += item.tokens
        return dict(tokens)
