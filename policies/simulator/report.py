"""A sweep's results as a table, a file or a plot."""

import csv
import json
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from affix.policies.simulator.cluster import Case, Figures
from affix.policies.simulator.replica import TIERS
from affix.utils.sizes import format_size
from affix.utils.tables import aligned, escaped

RESULT_FORMATS = (".json", ".csv", ".parquet")
PLOT_FORMATS = (".png", ".svg", ".pdf")

_count, _share = "{:,}".format, "{:.1%}".format
_milliseconds = "{:,.0f}".format
_Column = tuple[str, str, Callable[[Any], str]]


def reading(notes: Sequence[str]) -> str:
    """How a trace's file was read."""
    return "\n  ".join(map(escaped, [f"Read as {notes[0]}", *notes[1:]]))


def table(results: Sequence[Figures]) -> str:
    """Shows the settings that vary, and the tiers' columns if there are tiers."""
    settings = dict.fromkeys(["policy", "capacity", *_varying(results)])
    columns: list[_Column] = [(name, name.replace("_", " "), _setting) for name in settings]
    columns += [
        ("hits", "hits", _count),
        ("hit_rate", "hit rate", _share),
        ("usable_token_hit_rate", "usable tokens", _share),
    ]
    if any(result["host_capacity"] or result["disk_capacity"] for result in results):
        tiers = TIERS if any(result["remote_hits"] for result in results) else TIERS[:-1]
        columns += [(f"{tier}_token_hit_rate", tier, _share) for tier in tiers]
        columns.append(("bytes_moved", "moved", format_size))
    columns += [(f"modelled_ttft_p{p}_ms", f"p{p} ms*", _milliseconds) for p in (50, 95, 99)]
    rows = [[title for _, title, _ in columns]]
    rows += [[show(result[name]) for name, _, show in columns] for result in results]
    lines = [
        aligned(rows, labels=1),
        "",
        f"* Modelled time to first token. Costs: {escaped(results[0]['cost_profile'])}.",
    ]
    if any(result["modelled_peak_load"] > 1 for result in results):
        lines.append("  In some rows a replica can't keep up, so its queue grows throughout.")
    return "\n".join(lines)


def to_json(results: Sequence[Figures]) -> str:
    return json.dumps(list(results), indent=2)


def write(results: Sequence[Figures], path: Path) -> None:
    """In the format that the suffix names: one of `RESULT_FORMATS`."""
    if path.suffix.lower() == ".parquet":
        import pyarrow
        import pyarrow.parquet

        with path.open("wb") as binary:
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(results)), binary)
    elif path.suffix.lower() == ".csv":
        with path.open("w", encoding="utf-8", newline="") as text:
            writer = csv.DictWriter(text, list(results[0]))
            writer.writeheader()
            writer.writerows({k: _inert(v) for k, v in result.items()} for result in results)
    else:
        path.write_text(to_json(results) + "\n", encoding="utf-8")


def plot(results: Sequence[Figures], path: Path, title: str, block_tokens: int) -> None:
    """Hit rates against the first of capacity, replicas and the tiers' sizes that varies."""
    from matplotlib.figure import Figure

    varying = _varying(results)
    axes_names = ("capacity", "replicas", "host_capacity", "disk_capacity")
    across = next((name for name in axes_names if name in varying), "capacity")
    naming = [name for name in varying if name != across] or ["policy"]
    curves: dict[str, list[Figures]] = {}
    for result in sorted(results, key=lambda result: result[across]):
        curves.setdefault(", ".join(_label(result, name) for name in naming), []).append(result)
    ticks = sorted({result[across] for result in results})
    unit = "" if across == "replicas" else f" (blocks of {block_tokens} tokens)"

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = {
        "hit_rate": "hits, % of accesses",
        "usable_token_hit_rate": "usable hits, % of tokens",
    }
    for axes, (name, caption) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for index, (label, curve) in enumerate(curves.items()):
            rates = [100 * result[name] for result in curve]
            style = "o-" if index < 10 else "s--"  # There are ten colours.
            axes.plot([result[across] for result in curve], rates, style, label=label, ms=3)
        if ticks[0] > 0:
            axes.set_xscale("log")
        axes.minorticks_off()
        shown = ticks[:: -(-len(ticks) // 8)]
        axes.set_xticks(shown, [_count(tick) for tick in shown])
        axes.set(xlabel=across.replace("_", " ") + unit, ylabel=caption, ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.legend(axes.get_lines(), list(curves), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def _varying(results: Sequence[Figures]) -> list[str]:
    names = [field.name for field in fields(Case)]
    return [name for name in names if len({result[name] for result in results}) > 1]


def _setting(value: object) -> str:
    return _count(value) if isinstance(value, int) else str(value)


def _label(result: Figures, name: str) -> str:
    value = _setting(result[name])
    return value if name in ("policy", "routing") else f"{name.replace('_', ' ')} {value}"


def _inert(value: object) -> object:
    """Keeps a spreadsheet from running a name as a formula."""
    return f"'{value}" if isinstance(value, str) and value[:1] in tuple("=+-@\t\r") else value
