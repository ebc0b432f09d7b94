"""Callers who keep asking a `PlainCluster` questions whose answers are known."""

import itertools
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass

import httpx

from support.http_calls import ok, span, text

_CALLERS_PER_INGRESS = 2
_PAUSE_SECONDS = 0.3
_DOCUMENTS = [f"Pier {number} is for the ferries of line {number}. " * 20 for number in range(3)]
QUESTIONS = [
    {
        "prompt": [span(first), span(second), text("Which pier?")],
        "max_tokens": 150,
        "ignore_eos": True,
        "return_token_ids": True,
        "temperature": 1,
        "seed": seed,
        "anchor_ratio": seed % 2 / 5,
    }
    for seed, (first, second) in enumerate(itertools.permutations(_DOCUMENTS, 2))
]


@dataclass(frozen=True)
class Outcome:
    ingress: str
    began: float
    replica: str | None = None
    failure: str | None = None


class SteadyLoad(ExitStack):
    """`answers` are the tokens for each of `QUESTIONS`. Any other answer fails the test."""

    def __init__(self, cluster, answers, ingresses):
        super().__init__()
        self.ingresses = list(ingresses)
        """Where new requests go, as a Service's endpoints are."""
        self.outcomes = []
        self._cluster, self._answers = cluster, answers
        self._numbers = itertools.count()
        self._stopped = threading.Event()
        count = _CALLERS_PER_INGRESS * len(ingresses)
        threads = self.enter_context(cluster.caller.threads(count))
        for caller in range(count):
            self.callback(threads.submit(self._keep_asking, caller).result)
        self.callback(self._stopped.set)

    @property
    def failures(self):
        return [outcome for outcome in self.outcomes if outcome.failure]

    def go_on(self, requests=12):
        """Until that many more have begun and ended. Returns the replicas that answered them."""
        now = time.monotonic()

        def since():
            return [outcome for outcome in self.outcomes if outcome.began > now]

        self._cluster.wait_for(lambda: len(since()) >= requests)
        return {outcome.replica for outcome in since()} - {None}

    def _keep_asking(self, caller):
        while not self._stopped.wait(_PAUSE_SECONDS):
            number, began, ingresses = next(self._numbers), time.monotonic(), self.ingresses
            ingress, question = ingresses[caller % len(ingresses)], number % len(QUESTIONS)
            # A new salt now and then keeps spans being encoded, stored and fetched.
            body = QUESTIONS[question] | {"stream": True, "cache_salt": str(number // 5)}
            body["stream_options"] = {"include_usage": True}
            try:
                with self._cluster.client(ingress) as http:
                    chunks = ok(http.post("/v1/completions", json=body))
            except (httpx.TransportError, AssertionError, ValueError, KeyError) as error:
                self.outcomes.append(Outcome(ingress, began, failure=repr(error)[:300]))
                continue
            choices = [choice for chunk in chunks for choice in chunk["choices"]]
            tokens = [token for choice in choices for token in choice.get("token_ids") or []]
            assert tokens == self._answers[question]
            self.outcomes.append(Outcome(ingress, began, chunks[-1]["affix"]["replica"]))
