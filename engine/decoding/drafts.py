"""Guesses an answer's next tokens, by copying what followed its last ones somewhere earlier."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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
