"""Serves one engine to the ingresses that connect to it. Needs no Ray."""

import asyncio
import contextlib
import logging
import os
import secrets
import time
from collections import defaultdict
from typing import assert_never

from affix.actors.replica.loads import LoadBoard
from affix.actors.transport import messages
from affix.actors.transport.channel import Address, Channel, MessageStream, ProtocolMismatchError
from affix.engine.errors import RequestError
from affix.engine.loop import EngineLoop, Mailbox
from affix.engine.requests.outputs import Output
from affix.kvstore.items import Item, span_length

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0
_BUSY_REPORT_SECONDS = 0.1
# Tokens that come faster than this share a message. First and last tokens never wait.
COALESCE_SECONDS = 0.015


class ReplicaServer:
    def __init__(self, engine: EngineLoop, id: str, node: str) -> None:
        self._engine = engine
        self._hello = messages.Hello(id, time.time_ns(), os.getpid(), node, engine.info)
        self._secret = secrets.token_hex(32)
        self._sessions: set[_IngressSession] = set()
        self._loads = LoadBoard()

    async def listen(self, host: str) -> Address:
        self._server = await asyncio.start_server(self._accept, host, 0)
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

    async def serve(self, channel: MessageStream) -> None:
        """Answers one ingress until it goes away."""
        session = _IngressSession(self._engine, self._hello, channel, self._loads)
        self._sessions.add(session)
        try:
            await session.run()
        finally:
            self._sessions.remove(session)

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not self._engine.alive:
            return writer.close()  # Or the ingress would take it for ready, each time it retries.
        try:
            channel = await Channel.accept(reader, writer, self._secret)
        except ProtocolMismatchError as error:
            logger.error("refused an ingress: %s", error)
        except OSError as error:
            logger.warning("refused a connection: %r", error)
        else:
            await self.serve(channel)


class _IngressSession:
    """One ingress's calls. They are cancelled when it goes away."""

    def __init__(
        self, engine: EngineLoop, hello: messages.Hello, channel: MessageStream, loads: LoadBoard
    ) -> None:
        self._loads = loads
        self._engine = engine
        self._hello = hello
        self._channel = channel
        self._generations: dict[int, Mailbox] = {}
        self._other_calls: dict[int, asyncio.Task[None]] = {}
        self._active = asyncio.Event()
        self._flush_timer: asyncio.TimerHandle | None = None
        self._flushed_at = 0.0
        self._reported_keys: frozenset[bytes] = frozenset()
        self._reported_version: object = None

    @property
    def busy(self) -> bool:
        return bool(self._generations or self._other_calls)

    def close(self) -> None:
        self._channel.close()

    async def run(self) -> None:
        self._channel.send(self._hello)
        self._report()
        self._loads.join(self, self._tell_of_others)
        reporter = asyncio.create_task(self._keep_reporting())
        try:
            with contextlib.suppress(OSError):
                while True:
                    self._dispatch(await self._channel.receive())
        finally:
            self.close()
            reporter.cancel()
            for call in [*self._generations, *self._other_calls]:
                self._cancel(call)
            self._loads.leave(self)

    def _tell_of_others(self, load: messages.OthersLoad) -> None:
        self._channel.send(load)
        self._active.set()  # Their requests change the cache too.

    def _dispatch(self, message: object) -> None:
        match message:
            case messages.StartCall(call, messages.GenerateCommand(requests) as command):
                self._loads.opened(self, call, command)
                self._generations[call] = self._engine.submit(requests, self._outputs_arrived)
                self._active.set()
            case messages.StartCall(call, command):
                assert not isinstance(command, messages.GenerateCommand)
                task = self._other_calls[call] = asyncio.create_task(self._answer(call, command))
                task.add_done_callback(lambda _: self._other_calls.pop(call))
                self._active.set()
            case messages.CancelCall(call):
                self._cancel(call)

    def _cancel(self, call: int) -> None:
        if mailbox := self._generations.pop(call, None):
            self._engine.cancel(mailbox)
            self._loads.closed(self, call)
        elif task := self._other_calls.get(call):
            task.cancel()

    async def _answer(self, call: int, command: messages.CacheCommand) -> None:
        try:
            result = messages.CallResult(call, await self._execute(command))
        except Exception as error:
            result = self._failure(call, error)
        self._channel.send(result)

    async def _execute(self, command: messages.CacheCommand) -> object:
        match command:
            case messages.WarmCommand(spans, reuse, background):
                await self._engine.warm(spans, reuse, background)
                self._report()
            case messages.PinCommand(owner, spans, reuse):
                await self._engine.call(lambda engine: engine.pin(owner, spans, reuse))
            case messages.DropCommand(span_ids, tenant):
                await self._engine.call(lambda engine: engine.drop(span_ids, tenant))
                self._report()
            case messages.DescribeCommand():
                self._report()
                return self._span_tokens()
            case messages.PinOwnersCommand():
                return await self._engine.call(lambda engine: engine._cache.pin_owners())
            case _:
                assert_never(command)
        return None

    def _failure(self, call: int, error: Exception) -> messages.CallResult:
        if isinstance(error, RequestError):
            return messages.CallResult(call, error=type(error)(str(error)))
        logger.error("a call failed", exc_info=error)
        if not self._engine.alive:
            self.close()  # The ingress then treats it as any other death.
        return messages.CallResult(call, error=RuntimeError(f"the replica failed: {error!r}"))

    def _outputs_arrived(self, urgent: bool) -> None:
        delay = self._flushed_at + COALESCE_SECONDS - time.monotonic()
        if urgent or delay <= 0:
            self._flush()
        elif self._flush_timer is None:
            self._flush_timer = asyncio.get_running_loop().call_later(delay, self._flush)

    def _flush(self) -> None:
        """Sends what waits in every call's mailbox, as one message."""
        if self._flush_timer:
            self._flush_timer.cancel()
            self._flush_timer = None
        batch: dict[int, list[Output]] = {}
        results: list[messages.CallResult] = []
        for call, mailbox in self._generations.items():
            try:
                if outputs := mailbox.take():
                    batch[call] = outputs
                    self._loads.answering(self, call)
                if not mailbox.unfinished:
                    results.append(messages.CallResult(call))
            except Exception as error:
                results.append(self._failure(call, error))
        if batch:
            self._channel.send(messages.OutputBatch(batch))
            self._flushed_at = time.monotonic()
        for result in results:
            self._cancel(result.call)
            self._channel.send(result)

    async def _keep_reporting(self) -> None:
        cost = 0.0
        while self._engine.alive:
            if not self.busy:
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
        self._channel.send(messages.StatusReport(self._hello.epoch, stats, added, removed))

    def _span_tokens(self) -> dict[str, int]:
        copies = defaultdict[str, list[Item]](list)
        for item in self._engine.resident().values():
            for id in item.span_ids:
                copies[id].append(item)
        return {id: span_length(items) for id, items in copies.items()}
