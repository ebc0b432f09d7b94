"""An ingress's connection to one life of one replica."""

import asyncio
import itertools
import time
from collections.abc import Callable

from affix.actors.transport import messages
from affix.actors.transport.channel import Address, Channel, MessageStream
from affix.engine.requests.outputs import Output, OutputBuffer

_HELLO_SECONDS = 30
# A call is paused once this many tokens and alternatives have waited this long for their reader.
_MOST_UNREAD = 8192
_UNREAD_SECONDS = 0.5


class ReplicaLostError(Exception):
    """The replica went away before it had answered in full."""


class ReaderBehindError(Exception):
    """The call was cancelled because its outputs lay unread. Resume it from those."""


class RemoteCall:
    """A command in progress. Close it, and the replica stops working on it."""

    def __init__(self, cancel: Callable[[], None]) -> None:
        self.close = cancel
        self._outputs = OutputBuffer()
        self._unread = 0
        self._unread_since = 0.0
        self._done: messages.CallResult | None = None
        self._changed = asyncio.Event()

    async def outputs(self) -> list[Output]:
        """What has come since last time, merged, waiting for some. Empty once the call is over."""
        while not self._outputs and not self._done:
            self._changed.clear()
            await self._changed.wait()
        outputs, self._unread = self._outputs.take(), 0
        if not outputs and self._done and self._done.error:
            raise self._done.error
        return outputs

    async def result(self) -> object:
        try:
            await self.outputs()
        finally:
            self.close()
        return self._done and self._done.result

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
            self._finish(messages.CallResult(0, error=ReaderBehindError()))

    def _finish(self, done: messages.CallResult) -> None:
        self._done = done
        self._changed.set()


class ReplicaLink:
    def __init__(self, channel: MessageStream, hello: messages.Hello) -> None:
        self.hello = hello
        self._channel = channel
        self._calls: dict[int, RemoteCall] = {}
        self._numbers = itertools.count()
        self._lost = False

    @classmethod
    async def open(cls, address: Address) -> tuple["ReplicaLink", messages.StatusReport]:
        return await cls.over(await Channel.connect(address))

    @classmethod
    async def over(cls, channel: MessageStream) -> tuple["ReplicaLink", messages.StatusReport]:
        try:
            async with asyncio.timeout(_HELLO_SECONDS):
                hello, report = await channel.receive(), await channel.receive()
        except BaseException:
            channel.close()
            raise
        assert isinstance(hello, messages.Hello) and isinstance(report, messages.StatusReport)
        return cls(channel, hello), report

    def start(self, command: messages.Command) -> RemoteCall:
        number = next(self._numbers)
        call = self._calls[number] = RemoteCall(lambda: self._cancel(number))
        if self._lost:
            self._fail_calls()
        else:
            self._channel.send(messages.StartCall(number, command))
        return call

    async def run(
        self,
        on_report: Callable[[messages.StatusReport], None],
        silence_seconds: float,
        on_others: Callable[[messages.OthersLoad], None] = lambda load: None,
    ) -> None:
        """Delivers the replica's messages until it is lost, and then fails its open calls.

        A killed process closes its socket. A lost node or a frozen process only falls silent.
        """
        try:
            async with asyncio.timeout(silence_seconds) as silence:
                loop = asyncio.get_running_loop()
                while True:
                    message = await self._channel.receive()
                    if isinstance(message, messages.StatusReport):
                        silence.reschedule(loop.time() + silence_seconds)
                        on_report(message)
                    elif isinstance(message, messages.OthersLoad):
                        on_others(message)
                    else:
                        self._deliver(message)
        except OSError:
            pass
        finally:
            self.close()

    def close(self) -> None:
        self._lost = True
        self._channel.close()
        self._fail_calls()

    def _deliver(self, message: object) -> None:
        match message:
            case messages.OutputBatch(outputs):
                for number in outputs.keys() & self._calls.keys():
                    for output in outputs[number]:
                        output.replica = self.hello.id
                    self._calls[number]._extend(outputs[number])
            case messages.CallResult(number) if number in self._calls:
                self._calls.pop(number)._finish(message)

    def _cancel(self, number: int) -> None:
        if self._calls.pop(number, None):
            self._channel.send(messages.CancelCall(number))

    def _fail_calls(self) -> None:
        while self._calls:
            number, call = self._calls.popitem()
            call._finish(messages.CallResult(number, error=ReplicaLostError(self.hello.id)))
