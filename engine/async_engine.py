"""Runs an engine on a thread of its own, for asyncio callers."""

import asyncio
import logging
import sys
import threading
import traceback
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from affix.engine.decoding.sequence import SequenceState
from affix.engine.requests.layout import Shared
from affix.engine.requests.outputs import Output, OutputBuffer
from affix.engine.requests.request import Lora, Request, Reuse
from affix.engine.status import EngineStats
from affix.kvstore.entries import CacheEntry

if TYPE_CHECKING:
    from affix.engine.engine import Engine

logger = logging.getLogger(__name__)

T = TypeVar("T")
_Build = Callable[[], list[SequenceState]]

# Fewer segments and tokens than this are taken in sooner than a thread could start on them.
_LIGHT_WORK = 2048
_INPUT_THREADS = 8
_WATCH_SECONDS = 0.5

Listener = Callable[[bool], None]
"""Hears, once a step, that there are outputs to take, and whether any is a first or a last."""


class OutputCollector:
    """Where the outputs of some requests wait for their caller, merged until it takes them."""

    def __init__(self, unfinished: int, listener: Listener) -> None:
        self.request_ids: list[str] = []
        self.abandoned = False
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


class AsyncEngine:
    """It ends for good if the engine raises, or takes far longer over a step than it has before."""

    def __init__(self, engine: "Engine", warm_up: bool = False) -> None:
        """`warm_up` raises here if the model can't run, rather than in the first request."""
        if warm_up:
            engine.warm_up()
        self.info = engine.info
        self._engine = engine
        self._inbox: deque[Callable[[], None]] = deque()
        self._collectors: dict[str, OutputCollector] = {}
        self._stats = engine.stats()
        self._closing = False
        self._ended: Exception | None = None
        self._ending = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="affix-engine", daemon=True)
        self._turns = 0
        """Odd while the engine is at work."""
        self._over = threading.Event()
        self._input_threads = ThreadPoolExecutor(_INPUT_THREADS, "affix-input")
        self._input_turns = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_INPUT_THREADS // 2)
        )
        self._input_tasks: set[asyncio.Task[None]] = set()
        self._thread.start()
        threading.Thread(target=self._watch, name="affix-watchdog", daemon=True).start()

    def submit(self, requests: Sequence[Request], listener: Listener) -> OutputCollector:
        """Queues all of the requests or none. `listener` runs on the caller's event loop."""
        collector = OutputCollector(len(requests), listener)
        adapters = self._engine.adapters
        absent = {a for each in requests if (a := each.adapter) and a.digest not in adapters.held}

        def build() -> list[SequenceState]:
            for adapter in absent:
                adapters.fetch(adapter)
            return self._engine.inputs.requests(requests)

        if _is_light(requests) and not absent:
            self._post(partial(self._open, collector, build))
        else:
            self._open_later(collector, build, requests[0].reuse.tenant)
        return collector

    def cancel(self, collector: OutputCollector) -> None:
        """Ends those of its requests that are unfinished."""
        if collector.unfinished:
            collector.abandoned = True
            self._post(lambda: self._abandon(collector))

    def generate(self, requests: Sequence[Request]) -> AsyncGenerator[list[Output], None]:
        """Streams the requests' outputs until all have finished. Closing it cancels them."""
        return self._follow(partial(self.submit, requests))

    async def warm(self, spans: Sequence[Shared], reuse: Reuse, background: bool = False) -> None:
        def submit(listener: Listener) -> OutputCollector:
            build = partial(self._engine.inputs.spans, spans, reuse, background)
            self._open_later(
                collector := OutputCollector(len(spans), listener), build, reuse.tenant
            )
            return collector

        async with aclosing(self._follow(submit)) as warming:
            async for _ in warming:
                pass

    async def set_adapter(self, adapter: Lora, held: bool) -> None:
        if held:
            await asyncio.to_thread(self._engine.adapters.fetch, adapter)
        await self.call(lambda engine: engine.set_adapter(adapter, held))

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

    def resident(self) -> dict[bytes, CacheEntry]:
        return self._engine.resident()

    def routing_keys(self) -> frozenset[bytes]:
        return self._engine.routing_keys()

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
        self._over.wait()

    def _open_later(self, collector: OutputCollector, build: _Build, tenant: str) -> None:
        """Builds the sequences on another thread. No tenant takes all of those threads."""

        async def open_when_built() -> None:
            async with self._input_turns[tenant]:
                if collector.abandoned:
                    return
                built = asyncio.get_running_loop().run_in_executor(self._input_threads, build)
                await asyncio.wait([built])
            self._post(partial(self._open, collector, built.result))

        self._input_tasks.add(task := asyncio.create_task(open_when_built()))
        task.add_done_callback(self._input_tasks.remove)

    async def _follow(
        self, submit: Callable[[Listener], OutputCollector]
    ) -> AsyncGenerator[list[Output], None]:
        arrived = asyncio.Event()
        collector = submit(lambda _: arrived.set())
        try:
            while collector.unfinished:
                await arrived.wait()
                arrived.clear()
                if outputs := collector.take():
                    yield outputs
        finally:
            self.cancel(collector)

    def _post(self, action: Callable[[], None]) -> None:
        with self._ending:
            if self._ended:
                action()
            else:
                self._inbox.append(action)
        self._engine.wake()

    def _open(self, collector: OutputCollector, build: _Build) -> None:
        try:
            self.check_health()
            if not collector.abandoned:
                collector.request_ids = self._engine.enqueue(build())
        except Exception as error:
            _deliver([(collector, Output("", error=error))])
        self._collectors.update(dict.fromkeys(collector.request_ids, collector))

    def _abandon(self, collector: OutputCollector) -> None:
        for request_id in collector.request_ids if self.alive else ():
            if self._collectors.get(request_id) is collector:
                del self._collectors[request_id]
                self._engine.cancel(request_id)

    def _run(self) -> None:
        reason: Exception = RuntimeError("it was closed")
        try:
            while self.alive and not self._closing:
                if not (self._inbox or self._engine.busy):
                    self._engine.wait()
                    self._stats = self._engine.stats()  # KV may have expired meanwhile.
                self._turns += 1
                self._turn()
                self._turns += 1
                self._engine.watchdog.rest()
            self._engine.close()
        except Exception as error:
            logger.exception("the engine stopped")
            reason = error
        self._end(reason)

    def _watch(self) -> None:
        """Counts ticks rather than time, so that a pause of the whole process isn't a stall."""
        turn, waited = self._turns, 0.0
        while not self._over.wait(_WATCH_SECONDS):
            patience = self._engine.watchdog.patience
            waited = waited + _WATCH_SECONDS if turn == self._turns and turn % 2 else 0.0
            turn = self._turns
            if waited > patience:
                frame = sys._current_frames().get(self._thread.ident or 0)
                where = "".join(traceback.format_stack(frame))
                logger.error("the engine has been stuck for %.0f s, here:\n%s", waited, where)
                self._end(TimeoutError(f"a step took over {patience:.0f} s"))

    def _end(self, reason: Exception) -> None:
        with self._ending:
            self._ended = self._ended or reason
            _deliver(
                (collector, Output(id, error=RuntimeError(f"the engine stopped: {reason}")))
                for id, collector in self._collectors.copy().items()
            )
            self._collectors.clear()
            while self._inbox:
                self._inbox.popleft()()
        self._over.set()

    def _turn(self) -> None:
        engine = self._engine
        if self._inbox:
            # Only what is there now, or a flood of arrivals could keep the step from running.
            for _ in range(len(self._inbox)):
                self._inbox.popleft()()
            self._stats = engine.stats()
        if engine.busy:
            outputs = engine.step()
            # Before the outputs, so that whoever has its answer finds it in the figures.
            self._stats = engine.stats()
            if self.alive:
                _deliver([(self._collector_for(output), output) for output in outputs])

    def _collector_for(self, output: Output) -> OutputCollector:
        if output.final:
            return self._collectors.pop(output.request_id)
        return self._collectors[output.request_id]


def _is_light(requests: Sequence[Request]) -> bool:
    work = 0
    for request in requests:
        sampling, segments = request.sampling, request.layout.segments
        private = sum(len(each) for each in segments if not isinstance(each, Shared))
        work += 16 * (1 + len(segments)) + private + len(request.resume.tokens)
        work += len(sampling.logit_bias) + sum(map(len, sampling.stop))
        if sampling.grammar or work > _LIGHT_WORK:
            return False
    return True


def _deliver(outputs: Iterable[tuple[OutputCollector, Output]]) -> None:
    """Wakes each listener once, and only when all of the outputs are there for it to take."""
    urgent: dict[tuple[asyncio.AbstractEventLoop, Listener], bool] = {}
    for collector, output in outputs:
        first_or_last = output.report is not None or output.final
        urgent[collector.address] = urgent.get(collector.address) or first_or_last
        collector.put(output)
    for (loop, listener), first_or_last in urgent.items():
        with suppress(RuntimeError):  # The caller's loop has closed.
            loop.call_soon_threadsafe(listener, first_or_last)
