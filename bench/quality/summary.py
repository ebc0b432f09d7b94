"""Means over questions, with confidence intervals, and the table that shows them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TYPE_CHECKING

import numpy as np

from affix.bench.quality.settings import ALONE, REWORDED, Setting

if TYPE_CHECKING:
    from affix.bench.quality.evaluator import Evaluation

_RESAMPLES = 2000


@dataclass(frozen=True, slots=True)
class Estimate:
    """With its 95% interval, from a bootstrap over questions."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True, slots=True)
class SettingSummary:
    setting: Setting
    kl: Estimate | None
    same_top: Estimate | None
    score: Estimate | None
    kl_share: Estimate | None
    """Of the baseline's KL, on the same questions."""
    seconds: float | None
    score_change: Estimate | None = None
    """From full attention's score, on the same questions."""


def ratio_of_sums(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate | None:
    """Each question gives one of both. None if the ratio is undefined."""
    pairs = np.array([numerators, denominators], dtype=float)
    top, bottom = pairs.sum(axis=1)
    if bottom == 0:
        return None
    random, count = np.random.default_rng(0), len(numerators)
    sums = np.array(
        [pairs[:, random.integers(count, size=count)].sum(1) for _ in range(_RESAMPLES)]
    )
    sums = sums[sums[:, 1] > 0]
    low, high = np.quantile(sums[:, 0] / sums[:, 1], [0.025, 0.975])
    return Estimate(float(top / bottom), float(low), float(high))


def summarize(
    outcomes: Mapping[Setting, Sequence["Evaluation"]], seconds: Mapping[Setting, Sequence[float]]
) -> list[SettingSummary]:
    """The baseline has no anchors, and the plainest encoding that was run."""
    rows = []
    for setting, found in outcomes.items():
        positions, kl = [one.positions for one in found], [one.kl for one in found]
        marks = [one.score for one in found if one.score is not None]
        own = setting.layout.removesuffix(ALONE)
        layouts = [own + ALONE, *["alone", "head"] * (own not in REWORDED), own]
        baseline = next(filter(None, (outcomes.get(Setting(name, 0)) for name in layouts)), None)
        reference = outcomes.get(Setting(own)) or outcomes[Setting("packed")]
        changes = [
            one.score - full.score
            for one, full in zip(found, reference, strict=True)
            if found is not reference and one.score is not None and full.score is not None
        ]
        rows.append(
            SettingSummary(
                setting,
                kl=ratio_of_sums(kl, positions),
                same_top=ratio_of_sums([one.same_top for one in found], positions),
                score=ratio_of_sums(marks, [1] * len(marks)),
                kl_share=ratio_of_sums(kl, [one.kl for one in baseline]) if baseline else None,
                seconds=median(seconds[setting]) if seconds.get(setting) else None,
                score_change=ratio_of_sums(changes, [1] * len(changes)),
            )
        )
    return rows


def table(rows: Sequence[SettingSummary], metric: str) -> list[list[str]]:
    """A header and the rows, without the columns that were not measured."""
    columns = {
        "Layout": [row.setting.layout for row in rows],
        "Method": [row.setting.method for row in rows],
        "KL": [_cell(row.kl, ".3f") for row in rows],
        "Of baseline": [_cell(row.kl_share, ".1%") for row in rows],
        "Same top token": [_cell(row.same_top, ".1%") for row in rows],
        metric: [_cell(row.score, ".1%") for row in rows],
        "Change": [_cell(row.score_change, "+.1%") for row in rows],
        "First token": [f"{row.seconds * 1000:.0f} ms" if row.seconds else "" for row in rows],
    }
    filled = [[name, *cells] for name, cells in columns.items() if any(cells)]
    return [list(line) for line in zip(*filled, strict=True)]


def _cell(estimate: Estimate | None, style: str) -> str:
    if estimate is None:
        return ""
    low, high = (f"{bound:{style}}".rstrip("%") for bound in (estimate.low, estimate.high))
    return f"{estimate.mean:{style}}" + ("" if low == high else f" ({low} to {high})")
