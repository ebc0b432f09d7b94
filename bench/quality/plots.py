"""An evaluation's pictures."""

from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from affix.bench.quality.settings import ALONE, Setting
from affix.bench.quality.summary import Estimate, SettingSummary

_COLOURS = {"attention": "C0", "deviation": "C1", "first": "C2", "random": "C7"}
_LAYOUT_MARKS = {"alone": "sC3", "schema": "DC4", "scaffold": "^C5", "head": "vC8"}
_UNSELECTED = (None, False, 1.0)

Measure = Callable[[SettingSummary], Estimate | None]
XValue = Callable[[SettingSummary], float | None]


def plot_against_ratio(rows: Sequence[SettingSummary], metric: str, title: str, path: Path) -> None:
    figure = _grid(rows, metric, title, "Anchor ratio", lambda row: row.setting.ratio)
    for axes in figure.axes:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.savefig(path)


def plot_against_latency(
    rows: Sequence[SettingSummary], metric: str, title: str, path: Path
) -> None:
    def milliseconds(row: SettingSummary) -> float | None:
        reused = row.seconds and row.setting.ratio is not None
        return (row.seconds or 0) * 1000 if reused else None

    _grid(rows, metric, title, "First token (ms)", milliseconds, name_ratios=True).savefig(path)


def _grid(
    rows: Sequence[SettingSummary],
    metric: str,
    title: str,
    across: str,
    place: XValue,
    name_ratios: bool = False,
) -> Figure:
    """A row of panels for each reference, and a column for each measure."""
    measures: dict[str, Measure] = {
        "KL from full attention (nats)": lambda row: row.kl,
        "Same top token": lambda row: row.same_top,
    }
    if any(row.score for row in rows):
        measures[metric] = lambda row: row.score
    shuffles = {row.setting.layout: row for row in rows if row.setting.shuffled}
    references = [row for row in rows if row.setting == Setting(row.setting.layout)]
    figure = Figure((4 * len(measures), 0.8 + 2.9 * len(references)), 110, layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(len(references), len(measures), squeeze=False)
    for reference, line in zip(references, panels, strict=True):
        layout = reference.setting.layout
        layouts = (layout, layout + ALONE, *(*_LAYOUT_MARKS, "corpus") * (layout == "packed"))
        shown = [row for row in rows if row.setting.layout in layouts and place(row) is not None]
        for axes, (name, measure) in zip(line, measures.items(), strict=True):
            _draw(axes, shown, place, measure, name_ratios)
            if name == metric and reference.score:
                axes.axhline(reference.score.mean, color="k", ls=":", label="full attention")
            if layout in shuffles and (shuffle := measure(shuffles[layout])):
                axes.axhline(shuffle.mean, color="C7", ls="-.", label="shuffled")
            if not name.startswith("KL"):
                axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.set(xlabel=across, ylabel=name, title=layouts[0] if len(references) > 1 else "")
            axes.grid(alpha=0.25)
            axes.margins(0.08)
    handles, labels = panels[0][-1].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _kind(row: SettingSummary) -> tuple[str | None, bool, float]:
    return row.setting.selector, row.setting.anchors_only, row.setting.depth


def _mark(row: SettingSummary) -> str | None:
    """The style of a layout that is one point, not a sweep."""
    layout = row.setting.layout
    return _LAYOUT_MARKS.get("alone" if layout.endswith(ALONE) else layout)


def _draw(
    axes: Axes, rows: Sequence[SettingSummary], place: XValue, measure: Measure, name_ratios: bool
) -> None:
    def series(members: Sequence[SettingSummary], style: str, label: str) -> None:
        points = [(place(row) or 0, value) for row in members if (value := measure(row))]
        bars = [[max(0, y.mean - y.low), max(0, y.high - y.mean)] for _, y in points]
        if points:
            across, means = [x for x, _ in points], [y.mean for _, y in points]
            errors = list(zip(*bars, strict=True))
            axes.errorbar(across, means, errors, fmt=style, ms=4, elinewidth=0.6, label=label)

    series([row for row in rows if row.setting.calibrated], "*k", "calibrated")
    rows = [row for row in rows if not row.setting.calibrated]
    swept = [row for row in rows if _mark(row) is None]
    kinds = {_kind(row): None for row in swept if row.setting.selector}
    for kind in kinds or [("attention", False, 1.0)]:
        selector, only, depth = kind
        # Every selector's line ends at the same two points, where there is nothing to select.
        members = [row for row in swept if _kind(row) in (kind, _UNSELECTED)]
        if only:
            series([r for r in members if r.setting.ratio], "o--C6", f"{selector}, anchors only")
            continue
        label = (f"{selector}" if kinds else "reused") + f", depth {depth:g}" * (depth < 1)
        colour = _COLOURS[selector or "attention"] if depth == 1 else "C9"
        for sampled, line in ((False, "o-"), (True, "s--")):
            own = [r for r in members if (r.setting.layout == "corpus") == sampled]
            series(own, line + colour, label + ", own lead-in" * sampled)
    for row in rows:
        if mark := _mark(row):
            series([row], mark, row.setting.layout.split("-")[-1])
    first = next(iter(kinds), _UNSELECTED)
    for row in swept if name_ratios else ():
        if _kind(row) in (first, _UNSELECTED) and (value := measure(row)):
            at = (place(row) or 0, value.mean)
            axes.annotate(
                f"{row.setting.ratio:.0%}", at, (2, 4), textcoords="offset points", size=7
            )
