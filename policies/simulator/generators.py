"""Seeded synthetic workloads. Sizes are in blocks of 512 tokens, and `rate` is per second."""

import heapq
from collections.abc import Callable, Iterator
from itertools import accumulate, count, islice
from random import Random

from affix.policies import parameters
from affix.policies.interface import Entry
from affix.policies.simulator.trace import BLOCK_TOKENS, Trace, TraceRequest, chain

_QUESTION_TOKENS = 32
_ANSWER_TOKENS = 64


def rag(
    random: Random,
    documents: int = 2000,
    per_request: int = 3,
    skew: float = 1.0,
    blocks: int = 4,
    rate: float = 2.0,
) -> Iterator[TraceRequest]:
    """Several Zipf-popular documents of 1 to `blocks` blocks, in random order."""
    library = _Corpus(random, documents, skew, blocks)
    for time in _arrivals(random, rate):
        yield _question(time, library.draw(per_request))


def shift(
    random: Random,
    documents: int = 2000,
    per_request: int = 3,
    skew: float = 1.0,
    blocks: int = 4,
    period: int = 2000,
    rate: float = 2.0,
) -> Iterator[TraceRequest]:
    """The same, with popularity dealt anew every `period` requests."""
    library = _Corpus(random, documents, skew, blocks)
    for index, time in enumerate(_arrivals(random, rate)):
        if index % period == 0:
            random.shuffle(library.documents)
        yield _question(time, library.draw(per_request))


def scan(
    random: Random,
    documents: int = 2000,
    skew: float = 1.0,
    blocks: int = 4,
    period: int = 2000,
    length: int = 500,
    rate: float = 2.0,
) -> Iterator[TraceRequest]:
    """One popular document at a time. Each `period` ends with `length` that are read only once."""
    library = _Corpus(random, documents, skew, blocks)
    for index, time in enumerate(_arrivals(random, rate)):
        if index % period < period - length:
            yield _question(time, library.draw(1))
        else:
            yield _question(time, [_document(random, documents + index, blocks)])


def unions(
    random: Random,
    schemas: int = 20,
    members: int = 30,
    skew: float = 1.0,
    blocks: int = 4,
    rate: float = 2.0,
) -> Iterator[TraceRequest]:
    """Schemas of one module and three unions, whose members are Zipf-popular."""
    modules = _Corpus(random, schemas, skew, blocks)
    choices = [_Corpus(random, members, skew, blocks) for _ in range(3 * schemas)]
    for time in _arrivals(random, rate):
        spans = modules.draw(1)
        for union in range(3 * spans[0].key, 3 * spans[0].key + 3):
            [member] = choices[union].draw(1)
            spans.append(member._replace(key=schemas + union * members + member.key, group=union))
        yield _question(time, spans)


def chat(
    random: Random,
    turns: float = 4.0,
    think: float = 60.0,
    openings: int = 8,
    blocks: int = 4,
    rate: float = 2.0,
) -> Iterator[TraceRequest]:
    """Conversations of `turns` turns on average, some `think` seconds apart, on shared openings."""
    keys = count()
    system_prompts = [chain(islice(keys, 2), BLOCK_TOKENS) for _ in range(openings)]
    starts = _arrivals(random, rate / turns)
    due: list[tuple[float, int, list[Entry]]] = [(next(starts), -1, [])]
    for index in count():
        time, _, history = heapq.heappop(due)
        if not history:
            history = random.choice(system_prompts)
            heapq.heappush(due, (next(starts), -1, []))
        added = islice(keys, random.randint(1, blocks))
        history = history + chain(added, BLOCK_TOKENS, history[-1].key)
        yield TraceRequest(time, tuple(history), len(history), _QUESTION_TOKENS, _ANSWER_TOKENS)
        if random.random() > 1 / turns:
            heapq.heappush(due, (time + think * random.lognormvariate(0, 1), index, history))


GENERATORS: dict[str, Callable[..., Iterator[TraceRequest]]] = {
    generator.__name__: generator for generator in (rag, chat, scan, shift, unions)
}


def generate(spec: str, requests: int = 10_000, seed: int = 0) -> Trace:
    """`spec` is a name with any options, like `rag:documents=500,skew=0.8`."""
    name, _, options = spec.partition(":")
    if name not in GENERATORS:
        raise ValueError(f"unknown generator {name!r}: choose from {', '.join(GENERATORS)}")
    settings = parameters.arguments(name, options, GENERATORS[name], skip=1)
    for key, value in settings.items():
        if not (float(value) > 0 or (key == "skew" and value == 0)):
            kind = "whole number" if isinstance(value, int) else "number"
            raise ValueError(f"{name}: {key} must be a positive {kind}, not {value}")
    return Trace(list(islice(GENERATORS[name](Random(seed), **settings), requests)))


class _Corpus:
    """Documents, most popular first."""

    def __init__(self, random: Random, size: int, skew: float, blocks: int) -> None:
        self.documents = [_document(random, key, blocks) for key in range(size)]
        self._random = random
        self._weights = list(accumulate(rank**-skew for rank in range(1, size + 1)))

    def draw(self, wanted: int) -> list[Entry]:
        drawn: dict[Entry, None] = {}
        for _ in range(1000 * wanted):
            drawn[self._random.choices(self.documents, cum_weights=self._weights)[0]] = None
            if len(drawn) == wanted:
                return self._random.sample(list(drawn), wanted)
        raise ValueError(f"can't draw {wanted} different documents: add more, or lower the skew")


def _document(random: Random, key: int, blocks: int) -> Entry:
    size = random.randint(1, blocks)
    return Entry(key, size, size * BLOCK_TOKENS)


def _question(time: float, spans: list[Entry]) -> TraceRequest:
    return TraceRequest(time, tuple(spans), 0, _QUESTION_TOKENS, _ANSWER_TOKENS)


def _arrivals(random: Random, rate: float) -> Iterator[float]:
    return accumulate(random.expovariate(rate) for _ in count())
