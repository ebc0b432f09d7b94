import numpy as np
import pytest

from affix.bench.quality import scores
from affix.bench.quality.datasets import Question
from affix.bench.quality.summary import ratio_of_sums


@pytest.mark.parametrize(
    ("metric", "prediction", "answers", "expected"),
    [
        ("F1", "The Eiffel Tower!", ["eiffel tower"], 1),
        ("F1", "in 1889, in Paris", ["London", "Paris"], 2 / 5),
        ("F1", "U.S.", ["US"], 1),
        ("F1", "", ["Paris"], 0),
        ("F1", "北京市。", ["北京"], 4 / 5),
        # The example in Lin's paper on ROUGE.
        ("ROUGE-L", "police kill the gunman", ["police killed the gunman"], 0.75),
        ("ROUGE-L", "the gunman kill police", ["police killed the gunman"], 0.5),
        ("number", "3 boxes cost $1,200.00.", ["3 * 400 = 1200\n#### 1200"], 1),
        ("number", "#### 18\nQuestion: 5 more", ["#### 18"], 1),
        ("number", "It is 5-3", ["#### -3"], 0),
        ("number", "It is -3", ["#### -3"], 1),
        ("number", "no idea", ["#### 0"], 0),
        ("similarity", "```python\n# next\nreturn x\nmore", ["return y"], 7 / 8),
    ],
)
def test_scores(metric, prediction, answers, expected):
    question = Question("1", "", tuple(answers), metric, 8)
    assert scores.score(question, prediction) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prediction", "expected"),
    [("In the Garden.", 1), ("office, not garden", 0), ("gardener", 0), ("garden shed", 0)],
)
def test_the_first_choice_named_counts(prediction, expected):
    choices = ("garden", "garden shed", "office")
    question = Question("1", "", ("garden",), "choice", 8, choices=choices)
    assert scores.score(question, prediction) == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Here:\n```python\nimport math\ndef f(x): return math.isqrt(x)\n```\nDone.", True),
        (" def f(x): return 3", True),
        ("def f(x): return 4", False),
        ("def f(x) return 3", False),
        ("raise SystemExit(0)", False),
        ("import time; time.sleep(60)", False),
        ("big = bytearray(2 << 30)\ndef f(x): return 3", False),
        ("import os\ndef f(x): return 3 + len(os.listdir()) + ('HOME' in os.environ)", True),
    ],
)
def test_programs_run_within_limits(answer, expected):
    seconds = 1 if "sleep" in answer else 30
    assert scores.passes(answer, "assert f(9) == 3", seconds) is expected


def test_intervals_agree_with_the_normal_approximation():
    marks = np.arange(400) < 100
    estimate = ratio_of_sums(marks, [1] * 400)
    error = 1.96 * (0.25 * 0.75 / 400) ** 0.5
    assert estimate.mean == 0.25
    assert (estimate.low, estimate.high) == pytest.approx((0.25 - error, 0.25 + error), abs=0.006)
