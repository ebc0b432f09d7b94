"""A question of any task, in one form."""

from dataclasses import dataclass
from typing import Literal

Metric = Literal["F1", "ROUGE-L", "similarity", "choice", "number", "tests"]


@dataclass(frozen=True, slots=True)
class Question:
    id: str
    text: str
    answers: tuple[str, ...]
    """Any of these is right. The first is what a shot shows, and what KL is taken over."""
    metric: Metric
    max_tokens: int
    documents: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()
    tests: str = ""


@dataclass(frozen=True, slots=True)
class Task:
    """What is shared is either the shots, as one span, or each question's documents."""

    questions: list[Question]
    shots: tuple[Question, ...] = ()
