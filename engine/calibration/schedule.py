"""Spends a time budget on making lessons and then on learning them, and saves its progress."""

import hashlib
import pickle
import random
import re
import time
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch

from affix.engine.calibration.lessons import Lesson, Teacher
from affix.engine.calibration.student import Example
from affix.engine.calibration.trainer import Trainer
from affix.engine.engine import Engine
from affix.engine.models.calibration import Calibration, weights_digest
from affix.engine.models.hardware import resolve_device
from affix.engine.models.spec import ModelSpec
from affix.engine.requests.layout import Encoding, Layout, Private, Shared
from affix.engine.text.parts import Message, merged_parts

_PROGRESS_VERSION = 2
_SAVE_SECONDS = 20
_TEACHING_SHARE = 0.55
_SETS_A_HELD_OUT_SET = 8
# Each passage must be encoded once, so sets draw on a pool that grows this much with each.
_NEW_PASSAGES = 3
_RECORDED_A_SET = 2
# Each of them is kept for its gradient, in every layer.
_MOST_PRIVATE_TOKENS = 1024
_LEAST_PASSAGES = 4
_MOST_PASSAGES, _MOST_REQUESTS = 20_000, 2_000
# Ends at a paragraph if it can, or else at a line, a sentence or a word.
_PASSAGE = re.compile(
    r"(?s).{1,1600}\Z|.{200,1200}\n\n|.{200,1200}\n|.{200,1200}\. |.{200,1200}\s|.{1200}"
)
# For a prompt's question, answer and template; and for each document's label.
_TURN_TOKENS, _LABEL_TOKENS = 400, 40

Report = Callable[[str, float], None]
"""Hears what is being done, and how many seconds of the budget are used."""


class HeldOut(NamedTuple):
    """For prompts with so many spans, the mean KL from full attention and share of same tops.

    Only answers count. A question's tokens are easier to fit, and nobody samples them.
    """

    spans: int
    tokens: int
    before: list[float]
    after: list[float]
    shuffled: list[float] | None
    gains: list[float]
    """How far each answer's summed KL fell."""


@dataclass
class _Progress:
    inputs: str
    teaching_seconds: float = 0.0
    learning_seconds: float = 0.0
    sets: int = 0
    steps: int = 0
    lessons: list[Lesson] = field(default_factory=list)
    held_out: list[Lesson] = field(default_factory=list)
    trainer: dict[str, Any] | None = None


def passages(
    texts: Sequence[str], most_spans: int, taught: Container[str] = ()
) -> tuple[list[str], list[str]]:
    """Those to learn from, and those to hold out: not of the texts `taught`, if others will do."""
    draw, found = random.Random(0), dict[str, None]()
    for text in sorted(draw.sample(sorted(texts), len(texts)), key=taught.__contains__):
        if len(found) < _MOST_PASSAGES:
            found |= dict.fromkeys(filter(None, map(str.strip, _PASSAGE.findall(text))))
    if len(found) < _LEAST_PASSAGES:
        raise ValueError(
            f"the texts make {len(found)} passages, and calibration needs at least "
            f"{_LEAST_PASSAGES}; about {3 * most_spans} or more serve best"
        )
    every, held = [*found], max(2, min(len(found) // 3, 4 * most_spans))
    return draw.sample(every[held:], len(every) - held), every[:held]


class Calibrator:
    """`options` are `Engine`'s, for the model that `spec` describes."""

    def __init__(
        self,
        spec: ModelSpec,
        options: Mapping[str, Any],
        texts: Sequence[str],
        most_spans: int,
        seconds: float,
        progress_file: Path,
        requests: Sequence[Sequence[Message]] = (),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._spec, self._options, self._seconds = spec, options, seconds
        self._file, self._clock = progress_file, clock
        self._requests = random.Random(0).sample(requests, len(requests))
        parts = (part for each in requests for turn in each for part in merged_parts(turn.content))
        self._taught, self._held = passages(texts, most_spans, {part.text for part in parts})
        self._most_spans = min(most_spans, len(self._taught))
        facts = _PROGRESS_VERSION, weights_digest(spec), spec.rounding, self._most_spans
        given = ascii((facts, self._taught, self._held, *requests))
        inputs = hashlib.sha256(given.encode()).hexdigest()
        self._progress = self._resumed(inputs) if self._file.exists() else _Progress(inputs)
        self._ticked = self._saved = clock()

    def run(self, report: Report) -> tuple[Calibration, list[HeldOut]]:
        if self._teaches:
            self._teach(report)
        progress, device = self._progress, resolve_device(self._options.get("device", "auto"))
        trainer = Trainer(self._spec, device, self._most_spans)
        if progress.trainer:
            trainer.restore(progress.trainer)
        left, count = self._seconds - progress.teaching_seconds, len(progress.lessons)
        while progress.learning_seconds < left or not progress.steps:
            order = random.Random(progress.steps // count).sample(progress.lessons, count)
            done = progress.learning_seconds / left if progress.steps else 0
            trainer.step(order[progress.steps % count], done)
            progress.steps, progress.trainer = progress.steps + 1, trainer.state()
            progress.learning_seconds += self._elapsed()
            self._note(report, f"Step {progress.steps}, on {count} lessons")
        self._save()
        report("Measuring", self._seconds)
        before, after = (
            [trainer.compare(lesson, calibrated=calibrated) for lesson in progress.held_out]
            for calibrated in (False, True)
        )
        return trainer.calibration, _summary(progress.held_out, before, after)

    @property
    def _teaches(self) -> bool:
        progress = self._progress
        return progress.teaching_seconds < _TEACHING_SHARE * self._seconds or not progress.lessons

    def _teach(self, report: Report) -> None:
        progress, spec = self._progress, self._spec
        with Engine(eviction="lru", speculative_tokens=0, **self._options) as engine:
            recorded = _usable(self._requests, engine)
            while self._teaches:
                draw, held = random.Random(progress.sets), not progress.sets % _SETS_A_HELD_OUT_SET
                grown = self._most_spans + _NEW_PASSAGES * progress.sets
                pool = self._held if held else self._taught[:grown]
                documents = _fitting(draw.sample(pool, min(self._most_spans, len(pool))), engine)
                least, most = 1 if spec.bidirectional else 2, len(documents)
                few = max(least, most // 3)
                sizes = [few, most, most]
                if not held:
                    sizes = sorted([draw.randint(least, few), draw.randint(few, most), *sizes])
                teacher = Teacher(engine, draw)
                groups = teacher.examples(documents, sizes, pool, held_out=held)
                if recorded and not held:
                    first = _RECORDED_A_SET * progress.sets
                    own = [recorded[(first + n) % len(recorded)] for n in range(_RECORDED_A_SET)]
                    groups += [[example] for example in teacher.answered(own)]
                made = [teacher.lesson(examples, shuffle=held) for examples in groups]
                (progress.held_out if held else progress.lessons).extend(made)
                progress.sets += 1
                progress.teaching_seconds += self._elapsed()
                self._note(report, f"Making lessons: {len(progress.lessons)}")
        self._save()

    def _elapsed(self) -> float:
        before, self._ticked = self._ticked, self._clock()
        return self._ticked - before

    def _note(self, report: Report, doing: str) -> None:
        report(doing, self._progress.teaching_seconds + self._progress.learning_seconds)
        if self._ticked > self._saved + _SAVE_SECONDS:
            self._save()

    def _save(self) -> None:
        torch.save(self._progress, partial := self._file.with_name(f"{self._file.name}.new"))
        partial.replace(self._file)
        self._saved = self._ticked

    def _resumed(self, inputs: str) -> _Progress:
        classes = _Progress, Lesson, Example, Layout, Shared, Private, Encoding, range
        try:
            with torch.serialization.safe_globals([*classes]):
                progress = torch.load(self._file, weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
            raise ValueError(f"{self._file} can't be read; delete it to start again") from error
        if not isinstance(progress, _Progress) or progress.inputs != inputs:
            raise ValueError(
                f"{self._file} is from a run with other texts, weights or options; delete it, or "
                "choose another output"
            )
        return progress


def _room(engine: Engine) -> int:
    info = engine.info
    return min(info.max_model_len, info.pages * info.page_size // 2) - _TURN_TOKENS


def _usable(requests: Sequence[Sequence[Message]], engine: Engine) -> list[Layout]:
    usable = [
        layout
        for layout in map(engine.prompts.chat, requests[:_MOST_REQUESTS])
        if len({span.encoding for span in layout.shared}) > 1
        and isinstance(layout.prompt[-1], Private)
        and len(layout) <= min(_room(engine), sum(map(len, layout.shared)) + _MOST_PRIVATE_TOKENS)
    ]
    if requests and (engine.spec.diffusion or not usable):
        raise ValueError(
            "none of the requests can be used: that takes a causal model, two or more documents, "
            f"and at most {_MOST_PRIVATE_TOKENS} other tokens, some of them last"
        )
    return usable


def _fitting(documents: list[str], engine: Engine) -> list[str]:
    """As many of the first as a prompt has room for."""
    room, encode = _room(engine), engine.prompts.tokenizer.encode
    ends = accumulate(len(encode(text)) + _LABEL_TOKENS for text in documents)
    if (count := sum(end <= room for end in ends)) < 2:
        raise ValueError("two passages don't fit the model's context, or half of --device-cache")
    return documents[:count]


def _summary(
    lessons: Sequence[Lesson], before: Sequence[torch.Tensor], after: Sequence[torch.Tensor]
) -> list[HeldOut]:
    rows = []
    for spans in sorted({lesson.spans for lesson in lessons}):
        own = [index for index, lesson in enumerate(lessons) if lesson.spans == spans]
        answering = torch.cat([lessons[index].answering for index in own])
        old, new = (torch.cat([each[at] for at in own])[answering] for each in (before, after))
        shuffles = [found for index in own if (found := lessons[index].shuffled) is not None]
        shuffled = torch.cat(shuffles)[answering].mean(0).tolist() if shuffles else None
        lengths = [len(example.answer) for index in own for example in lessons[index].examples]
        gains = [float(each.sum()) for each in torch.split((old - new)[:, 0], lengths)]
        means = old.mean(0).tolist(), new.mean(0).tolist()
        rows.append(HeldOut(spans, len(old), *means, shuffled, gains))
    return rows
