"""Drafts an answer's next tokens by copying what followed its last ones somewhere earlier.

Each drafted row is sampled with its own keyed draw, so the answer is unchanged.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from affix.engine.decoding.passes import ForwardPass, Grants
from affix.engine.decoding.sequence import SequenceState
from affix.engine.errors import ModelError
from affix.engine.requests.request import Request

_LONGEST_MATCH = 16
# Matches of at least these lengths are a class, whose next token is at first thought this likely.
_MATCH_CLASSES = (1, 2, 3, 4, 6, 10, _LONGEST_MATCH)
_FIRST_CHANCES = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9)
_LEARNING_RATE = 0.15
_BOUNDARY = -1


class Draft(NamedTuple):
    tokens: list[int]
    predicted: bool = False
    """They are from the request's `prediction`."""


class Drafter:
    """Learns from every guess, drafted or not, so drafts return when an answer starts to quote."""

    def __init__(self, request: Request, answer: Sequence[int], max_tokens: int) -> None:
        """`answer` is read as it grows."""
        prompt, prediction = request.layout.tokens, request.sampling.prediction
        # A prediction follows the prompt's end, as the answer does, so it is found at once.
        opening = [*prompt[-_LONGEST_MATCH:], *prediction] if prediction else []
        known = [_BOUNDARY, *opening, _BOUNDARY, *prompt]
        self._text = np.full(len(known) + max_tokens, _BOUNDARY, np.int32)
        self._text[: len(known)] = known
        self._prediction_end = 1 + len(opening)
        self._answer, self._answer_start = answer, len(known)
        self._end = len(known)
        self._source = 0
        """Where the next token would be copied from."""
        self._matched = 0
        """How many tokens before that are the answer's last."""
        self._chances = list(_FIRST_CHANCES)

    def draft(self, most: int, least_chance: float) -> Draft:
        """The tokens that each have at least that chance of being reached and accepted."""
        self._catch_up()
        if self._matched < _LONGEST_MATCH:
            self._search()
        tokens: list[int] = []
        chance, period = 1.0, self._end - self._source
        while self._matched and len(tokens) < most:
            ahead = len(tokens)
            chance *= self._chances[_class_of(self._matched + ahead)]
            # A copy that reaches the answer's end goes on with itself.
            token = int(self._text[self._source + ahead % period])
            if chance < least_chance or token == _BOUNDARY:
                break
            tokens.append(token)
        return Draft(tokens, self._source < self._prediction_end)

    def _catch_up(self) -> None:
        for token in self._answer[self._end - self._answer_start :]:
            self._text[self._end] = token
            self._end += 1
            if self._matched:
                right, own = int(self._text[self._source]) == token, _class_of(self._matched)
                self._chances[own] += _LEARNING_RATE * (right - self._chances[own])
                self._source += 1
                self._matched = self._matched + 1 if right else 0

    def _search(self) -> None:
        """Takes the longest match. An edit usually resumes soon after where it left off."""
        text, last = self._text, self._end - 1
        ends = np.flatnonzero(text[:last] == text[last])
        ends = ends[text[ends + 1] != _BOUNDARY]
        length = 0
        while len(ends) and length < _LONGEST_MATCH:
            length, best = length + 1, ends
            ends = ends[text[ends - length] == text[last - length]]
            if text[last - length] == _BOUNDARY:
                break
        if length > self._matched:
            onward = int(best.searchsorted(self._source - 2))
            self._source, self._matched = int(best[min(onward, len(best) - 1)]) + 1, length


def _class_of(matched: int) -> int:
    return bisect_right(_MATCH_CLASSES, matched) - 1


MOST_SPECULATIVE_TOKENS = 64
CPU_SPECULATIVE_TOKENS = 8
# What a row adds to a step, as a share of reading the weights. The GPU's is an estimate.
CPU_ROW_COST = 0.3
GPU_ROW_COST = 0.01
# Drafting is then hardly ever worth its search.
_HOPELESS_CHANCE = 0.85


@dataclass(eq=False)
class DecodePass(ForwardPass):
    """One row, to which a step with room adds a draft."""

    draft: Draft = field(default_factory=lambda: Draft([]))


@dataclass(frozen=True, slots=True)
class Speculation:
    most_tokens: int
    row_cost: float
    """What one more row adds to a step, as a share of an empty step's time."""
    _drafters: WeakKeyDictionary[SequenceState, Drafter] = field(default_factory=WeakKeyDictionary)

    def add_drafts(
        self,
        grants: Grants,
        running: Sequence[SequenceState],
        budget: int,
        make_room: Callable[[SequenceState, int], bool],
    ) -> Grants:
        """Drafts take only the tokens and pages that nobody else wanted."""
        extended, rows = dict(grants), sum(grants.values())
        # A row pays if it is likelier to give a token than the step's time is, spent as it was.
        least_chance = self.row_cost * rows / (1 + self.row_cost * rows)
        if least_chance > _HOPELESS_CHANCE:
            return grants
        for sequence in running:
            step, answer = sequence.current_pass, sequence.answer
            most = min(self.most_tokens, answer.max_tokens - len(answer.tokens) - 1, budget - rows)
            if not isinstance(step, DecodePass) or step not in grants or most < 1:
                continue
            if sequence not in self._drafters:
                self._drafters[sequence] = Drafter(
                    sequence.request, answer.tokens, answer.max_tokens
                )
            draft = self._drafters[sequence].draft(most, least_chance)
            samples = sequence.sampling.samples_along(draft.tokens, step.end)
            if samples and make_room(sequence, step.end + len(samples)):
                step.draft = draft._replace(tokens=draft.tokens[: len(samples)])
                step.context.tokens[step.end : step.end + len(samples)] = step.draft.tokens
                step.end, step.readouts = step.end + len(samples), [*step.readouts, *samples]
                extended[step] += len(samples)
                rows += len(samples)
        return extended


def speculation_for(diffusion: bool, on_cpu: bool, wanted: int | None) -> Speculation | None:
    """Off unless asked for on a GPU, where what a drafted row costs is only an estimate."""
    if wanted is not None and not 0 <= wanted <= MOST_SPECULATIVE_TOKENS:
        raise ModelError(f"--speculative-tokens is 0 to {MOST_SPECULATIVE_TOKENS}, not {wanted}")
    tokens = CPU_SPECULATIVE_TOKENS * on_cpu if wanted is None else wanted
    if diffusion or not tokens:
        return None
    return Speculation(tokens, CPU_ROW_COST if on_cpu else GPU_ROW_COST)
