"""Spends a time budget on fitting and then on checking, and saves its progress."""

import hashlib
import random
import re
import time
from collections.abc import Callable, Container, Mapping, Sequence
from itertools import accumulate, count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from affix.engine.calibration.held_out import HeldOut
from affix.engine.calibration.prompts import Example, Prompter
from affix.engine.calibration.regression import Regression, solved
from affix.engine.engine import Engine
from affix.engine.models.calibration import Calibration, weights_digest
from affix.engine.models.hardware import resolve_device, resolve_dtype
from affix.engine.models.loading import load_model
from affix.engine.models.spec import ModelSpec
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.parts import Message, merged_parts

_PROGRESS_VERSION = 3
_FITTING_SHARE = 0.4
# Each passage must be encoded once, so prompts draw on a pool that grows this much with each.
_NEW_PASSAGES = 3
# Held out: on one document, on a third of the most, and on the most.
_QUESTIONS = (4, 8, 24)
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
        lead_in: str | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._spec, self._options, self._seconds = spec, options, seconds
        self._file, self._clock, self._builder = progress_file, clock, PromptBuilder(spec)
        self._builder.framings.get(None, lead_in)  # Refused before any work.
        self._lead_in = lead_in
        requests = random.Random(0).sample(requests, len(requests))
        parts = (part for each in requests for turn in each for part in merged_parts(turn.content))
        self._taught, self._held = passages(texts, most_spans, {part.text for part in parts})
        self._most_spans = min(most_spans, len(self._taught))
        self._recorded = [
            self._builder.chat(each, lead_in=lead_in) for each in requests[:_MOST_REQUESTS]
        ]
        facts = _PROGRESS_VERSION, weights_digest(spec), spec.rounding, self._most_spans
        given = ascii((facts, lead_in, self._taught, self._held, *requests))
        self._inputs = hashlib.sha256(given.encode()).hexdigest()
        self._sums, self._prompts, self._used = dict[str, Tensor](), 0, 0.0
        if self._file.exists():
            self._resume()
        self._ticked = clock()

    def fit(self, report: Report) -> Calibration:
        if self._fits:
            spec, device = self._spec, resolve_device(self._options.get("device", "auto"))
            model = load_model(spec, device, resolve_dtype("auto", device, spec))
            self._regress(Regression(model, self._sums), report)
        return solved(self._sums, self._spec.layers)

    def check(self, calibration: Path, report: Report) -> list[HeldOut]:
        """It asks about one set of documents, and more while there is time for another."""
        rows, started = dict[int, HeldOut](), self._used
        options = {"eviction": "lru", "speculative_tokens": 0, **self._options}
        with Engine(calibration=calibration, **options) as engine:
            info = engine.info
            room = min(info.max_model_len, info.pages * info.page_size // 2)
            for sets in count(1):
                prompter = self._prompter(self._held, room, random.Random(-sets))
                most = len(prompter.documents)
                for spans, questions in zip((1, max(1, most // 3), most), _QUESTIONS, strict=True):
                    report(f"Checking: set {sets}", self._used)
                    examples = [prompter.example(spans) for _ in range(questions)]
                    rows.setdefault(spans, HeldOut(spans)).ask(engine, examples)
                    self._tick()
                if self._used + (self._used - started) / sets > self._seconds:
                    break
        return [rows[spans] for spans in sorted(rows)]

    @property
    def _fits(self) -> bool:
        return self._used < _FITTING_SHARE * self._seconds or not self._prompts

    def _regress(self, regression: Regression, report: Report) -> None:
        recorded = [each for each in self._recorded if each.shared and len(each) <= regression.room]
        if self._recorded and not recorded:
            raise ValueError(f"none of the requests holds a text within {regression.room} tokens")
        while self._fits:
            pool = self._taught[: self._most_spans + _NEW_PASSAGES * self._prompts]
            prompter = self._prompter(pool, regression.room, random.Random(self._prompts))
            most = len(prompter.documents)
            # Only a causal prompt holds the shorter ones too.
            spans = 1 + self._prompts % most if self._spec.bidirectional else most
            regression.add(prompter.example(spans))
            if recorded:
                regression.add(Example(recorded[self._prompts % len(recorded)]))
            self._prompts += 1
            self._tick()
            self._save()
            report(f"Fitting: {self._prompts} prompts", self._used)

    def _prompter(self, pool: Sequence[str], room: int, draw: random.Random) -> Prompter:
        """With as many documents as a prompt has room for."""
        documents = draw.sample(pool, min(self._most_spans, len(pool)))
        encode = self._builder.tokenizer.encode
        ends = accumulate(len(encode(text)) + _LABEL_TOKENS for text in documents)
        if (fitting := sum(end <= room - _TURN_TOKENS for end in ends)) < 2:
            raise ValueError("two passages don't fit the model's context, or the memory for its KV")
        return Prompter(self._builder, documents[:fitting], self._lead_in, draw)

    def _tick(self) -> None:
        before, self._ticked = self._ticked, self._clock()
        self._used += self._ticked - before

    def _save(self) -> None:
        facts = {"inputs": self._inputs, "prompts": str(self._prompts), "used": str(self._used)}
        save_file(self._sums, partial := self._file.with_name(f"{self._file.name}.new"), facts)
        partial.replace(self._file)

    def _resume(self) -> None:
        try:
            with safe_open(self._file, "pt") as file:
                facts = file.metadata() or {}
                self._sums = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise ValueError(f"{self._file} can't be read; delete it to start again") from error
        if facts.get("inputs") != self._inputs:
            raise ValueError(
                f"{self._file} is from a run with other texts, weights or options; delete it, or "
                "choose another output"
            )
        self._prompts, self._used = int(facts["prompts"]), float(facts["used"])
