"""Runs an engine on a thread of its own, for asyncio callers."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, TypeVar

from affix.engine.requests.layout import Shared
from affix.engine.requests.outputs import Output, OutputBuffer
from affix.engine.requests.request import Request, Reuse
from affix.engine.status import EngineStats
from affix.kvstore.items import Item

if TYPE_CHECKING:
    from affix.engine.engine import Engine

logger = logging.getLogger(__name__)

T = TypeVar("T")
_Add = Callable[["Engine"], list[str]]

Listener = Callable[[bool], None]
"""Hears, once a step, that there are outputs to take, and whether any is a first or a last."""


class Mailbox:
    """Where the outputs of some requests wait for their caller, merged until it takes them."""

    def __init__(self, unfinished: int, listener: Listener) -> None:
        self.request_ids: list[str] = []
        self.unfinished = unfinished
        """The requests whose last output has yet to be taken."""
        self.address = asyncio.get_running_loop(), listener
        self._lock = threading.Lock()
        self._outputs = OutputBuffer()

    def put(self, output: Output) -> None:
        with self._lock:
            self._outputs.put([output])

    def take(self) -> list[Output]:
        """Raises the error of a request that failed."""
        with self._lock:
            outputs = self._outputs.take()
        for output in outputs:
            if output.error:
                raise output.error
            self.unfinished -= output.final
        return outputs


class EngineLoop:
    def __init__(self, engine: "Engine") -> None:
        self.info = engine.info
        self._engine = engine
        self._inbox: deque[Callable[[], None]] = deque()
        self._mailboxes: dict[str, Mailbox] = {}
        self._stats = engine.stats()
        self._closing = False
        self._ended: Exception | None = None
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="affix-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request], listener: Listener) -> Mailbox:
        """Queues all of the requests or none. `listener` runs on the caller's event loop."""
        return self._submit(lambda engine: engine.add_all(requests), len(requests), listener)

    def cancel(self, mailbox: Mailbox) -> None:
        """Ends those of its requests that are unfinished."""
        if mailbox.unfinished:
            self._post(lambda: self._abandon(mailbox))

    def generate(self, requests: Sequence[Request]) -> AsyncGenerator[list[Output], None]:
        """Streams the requests' outputs until all have finished. Closing it cancels them."""
        return self._follow(lambda engine: engine.add_all(requests), len(requests))

    async def warm(self, spans: Sequence[Shared], reuse: Reuse, background: bool = False) -> None:
        warming = self._follow(
            lambda engine: engine.add_spans(spans, reuse, background=background), len(spans)
        )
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

    def _submit(self, add: _Add, count: int, listener: Listener) -> Mailbox:
        mailbox = Mailbox(count, listener)
        self._post(lambda: self._open(mailbox, add))
        return mailbox

    async def _follow(self, add: _Add, count: int) -> AsyncGenerator[list[Output], None]:
        arrived = asyncio.Event()
        mailbox = self._submit(add, count, lambda _: arrived.set())
        try:
            while mailbox.unfinished:
                await arrived.wait()
                arrived.clear()
                if outputs := mailbox.take():
                    yield outputs
        finally:
            self.cancel(mailbox)

    def _post(self, action: Callable[[], None]) -> None:
        with self._ending:
            if self._ended:
                action()
            else:
                self._inbox.append(action)
        self._engine.wake()

    def _open(self, mailbox: Mailbox, add: _Add) -> None:
        try:
            self.check_health()
            mailbox.request_ids = add(self._engine)
        except Exception as error:
            _deliver([(mailbox, Output("", error=error))])
        self._mailboxes.update(dict.fromkeys(mailbox.request_ids, mailbox))

    def _abandon(self, mailbox: Mailbox) -> None:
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
            _deliver(
                (mailbox, Output(id, error=RuntimeError(f"the engine stopped: {reason}")))
                for id, mailbox in self._mailboxes.items()
            )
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
            _deliver([(self._mailbox_for(output), output) for output in outputs])

    def _mailbox_for(self, output: Output) -> Mailbox:
        if output.final:
            return self._mailboxes.pop(output.request_id)
        return self._mailboxes[output.request_id]


def _deliver(mail: Iterable[tuple[Mailbox, Output]]) -> None:
    """Wakes each listener once, and only when all of the outputs are there for it to take."""
    urgent: dict[tuple[asyncio.AbstractEventLoop, Listener], bool] = {}
    for mailbox, output in mail:
        first_or_last = output.report is not None or output.final
        urgent[mailbox.address] = urgent.get(mailbox.address) or first_or_last
        mailbox.put(output)
    for (loop, listener), first_or_last in urgent.items():
        with suppress(RuntimeError):  # The caller's loop has closed.
            loop.call_soon_threadsafe(listener, first_or_last)
