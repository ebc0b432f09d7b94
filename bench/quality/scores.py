"""How good an answer is, from 0 to 1."""

import os
import re
import signal
import string
import subprocess
import sys
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from difflib import SequenceMatcher

from affix.bench.quality.datasets import Question

# Chinese and Japanese are written without spaces, so each character counts as a word.
_IDEOGRAPH = re.compile(r"([\u3040-\u30ff\u3400-\u9fff])")
_NUMBER = re.compile(r"(?:(?<!\w)-)?\d+(?:,\d{3})*(?:\.\d+)?")
# Not 0, which a program that merely exits early would give too.
_PASSED = 73
_RUNNER = f"""
import os, resource, sys
program, leave = sys.stdin.buffer.read(), os._exit
limits = dict(CPU=int(sys.argv[1]), AS=1 << 30, FSIZE=1 << 20, NOFILE=64, NPROC=0, CORE=0)
for name, limit in limits.items():
    try:
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
    except ValueError:  # already lower, or not enforced on this system
        pass
exec(program, {{"__name__": "solution"}})
leave({_PASSED})
"""


def score(question: Question, prediction: str) -> float:
    """The best over the right answers. Code is scored by `passes`."""
    if question.metric == "choice":
        return float(
            first_choice(prediction, question.choices or question.answers) in question.answers
        )
    compare = {"F1": f1, "ROUGE-L": rouge_l, "similarity": line_similarity, "number": same_number}
    return max(compare[question.metric](prediction, answer) for answer in question.answers)


def f1(prediction: str, answer: str) -> float:
    """SQuAD's overlap of words, regardless of case, punctuation and articles."""
    predicted, expected = (Counter(_squad_words(text)) for text in (prediction, answer))
    total = predicted.total() + expected.total()
    return 2 * (predicted & expected).total() / total if total else 1.0


def rouge_l(prediction: str, answer: str) -> float:
    """The F-measure of the longest common subsequence of words."""
    predicted, expected = _words(prediction), _words(answer)
    lengths = [0] * (len(expected) + 1)
    for word in predicted:
        before = lengths.copy()
        for index, other in enumerate(expected):
            longer = max(lengths[index], before[index + 1])
            lengths[index + 1] = before[index] + 1 if word == other else longer
    return 2 * lengths[-1] / max(1, len(predicted) + len(expected))


def line_similarity(prediction: str, answer: str) -> float:
    lines = (line.strip() for line in prediction.splitlines())
    code = next((line for line in lines if line and not line.startswith(("`", "#", "//"))), "")
    return SequenceMatcher(None, code, answer.strip()).ratio()


def same_number(prediction: str, answer: str) -> float:
    final = _final_number(prediction)
    return float(final is not None and final == _final_number(answer))


def first_choice(prediction: str, choices: Sequence[str]) -> str | None:
    """The choice that is named first; of two that start together, the longer."""
    said = f" {' '.join(_words(prediction))} "
    places = [
        (said.find(f" {' '.join(_words(choice))} "), -len(choice), choice) for choice in choices
    ]
    named = [place for place in places if place[0] >= 0]
    return min(named)[2] if named else None


def _final_number(text: str) -> Decimal | None:
    """The one after GSM8K's marker, or else the last."""
    _, marker, after = text.partition("####")
    numbers = _NUMBER.findall(after)[:1] if marker else _NUMBER.findall(text)
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", _IDEOGRAPH.sub(r" \1 ", text.lower()))


def _squad_words(text: str) -> list[str]:
    kept = "".join(letter for letter in text if not _is_punctuation(letter))
    return [word for word in _words(kept) if word not in ("a", "an", "the")]


def _is_punctuation(letter: str) -> bool:
    return letter in string.punctuation or unicodedata.category(letter).startswith("P")


def passes(answer: str, tests: str, seconds: int = 10) -> bool:
    """Runs the answer's first code block, or all of it if it has none, and then the tests.

    The limits contain accidents, not attacks.
    """
    block = re.search(r"```[ \t\w]*\n(.*?)(?:```|\Z)", answer, re.DOTALL)
    program = f"{block[1] if block else answer.strip()}\n\n{tests}\n"
    with (
        tempfile.TemporaryDirectory(prefix="affix-eval-", ignore_cleanup_errors=True) as folder,
        subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _RUNNER, str(seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={},
            start_new_session=True,
        ) as process,
    ):
        try:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(program.encode(errors="replace"), timeout=seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return process.wait() == _PASSED
