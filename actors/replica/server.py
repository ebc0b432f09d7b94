"""Serves one engine to the ingresses that connect to it. Needs no Ray."""

import asyncio
import contextlib
import logging
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import assert_never

from affix.actors.replica import link, protocol
from affix.engine.async_engine import AsyncEngine, OutputCollector
from affix.engine.errors import ContextLengthError, RequestError
from affix.engine.requests.outputs import Output
from affix.kvstore.entries import CacheEntry, span_length

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0
_BUSY_REPORT_SECONDS = 0.1
# Tokens that come faster than this share a message. First and last tokens never wait.
_COALESCE_SECONDS = 0.015
# So do changes in the ingresses' loads.
_LOAD_SECONDS = 0.005
# How long an ingress gets to read a closing replica's last messages.
_GOODBYE_SECONDS = 2.0

_Stream = link.MessageStream[protocol.IngressMessage]


class ReplicaServer:
    def __init__(self, engine: AsyncEngine, id: str, node: str) -> None:
        self._engine = engine
        self._hello = protocol.Hello(id, time.time_ns(), os.getpid(), node, engine.info)
        self._sessions: set[_IngressSession] = set()
        self._closing = False
        self._loads_timer: asyncio.TimerHandle | None = None
        self._loads_told_at = 0.0

    async def listen(self, host: str, tls: Path | None = None) -> link.Address:
        self._server, address = await link.listen(host, tls, self._serve)
        return address

    async def close(self, drain_seconds: float = 0.0) -> None:
        """Gives running calls time to finish. Their ingress moves what is left elsewhere."""
        self._closing = True
        deadline = time.monotonic() + drain_seconds
        while time.monotonic() < deadline and any(session.busy for session in self._sessions):
            await asyncio.sleep(0.05)
        for session in self._sessions:
            session.stream.close()
        await self._server.stop(_GOODBYE_SECONDS)

    async def _serve(self, stream: _Stream) -> None:
        if self._closing or not self._engine.alive:
            return  # Or the ingress would take it for ready, each time it retries.
        stream.send(self._hello)
        session = _IngressSession(self._engine, self._hello.epoch, stream, self._load_changed)
        self._sessions.add(session)
        self._load_changed()
        try:
            await session.run()
        finally:
            self._load_changed()
            self._sessions.remove(session)

    def _load_changed(self) -> None:
        if len(self._sessions) > 1 and self._loads_timer is None:
            when = self._loads_told_at + _LOAD_SECONDS
            self._loads_timer = asyncio.get_running_loop().call_at(when, self._tell_loads)

    def _tell_loads(self) -> None:
        """Tells each ingress what the others have sent here, so that they don't all pile on."""
        self._loads_timer, self._loads_told_at = None, asyncio.get_running_loop().time()
        loads = {session: session.load() for session in self._sessions}
        all_requests = sum((requests for requests, _ in loads.values()), Counter[str]())
        all_work = sum(work for _, work in loads.values())
        for session, (requests, work) in loads.items():
            session.tell(protocol.OthersLoad(all_requests - requests, all_work - work))


@dataclass(slots=True)
class _Generation:
    outputs: OutputCollector
    tenant: str
    requests: int
    work: float
    """None is left once it has a first token."""


class _IngressSession:
    """One ingress's calls. They are cancelled when it goes away."""

    def __init__(
        self, engine: AsyncEngine, epoch: int, stream: _Stream, load_changed: Callable[[], None]
    ) -> None:
        self.stream = stream
        self._engine = engine
        self._epoch = epoch
        self._load_changed = load_changed
        self._others = protocol.OthersLoad({}, 0.0)
        self._generations: dict[int, _Generation] = {}
        self._other_calls: dict[int, asyncio.Task[None]] = {}
        self._active = asyncio.Event()
        self._flush_timer: asyncio.TimerHandle | None = None
        self._flushed_at = 0.0
        self._reported_keys: frozenset[bytes] = frozenset()
        self._reported_version: object = None

    @property
    def busy(self) -> bool:
        return bool(self._generations or self._other_calls)

    async def run(self) -> None:
        self._report()
        reporter = asyncio.create_task(self._keep_reporting())
        try:
            while True:
                message = await self.stream.receive()
                if isinstance(message, protocol.StartCall):
                    self._start(message.call, message.command)
                else:
                    self._cancel(message.call)
        finally:
            reporter.cancel()
            for call in [*self._generations, *self._other_calls]:
                self._cancel(call)

    def load(self) -> tuple[Counter[str], float]:
        requests = Counter[str]()
        for generation in self._generations.values():
            requests[generation.tenant] += generation.requests
        return requests, sum(generation.work for generation in self._generations.values())

    def tell(self, others: protocol.OthersLoad) -> None:
        if others != self._others:
            self._others = others
            self.stream.send(others)
            self._active.set()  # Their requests change the cache too.

    def _start(self, call: int, encoded: bytes) -> None:
        try:
            command = protocol.decode_command(encoded)
        except Exception as error:
            return self.stream.send(self._failure(call, error))
        if isinstance(command, protocol.GenerateCommand):
            requests = command.requests
            outputs = self._engine.submit(requests, self._outputs_arrived)
            tenant = requests[0].reuse.tenant
            self._generations[call] = _Generation(outputs, tenant, len(requests), command.work)
            self._load_changed()
        else:
            task = self._other_calls[call] = asyncio.create_task(self._answer(call, command))
            task.add_done_callback(lambda _: self._other_calls.pop(call))
        self._active.set()

    def _cancel(self, call: int) -> None:
        if generation := self._generations.pop(call, None):
            self._engine.cancel(generation.outputs)
            self._load_changed()
        elif task := self._other_calls.get(call):
            task.cancel()

    async def _answer(self, call: int, command: protocol.CacheCommand) -> None:
        try:
            self.stream.send(protocol.CallResult(call, await self._execute(command)))
        except Exception as error:
            self.stream.send(self._failure(call, error))

    async def _execute(self, command: protocol.CacheCommand) -> protocol.Result:
        match command:
            case protocol.WarmCommand(spans, reuse, background):
                await self._engine.warm(spans, reuse, background)
                self._report()
            case protocol.PinCommand(owner, spans, reuse):
                await self._engine.call(lambda engine: engine.pin(owner, spans, reuse))
            case protocol.DropCommand(span_ids, tenant):
                await self._engine.call(lambda engine: engine.drop(span_ids, tenant))
                self._report()
            case protocol.AdapterCommand(adapter, held):
                await self._engine.set_adapter(adapter, held)
                self._report()
            case protocol.DescribeCommand():
                self._report()
                return self._span_tokens()
            case protocol.PinOwnersCommand():
                return await self._engine.call(lambda engine: engine.pin_owners())
            case _:
                assert_never(command)
        return None

    def _failure(self, call: int, error: Exception) -> protocol.CallFailure:
        if isinstance(error, ContextLengthError):
            return protocol.CallFailure(call, "context_length", str(error))
        if isinstance(error, RequestError):
            return protocol.CallFailure(call, "request", str(error))
        logger.error("a call failed", exc_info=error)
        if not self._engine.alive:
            self.stream.close()  # The ingress then treats it as any other death.
        return protocol.CallFailure(call, "internal", f"the replica failed: {error!r}")

    def _outputs_arrived(self, urgent: bool) -> None:
        delay = self._flushed_at + _COALESCE_SECONDS - time.monotonic()
        if urgent or delay <= 0:
            self._flush()
        elif self._flush_timer is None:
            self._flush_timer = asyncio.get_running_loop().call_later(delay, self._flush)

    def _flush(self) -> None:
        """Sends the waiting outputs of every call, as one message."""
        if self._flush_timer:
            self._flush_timer.cancel()
            self._flush_timer = None
        batch: dict[int, list[Output]] = {}
        ends: list[protocol.CallResult | protocol.CallFailure] = []
        for call, generation in self._generations.items():
            try:
                if outputs := generation.outputs.take():
                    batch[call] = outputs
                    if generation.work:
                        generation.work = 0.0
                        self._load_changed()
                if not generation.outputs.unfinished:
                    ends.append(protocol.CallResult(call))
            except Exception as error:
                ends.append(self._failure(call, error))
        if batch:
            self.stream.send(protocol.OutputBatch(batch))
            self._flushed_at = time.monotonic()
        for end in ends:
            self._cancel(end.call)
            self.stream.send(end)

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
        self.stream.close()

    def _report(self) -> None:
        added = removed = frozenset[bytes]()
        version = self._engine.resident_version
        if version != self._reported_version:
            keys = self._engine.routing_keys()
            added, removed = keys - self._reported_keys, self._reported_keys - keys
            self._reported_keys, self._reported_version = keys, version
        self.stream.send(protocol.StatusReport(self._epoch, self._engine.stats(), added, removed))

    def _span_tokens(self) -> dict[str, int]:
        copies = defaultdict[str, list[CacheEntry]](list)
        for item in self._engine.resident().values():
            for id in item.span_ids:
                copies[id].append(item)
        return {id: span_length(items) for id, items in copies.items()}
