"""Seeded workloads, and a client that times them against an OpenAI-compatible server."""

import asyncio
import itertools
import json
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import httpx

from affix.utils.http_client import connection

Json = dict[str, Any]

_VOCABULARY = """
the a of and to in is was for on with as by at from that this which river city market winter
school bridge garden engine letter harbour village mountain council farmer teacher station built
opened carried measured changed covered followed reported joined crossed early later large small
northern ancient public common water stone paper light trade music law year road
"""
_WORDS = _VOCABULARY.split()


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Document k is asked for in proportion to 1 / k ** zipf. Its text is random common words."""

    documents: int = 24
    words: int = 200
    per_request: int = 3
    zipf: float = 1.0
    max_tokens: int = 8
    seed: int = 0
    spans: bool = True
    """False sends plain text, which any server takes."""

    def __post_init__(self) -> None:
        if not 1 <= self.per_request <= self.documents:
            raise ValueError(
                f"a request takes 1 to {self.documents} documents, not {self.per_request}"
            )

    def texts(self) -> list[str]:
        chance = random.Random(f"{self.seed}/documents")
        return [f"{_words(chance, self.words)}.\n\n" for _ in range(self.documents)]

    def bodies(self) -> Iterator[Json]:
        """Chat requests without end. Each has its own question, and documents in its own order."""
        chance, texts = random.Random(f"{self.seed}/requests"), self.texts()
        while True:
            documents = [texts[index] for index in self._pick(chance)]
            question = f"{_words(chance, 8)}?"
            content: object = "".join([*documents, question])
            if self.spans:
                parts = [{"type": "text", "text": text, "span": True} for text in documents]
                content = [*parts, {"type": "text", "text": question}]
            yield _chat([{"role": "user", "content": content}], self.max_tokens)

    def _pick(self, chance: random.Random) -> list[int]:
        weights = [rank**-self.zipf for rank in range(1, self.documents + 1)]
        picked = []
        for _ in range(self.per_request):
            picked += chance.choices(range(self.documents), weights)
            weights[picked[-1]] = 0
        chance.shuffle(picked)
        return picked


@dataclass(frozen=True, kw_only=True)
class Conversations:
    """Agents that share a system message. Each turn adds `words`, and marks nothing."""

    agents: int = 36
    turns: int = 8
    words: int = 25
    max_tokens: int = 8
    seed: int = 0

    def bodies(self) -> Iterator[Json]:
        """The agents take turns in a new order each round. One that finishes starts afresh."""
        chance = random.Random(f"{self.seed}/conversations")
        system = {"role": "system", "content": _words(chance, 2 * self.words)}

        def turn() -> list[Json]:
            result = {"role": "user", "content": _words(chance, self.words)}
            return [result, {"role": "assistant", "content": _words(chance, 2)}]

        ages = (agent % self.turns for agent in range(self.agents))
        histories = [[message for _ in range(age) for message in turn()] for age in ages]
        while True:
            for history in chance.sample(histories, self.agents):
                if len(history) == 2 * self.turns:
                    history.clear()
                history += turn()
                yield _chat([system, *history[:-1]], self.max_tokens)


@dataclass
class Outcome:
    error: str | None = None
    first_token_seconds: float = 0.0
    text: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    span_tokens: Counter[str] = field(default_factory=Counter)
    """By where their KV came from. Only Affix says."""


def client(url: str, api_key: str | None = None) -> httpx.AsyncClient:
    limits = httpx.Limits(max_connections=None)
    return httpx.AsyncClient(
        **connection(url, api_key), limits=limits, timeout=600, trust_env=False
    )


async def ask(http: httpx.AsyncClient, body: Json) -> Outcome:
    outcome, started = Outcome(error="the stream ended early"), time.perf_counter()
    try:
        route = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
        async with http.stream("POST", route, json=body) as response:
            if response.is_error:
                detail = (await response.aread()).decode(errors="replace")
                return Outcome(error=f"{response.status_code} {detail[:200]}")
            async for line in response.aiter_lines():
                data = line.removeprefix("data:").strip()
                if line.startswith("data:") and data != "[DONE]":
                    _take_chunk(outcome, json.loads(data), time.perf_counter() - started)
    except (httpx.HTTPError, ValueError) as error:
        outcome.error = f"{type(error).__name__}: {error}"
    return outcome


async def in_turns(
    http: httpx.AsyncClient, bodies: Iterable[Json], users: int, done: Callable[[], object]
) -> list[Outcome]:
    """Each user sends a request when their last is answered. Outcomes keep the bodies' order."""
    queue, outcomes = enumerate(bodies), {}

    async def user() -> None:
        for index, body in queue:
            outcomes[index] = await ask(http, body)
            done()

    await asyncio.gather(*(user() for _ in range(users)))
    return [outcomes[index] for index in sorted(outcomes)]


async def at_rate(
    http: httpx.AsyncClient, bodies: Iterable[Json], rate: float, done: Callable[[], object]
) -> list[Outcome]:
    """Requests arrive as a Poisson process, however slow the server is."""
    chance = random.Random(0)
    gaps = (chance.expovariate(rate) for _ in itertools.count())
    arrivals = itertools.accumulate(gaps, initial=time.monotonic())
    tasks = []
    for body, due in zip(bodies, arrivals, strict=False):
        await asyncio.sleep(due - time.monotonic())
        tasks.append(asyncio.create_task(ask(http, body)))
        tasks[-1].add_done_callback(lambda _: done())
    return await asyncio.gather(*tasks)


def _take_chunk(outcome: Outcome, chunk: Json, seconds: float) -> None:
    if chunk.get("error"):
        raise ValueError(chunk["error"])
    for choice in chunk.get("choices") or ():
        text = choice.get("text") or choice.get("delta", {}).get("content") or ""
        finished = choice.get("finish_reason")
        outcome.text += text
        if text or finished:
            outcome.first_token_seconds = outcome.first_token_seconds or seconds
        if finished:
            outcome.error = None
    if usage := chunk.get("usage"):
        outcome.prompt_tokens = usage["prompt_tokens"]
        outcome.completion_tokens = usage["completion_tokens"]
        outcome.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    for span in chunk.get("affix", {}).get("spans", ()):
        outcome.span_tokens[span["source"]] += span["tokens"]


def _chat(messages: list[Json], max_tokens: int) -> Json:
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return {"messages": messages, "max_tokens": max_tokens, "temperature": 0, **streamed}


def _words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(_WORDS, k=count)).capitalize()
