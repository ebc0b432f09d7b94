"""Runs an engine on a thread of its own, for asyncio callers."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, TypeVar

from affix.engine.requests.layout import Shared
from affix.engine.requests.outputs import Output
from affix.engine.requests.request import Request, Reuse
from affix.engine.status import EngineStats
from affix.kvstore.shape import Item

if TYPE_CHECKING:
    from affix.engine.engine import Engine

logger = logging.getLogger(__name__)

T = TypeVar("T")


class _Mailbox:
    """Outputs on their way to one caller. Those that it hasn't collected yet are merged."""

    def __init__(self) -> None:
        self.request_ids: list[str] = []
        self.arrived = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._outputs: dict[str, Output] = {}

    def put(self, output: Output) -> None:
        with self._lock:
            first = not self._outputs
            if self._outputs.setdefault(output.request_id, output) is not output:
                self._outputs[output.request_id].extend(output)
        if first:
            with suppress(RuntimeError):  # The caller's loop has closed.
                self._loop.call_soon_threadsafe(self.arrived.set)

    def take(self) -> list[Output]:
        with self._lock:
            outputs, self._outputs = self._outputs, {}
        return list(outputs.values())


class EngineLoop:
    def __init__(self, engine: "Engine") -> None:
        self.info = engine.info
        self._engine = engine
        self._inbox: deque[Callable[[], None]] = deque()
        self._mailboxes: dict[str, _Mailbox] = {}
        self._stats = engine.stats()
        self._closing = False
        self._ended: Exception | None = None
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="affix-engine", daemon=True)
        self._thread.start()

    def generate(self, requests: Sequence[Request]) -> AsyncGenerator[list[Output], None]:
        """Streams the requests' outputs until all have finished. Closing it cancels them."""
        return self._follow(lambda engine: engine.add_all(requests), len(requests))

    async def warm(self, spans: Sequence[Shared], reuse: Reuse) -> None:
        warming = self._follow(lambda engine: engine.add_spans(spans, reuse), len(spans))
        async with aclosing(warming):
            async for _ in warming:
                pass

    async def call(self, action: Callable[["Engine"], T]) -> T:
        """Runs `action` on the engine's thread, between two steps."""
        future: Future[T] = Future()

        def act() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    self.check_health()
                    result = action(self._engine)
                    self._stats = self._engine.stats()
                    future.set_result(result)
                except Exception as error:
                    future.set_exception(error)

        self._post(act)
        return await asyncio.wrap_future(future)

    def stats(self) -> EngineStats:
        """As of the last step."""
        return self._stats

    def resident(self) -> dict[bytes, Item]:
        return self._engine.resident()

    @property
    def resident_version(self) -> int:
        return self._engine.resident_version

    @property
    def alive(self) -> bool:
        return self._ended is None

    def check_health(self) -> None:
        if self._ended:
            raise RuntimeError(f"the engine has stopped: {self._ended}") from self._ended

    def close(self) -> None:
        """Ends the requests under way with an error, and closes the engine."""
        self._closing = True
        self._engine.wake()
        self._thread.join()

    async def _follow(
        self, add: Callable[["Engine"], list[str]], unfinished: int
    ) -> AsyncGenerator[list[Output], None]:
        mailbox = _Mailbox()
        self._post(lambda: self._open(mailbox, add))
        try:
            while unfinished:
                await mailbox.arrived.wait()
                mailbox.arrived.clear()
                outputs = mailbox.take()
                for output in outputs:
                    if output.error:
                        raise output.error
                    unfinished -= output.final
                if outputs:
                    yield outputs
        finally:
            if unfinished:
                self._post(lambda: self._abandon(mailbox))

    def _post(self, action: Callable[[], None]) -> None:
        with self._ending:
            if self._ended:
                action()
            else:
                self._inbox.append(action)
        self._engine.wake()

    def _open(self, mailbox: _Mailbox, add: Callable[["Engine"], list[str]]) -> None:
        try:
            self.check_health()
            mailbox.request_ids = add(self._engine)
        except Exception as error:
            mailbox.put(Output("", error=error))
        self._mailboxes.update(dict.fromkeys(mailbox.request_ids, mailbox))

    def _abandon(self, mailbox: _Mailbox) -> None:
        for request_id in mailbox.request_ids:
            if self._mailboxes.get(request_id) is mailbox:
                del self._mailboxes[request_id]
                self._engine.cancel(request_id)

    def _run(self) -> None:
        reason: Exception = RuntimeError("it was closed")
        try:
            while not self._closing:
                self._turn()
            self._engine.close()
        except Exception as error:
            logger.exception("the engine stopped")
            reason = error
        with self._ending:
            self._ended = reason
            for request_id, mailbox in self._mailboxes.items():
                mailbox.put(Output(request_id, error=RuntimeError(f"the engine stopped: {reason}")))
            self._mailboxes.clear()
            while self._inbox:
                self._inbox.popleft()()

    def _turn(self) -> None:
        engine = self._engine
        if not (self._inbox or engine.busy or self._closing):
            engine.wait()
        if self._inbox:
            while self._inbox:
                self._inbox.popleft()()
            self._stats = engine.stats()
        if engine.busy:
            outputs = engine.step()
            # Before the outputs, so that whoever has its answer finds it in the figures.
            self._stats = engine.stats()
            for output in outputs:
                mailbox = self._mailboxes[output.request_id]
                if output.final:
                    del self._mailboxes[output.request_id]
                mailbox.put(output)
