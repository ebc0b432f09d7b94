"""Times each carrier in turn, round after round, so that a slow spell falls on all of them."""

import asyncio
import contextlib
import gc
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from affix.actors.transport.link import ReplicaLink
from affix.actors.transport.messages import DescribeCommand, GenerateCommand
from affix.bench.transport.carriers import CARRIERS, Handle, cpu_seconds
from affix.bench.transport.paced_engine import INFO, STEP_SECONDS
from affix.engine.requests.layout import Encoding, Layout, Private, Shared
from affix.engine.requests.request import Request, Sampling
from affix.engine.requests.validation import prepare

_SPAN_TOKENS = 1024
_QUESTION_TOKENS = 32
_FIRST_TOKENS_A_ROUND = 20


@dataclass(slots=True)
class CarrierTimes:
    first_token: list[float] = field(default_factory=list)
    cpu_per_token: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    """By the number of streams."""


async def time_carriers(
    replica: Handle, loads: Sequence[int], tokens: int, rounds: int
) -> dict[str, CarrierTimes]:
    short, long = _request(1), _request(tokens)
    times = {name: CarrierTimes() for name in CARRIERS}
    for name in CARRIERS:
        async with _linked(name, replica) as link:
            for _ in range(_FIRST_TOKENS_A_ROUND):
                await _answer(link, short)
    gc.freeze()  # As a server does, once it has started.
    for _ in range(rounds):
        idle_share = await _idle_cpu_share(replica, tokens * STEP_SECONDS)
        for name in CARRIERS:
            async with _linked(name, replica) as link:
                for _ in range(_FIRST_TOKENS_A_ROUND):
                    await asyncio.sleep(STEP_SECONDS / 2)  # So that the last call is quite over.
                    times[name].first_token.append(await _answer(link, short))
                for streams in loads:
                    requests = [replace(long, id=f"{long.id}-{n}") for n in range(streams)]
                    before, started = await cpu_seconds(replica), time.perf_counter()
                    await asyncio.gather(*(_answer(link, request) for request in requests))
                    used = await cpu_seconds(replica) - before
                    used -= idle_share * (time.perf_counter() - started)
                    times[name].cpu_per_token[streams].append(used / (streams * tokens))
    return times


def _request(max_tokens: int) -> Request:
    random = Random(0)

    def drawn(count: int) -> tuple[int, ...]:
        return tuple(random.choices(range(INFO.vocab_size), k=count))

    spans = [
        Shared(Encoding(drawn(_SPAN_TOKENS)), 0, _SPAN_TOKENS, position, f"span-{position}")
        for position in (0, _SPAN_TOKENS)
    ]
    layout = Layout((*spans, Private(drawn(_QUESTION_TOKENS), 2 * _SPAN_TOKENS)))
    return prepare(Request(layout, Sampling(max_tokens=max_tokens)), INFO)


@contextlib.asynccontextmanager
async def _linked(carrier: str, replica: Handle) -> AsyncIterator[ReplicaLink]:
    async with CARRIERS[carrier](replica) as stream:
        link, _ = await ReplicaLink.over(stream)
        leaving = asyncio.Event()

        def on_report(_: object) -> None:
            if leaving.is_set():
                # Stops between two reads: cancelling one would cancel a gRPC call as a whole.
                raise ConnectionAbortedError

        reading = asyncio.create_task(link.run(on_report, silence_seconds=60))
        try:
            yield link
        finally:
            leaving.set()
            link.start(DescribeCommand())
            await reading


async def _answer(link: ReplicaLink, request: Request) -> float:
    """Reads a whole answer, and returns the seconds to its first token."""
    started = time.perf_counter()
    call = link.start(GenerateCommand([request]))
    received = await call.outputs()
    first_token = time.perf_counter() - started
    tokens = 0
    while received:
        tokens += len(received[0].tokens)
        received = await call.outputs()
    if tokens != request.sampling.max_tokens:
        raise RuntimeError(f"{tokens} of {request.sampling.max_tokens} tokens arrived")
    return first_token


async def _idle_cpu_share(replica: Handle, seconds: float) -> float:
    """What Ray's own threads take from the two processes, whatever the carrier."""
    before, started = await cpu_seconds(replica), time.perf_counter()
    await asyncio.sleep(seconds)
    return (await cpu_seconds(replica) - before) / (time.perf_counter() - started)
