"""Asks one question under each setting, and compares the outcomes with full attention's."""

import hashlib
import json
import random
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from affix.bench.quality import scores
from affix.bench.quality.datasets import Question
from affix.bench.quality.settings import Setting
from affix.engine.engine import Engine
from affix.engine.requests.layout import Layout, Private
from affix.engine.requests.request import Denoising, Request, Reuse, Sampling

_VERSION = 1
# KL is taken over at most this much of a causal model's gold answer.
_GOLD_TOKENS = 64
_BLOCK_LENGTH = 32


class Journal:
    """A measurement is found by a hash of all its inputs, so a stale one is never used."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._values: dict[str, Any] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            # A kill can cut a line short. That measurement is made again.
            with suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                self._values[entry["key"]] = entry["value"]

    def __contains__(self, inputs: object) -> bool:
        return _key(inputs) in self._values

    def recall(self, inputs: object, measure: Callable[[], Any], **labels: str) -> Any:
        """`inputs` is known by its repr. `labels` are written beside the value, for readers."""
        key = _key(inputs)
        if key not in self._values:
            self._values[key] = measure()
            with self._path.open("a", encoding="utf-8") as file:
                # The newline goes first, to end a line that was cut short.
                separator = "\n" if file.tell() else ""
                file.write(
                    separator + json.dumps({**labels, "value": self._values[key], "key": key})
                )
        return self._values[key]


def _key(inputs: object) -> str:
    return hashlib.sha256(repr((_VERSION, inputs)).encode()).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class Evaluation:
    positions: int
    """How many predictions were compared with the reference's."""
    kl: float
    """KL(reference || this) in nats, summed over them."""
    same_top: int
    score: float | None


@dataclass(frozen=True, slots=True)
class Evaluator:
    engine: Engine
    journal: Journal
    layout: Callable[[Question, str], Layout]
    seed: int = 0
    generate: bool = True
    run_code: bool = False
    max_tokens: int | None = None

    def answer_together(self, questions: Sequence[Question], settings: Sequence[Setting]) -> None:
        """Puts the missing answers in the journal: a batch decodes about as fast as one."""
        missing = {
            repr(self._inputs(request)): (request, _labels(question, setting))
            for setting, question in product(settings, questions if self.generate else ())
            if not self._fills_one_mask(request := self._request(question, setting))
            and self._inputs(request) not in self.journal
        }.values()
        outputs = self.engine.generate_all([self._to_run(request) for request, _ in missing])
        for (request, labels), output in zip(missing, outputs, strict=True):
            self.journal.recall(self._inputs(request), partial(str, output.text), **labels)

    def compare(
        self, question: Question, reference: Setting, settings: Sequence[Setting]
    ) -> dict[Setting, Evaluation]:
        """The outcome of each setting and of the reference, whose pass they share.

        Call `answer_together` first.
        """
        requests = {setting: self._request(question, setting) for setting in (reference, *settings)}
        gold = self._gold(question)

        @cache
        def logits(setting: Setting) -> Tensor:
            return self.engine.logits(self._to_run(requests[setting]), gold)

        def compare(setting: Setting) -> tuple[int, float, int]:
            return divergence(logits(reference), logits(setting))

        def answer(setting: Setting) -> str:
            return self._filled(logits(setting))

        outcomes = {}
        for setting, request in requests.items():
            recall, labels = self.journal.recall, _labels(question, setting)
            inputs = self._inputs(request)
            compared = (inputs, self._inputs(requests[reference]), gold)
            positions, kl, same_top = recall(compared, partial(compare, setting), **labels)
            score = None
            if self.generate or self._fills_one_mask(request):
                score = self._score(question, recall(inputs, partial(answer, setting), **labels))
            outcomes[setting] = Evaluation(positions, kl, same_top, score)
        return outcomes

    def first_token_seconds(self, question: Question, setting: Setting) -> float:
        """With the spans cached, and the probe counted. For a diffusion model, its first pass."""
        request = self._request(question, setting)
        if request.reuse.cache:
            self.engine.warm(request.layout.shared)
        started = time.perf_counter()
        if self.engine.spec.diffusion:
            self.engine.logits(request).cpu()
        else:
            self.engine.generate(replace(request, sampling=replace(request.sampling, max_tokens=1)))
        return time.perf_counter() - started

    def _request(self, question: Question, setting: Setting) -> Request:
        if setting.shuffled:
            question = replace(question, documents=_reordered(question.documents))
        # A masked LM fills in a word far better than it writes a phrase.
        one_word = self.engine.spec.masked_lm and question.metric == "choice"
        length = self.max_tokens or (1 if one_word else question.max_tokens)
        # Without a template there is no end of turn, and a model goes on to a question of its own.
        stop = () if self.engine.prompts.chat_template else ("\nQuestion:",)
        block = Denoising(block_length=min(length, _BLOCK_LENGTH), cache="dual")
        return Request(
            self.layout(question, setting.layout),
            Sampling(max_tokens=length, seed=self._seed(question), stop=stop),
            setting.reuse,
            block if self.engine.spec.diffusion else Denoising(),
        )

    def _to_run(self, request: Request) -> Request:
        """A causal reference may use the prefix cache, which is exact, once its spans are plain."""
        if request.reuse.cache or self.engine.spec.diffusion:
            return request
        plain = tuple(Private(part.tokens, part.position) for part in request.layout.prompt)
        return replace(request, layout=Layout(plain), reuse=Reuse())

    def _seed(self, question: Question) -> int:
        """Random anchors differ from one question to the next."""
        return zlib.crc32(f"{self.seed} {question.id}".encode(errors="replace"))

    def _inputs(self, request: Request) -> object:
        """All that the result of one of our requests depends on."""
        layout, reuse, sampling = request.layout, request.reuse, request.sampling
        return (
            self.engine.info.identity,
            [(segment.position, segment.tokens) for segment in layout.segments],
            [(span.position, span.encoding.digest) for span in layout.shared],
            len(layout.prompt),
            (reuse.anchor_ratio, reuse.anchor_selector, reuse.anchors_only),
            (sampling.max_tokens, sampling.seed),
            # Left out at its default, so that older journals' keys still match.
            *[reuse.anchor_depth] * (reuse.anchor_depth != 1),
            *[self.engine.info.calibration] * reuse.calibrated,
        )

    def _gold(self, question: Question) -> tuple[int, ...]:
        prompts = self.engine.prompts
        if self.engine.spec.diffusion:
            return ()
        space = "" if prompts.chat_template else " "
        room = min(_GOLD_TOKENS, question.max_tokens)
        return prompts.tokenizer.encode(space + question.answers[0])[:room]

    def _fills_one_mask(self, request: Request) -> bool:
        return self.engine.spec.diffusion and request.sampling.max_tokens == 1

    def _filled(self, logits: Tensor) -> str:
        """For one mask, the pass that KL is taken from is the whole generation."""
        likeliest = logits[0].topk(2).indices.tolist()
        token = next(token for token in likeliest if token != self.engine.spec.mask_token)
        return self.engine.prompts.tokenizer.decode([token], skip_special_tokens=True)

    def _score(self, question: Question, answer: str) -> float | None:
        if question.metric != "tests":
            return scores.score(question, answer)
        if not self.run_code:
            return None
        run = partial(scores.passes, answer, question.tests)
        return float(self.journal.recall((answer, question.tests), run, question=question.id))


def _labels(question: Question, setting: Setting) -> dict[str, str]:
    return {"question": question.id, "layout": setting.layout, "method": setting.method}


def _reordered(documents: tuple[str, ...]) -> tuple[str, ...]:
    """Never as they were, and alike for all the questions of a set."""
    draw = random.Random(repr(documents))
    order = tuple(draw.sample(documents, len(documents)))
    return order if order != documents else order[1:] + order[:1]


def divergence(reference: Tensor, other: Tensor) -> tuple[int, float, int]:
    expected, actual = (logits.double().log_softmax(-1) for logits in (reference, other))
    kl = torch.nn.functional.kl_div(actual, expected, reduction="sum", log_target=True)
    same_top = (expected.argmax(-1) == actual.argmax(-1)).sum()
    return len(expected), max(0.0, float(kl)), int(same_top)
