"""Affix and its rivals take turns at each case, so that a machine's slow spells fall on all."""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import TypeVar

import httpx
from tqdm import tqdm

from affix.bench.common.documents import Documents
from affix.bench.common.machine import Limits
from affix.bench.latency import contenders
from affix.bench.latency.contenders import DECODED_TOKENS, Transformers, cached_first_token
from affix.bench.latency.rivals import BATCH_ANSWER_TOKENS, Rival
from affix.engine import Engine, Layout, Request, Sampling
from affix.utils.http_client import timed_completion

T = TypeVar("T")
Seconds = dict[str, dict[str, float]]
"""By case, then by contender."""

OURS, LIMIT = "Affix", "Limit"
COLD, FIRST, NEXT = "Cold prefill", "First token", "Next token"
_WARM_TURNS = 5
_WARM_UP_REQUESTS = 3


def settled(measure: Callable[[], T]) -> T:
    time.sleep(contenders.SETTLING_SECONDS)
    return measure()


class Race:
    """Rivals keep the documents' order, and so hit an exact prefix, unless a case reorders them."""

    def __init__(self, engine: Engine, documents: Documents, limits: Limits) -> None:
        self._engine, self._documents, self._limits = engine, documents, limits
        self._samples = defaultdict[str, dict[str, list[float]]](lambda: defaultdict(list))
        self._context = documents.cached_tokens + documents.question_tokens
        contenders.first_token(engine, Layout.of_tokens(self._layout().tokens[:128]), cached=0)
        started = time.perf_counter()
        engine.warm(self._layout().shared)
        self._note("Encoding the spans, once", OURS, time.perf_counter() - started)

    @property
    def seconds(self) -> Seconds:
        """Medians."""
        return {
            case: {name: median(own) for name, own in by.items()}
            for case, by in self._samples.items()
        }

    def alone(
        self, rivals: Mapping[str, Rival], baseline: Transformers | None, rounds: int, *, cold: bool
    ) -> None:
        engine, documents, note = self._engine, self._documents, self._note
        cached, new = documents.cached_tokens, documents.question_tokens
        note(COLD, LIMIT, self._limits.seconds(0, cached + new))
        note(FIRST, LIMIT, self._limits.seconds(cached, new))
        for rival in rivals.values():
            rival.run(self._layout().tokens[-new:], 2)
        for turn in tqdm(range(rounds), "rounds", leave=False, disable=None):
            if cold:
                prefill = partial(contenders.first_token, engine, self._layout(), 0)
                note(COLD, OURS, settled(prefill))
            if baseline:
                first, following, _ = settled(partial(baseline.run, self._layout().tokens))
                for case, taken in (COLD, first), (FIRST, first), (NEXT, following):
                    note(case, "transformers", taken)
            # A first token that no earlier round had keeps it cold, and the rivals keep the rest.
            for name, rival in rivals.items():
                theirs = partial(rival.run, [turn, *self._layout().tokens[1:]], 1)
                note(COLD, name, settled(theirs).first_token)
            for _ in range(_WARM_TURNS):
                note(FIRST, OURS, settled(partial(cached_first_token, engine, documents, False)))
                note(NEXT, OURS, contenders.decode(engine, [Request(self._layout())]).next_token)
                note(NEXT, LIMIT, self._limits.seconds(cached + new, 1))
                for name, rival in rivals.items():
                    prompt = [turn, *self._layout().tokens[1:]]
                    first, following, _ = settled(partial(rival.run, prompt, DECODED_TOKENS + 1))
                    note(FIRST, name, first)
                    note(NEXT, name, following)

    def reordered(self, rivals: Mapping[str, Rival], batch: int) -> dict[str, int]:
        """Returns the pages that the batch holds, and those that it would without sharing."""
        engine, note = self._engine, self._note
        # It is nearly all prefill for a rival, which takes long: only the leader in that runs.
        leaders = sorted(rivals, key=self.seconds[COLD].__getitem__)[:1]
        note(f"{FIRST}, reordered", OURS, cached_first_token(engine, self._documents))
        for name in leaders:
            note(f"{FIRST}, reordered", name, rivals[name].run_all([self._layout(True).tokens], 1))
        if batch == 1:
            return {}
        together = contenders.decode(engine, [Request(self._layout(True)) for _ in range(batch)])
        case = f"{NEXT} at batch {batch}, each"
        note(case, OURS, together.next_token)
        note(case, LIMIT, self._limits.seconds(self._context, 1, batch) / batch)

        # From sending them all to the last token, divided by the tokens generated.
        case, tokens = f"{batch} reordered requests, a token", batch * BATCH_ANSWER_TOKENS
        layouts = [self._layout(True) for _ in range(batch)]
        sampling = Sampling(max_tokens=BATCH_ANSWER_TOKENS, ignore_eos=True)
        started = time.perf_counter()
        engine.generate_all([Request(layout, sampling) for layout in layouts])
        note(case, OURS, (time.perf_counter() - started) / tokens)
        for name in leaders:
            prompts = [layout.tokens for layout in layouts]
            note(case, name, rivals[name].run_all(prompts, BATCH_ANSWER_TOKENS) / tokens)
        own = -(-(self._context + DECODED_TOKENS) // engine.info.page_size)
        return {"batch_pages": together.pages, "unshared_pages": batch * own}

    def served(self, http: httpx.Client, rounds: int) -> None:
        """Each request is paired with one in process, since a machine's speed drifts by more."""
        engine, documents = self._engine, self._documents
        # Under a new salt, a server that has seen this benchmark doesn't know its questions.
        ask = partial(timed_completion, http, cache_salt=uuid.uuid4().hex, max_tokens=1)

        def prompt() -> list[dict[str, object]]:
            return [{"type": "text", "text": p.text, "span": p.span} for p in documents.prompt()]

        for _ in range(_WARM_UP_REQUESTS):
            ask(prompt=prompt())
        for _ in range(7 * rounds):
            local = settled(partial(cached_first_token, engine, documents))
            _, seconds, _, cached = settled(partial(ask, prompt=prompt()))
            contenders.check_cached(cached, contenders.reused_tokens(engine, documents))
            self._note(f"{FIRST} through HTTP", OURS, seconds)
            self._note("What HTTP adds", OURS, seconds - local)

    def _layout(self, reorder: bool = False) -> Layout:
        return self._engine.prompts.completion(self._documents.prompt(reorder))

    def _note(self, case: str, name: str, seconds: float) -> None:
        self._samples[case][name].append(seconds)
