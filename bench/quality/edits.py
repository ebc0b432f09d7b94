"""`affix eval edits`: what `--discover` does to an agent's next call, after an edit."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tqdm import tqdm

from affix.bench.common.agent import EDITS, Transcript
from affix.bench.quality.datasets import Question
from affix.bench.quality.evaluator import divergence
from affix.engine.engine import Engine
from affix.engine.requests.request import Request, Reuse, Sampling

_FILES = 4
_ANSWER_TOKENS = 48
_EXACT = Reuse(salt="full attention", discover=False)


class EditOutcome(NamedTuple):
    edit: str
    tokens: int
    kl: float
    """Summed over the tokens of full attention's answer."""
    same: bool
    is_call: bool
    new_value: tuple[bool, bool] | None
    """If a changed fact was asked for: whether full attention's answer has it, and whether ours."""
    computed: float
    """The share of the edited prompt."""


class EditEvaluator:
    """The engine has `discover`."""

    def __init__(self, engine: Engine, questions: Sequence[Question], seed: int) -> None:
        self._engine, self._draw = engine, random.Random(seed)
        self._questions = defaultdict[str, list[str]](list)
        for question in questions:
            self._questions[question.documents[0]].append(question.text)
        if len(self._questions) < 2 * _FILES:
            raise ValueError(f"edits needs {2 * _FILES} paragraphs, not {len(self._questions)}")

    def outcomes(self, conversations: int, edits_in_a_row: int) -> Iterator[EditOutcome]:
        draw = self._draw
        for number in tqdm(range(conversations), "conversations", leave=False, disable=None):
            reuse = Reuse(salt=str(number))
            first = Transcript.about(draw.sample([*self._questions], _FILES), draw)
            self._send(first, reuse)
            for name, edit in EDITS.items():
                edited = edit(first, draw)
                yield from self._compare(name, first, edited, reuse, self._send(edited, reuse))
            if edits_in_a_row and not number:
                yield from self._after_many(first, edits_in_a_row, reuse)

    def _after_many(self, first: Transcript, count: int, reuse: Reuse) -> Iterator[EditOutcome]:
        """The agent reads a new file whenever it has lost one."""
        draw, edited, computed = self._draw, first, 0.0
        for _ in range(count):
            edited = draw.choice([*EDITS.values()])(edited, draw)
            if sum(text in self._questions for _, text in edited.files) < _FILES:
                read = Transcript.about([draw.choice([*self._questions])], draw).files
                edited = replace(edited, files=(*edited.files[-_FILES:], *read))
            computed += self._send(edited, reuse) / count
        yield from self._compare(f"{count} of these in a row", first, edited, reuse, computed)

    def _send(self, transcript: Transcript, reuse: Reuse) -> float:
        layout = self._engine.prompts.chat(transcript.messages(next(iter(transcript.facts))))
        report = self._engine.generate(Request(layout, Sampling(max_tokens=1), reuse)).report
        return 1 - report.cached_tokens / report.prompt_tokens if report else 1

    def _compare(
        self, edit: str, before: Transcript, edited: Transcript, reuse: Reuse, computed: float
    ) -> Iterator[EditOutcome]:
        engine, sampling = self._engine, Sampling(max_tokens=_ANSWER_TOKENS)
        files = [(name, text) for name, text in edited.files if text in self._questions]
        (name, _), (_, text) = self._draw.sample(files, 2)
        asked = self._draw.choice(self._questions[text])
        others = f"Read {name} again.", f"Reply with the answer from the notes: {asked}"
        for words in (*edited.facts, "Open our current ticket.", *others):
            layout = engine.prompts.chat(edited.messages(words))
            full, kept = (Request(layout, sampling, each) for each in (_EXACT, reuse))
            answer = engine.generate(full)
            logits = (engine.logits(request, answer.tokens) for request in (full, kept))
            tokens, kl, same_top = divergence(*logits)
            new_value = None
            if (value := edited.facts.get(words)) and value != before.facts[words]:
                ours = answer if same_top == tokens else engine.generate(kept)
                new_value = value in answer.text, value in ours.text
            is_call = "<tool_call>" in engine.prompts.tokenizer.decode(answer.tokens)
            yield EditOutcome(edit, tokens, kl, same_top == tokens, is_call, new_value, computed)


def summary(outcomes: Sequence[EditOutcome]) -> list[dict[str, object]]:
    groups = defaultdict[str, list[EditOutcome]](list)
    for outcome in outcomes:
        groups[outcome.edit].append(outcome)
    return [_row(edit, group) for edit, group in (groups | {"all": list(outcomes)}).items()]


def _row(edit: str, group: Sequence[EditOutcome]) -> dict[str, object]:
    calls = [each.same for each in group if each.is_call]
    facts = [each.new_value for each in group if each.new_value]
    return {
        "EDIT": edit,
        "COMPUTED": f"{sum(each.computed for each in group) / len(group):.0%}",
        "KL": f"{sum(each.kl for each in group) / sum(each.tokens for each in group):.4f}",
        "SAME ANSWER": f"{sum(each.same for each in group)} of {len(group)}",
        "SAME CALL": f"{sum(calls)} of {len(calls)}",
        "NEW VALUE": f"{sum(ours for _, ours in facts)} of {len(facts)}",
        "UNDER FULL ATTENTION": f"{sum(full for full, _ in facts)} of {len(facts)}",
    }
