"""Aligned columns for the terminal."""

from collections.abc import Mapping, Sequence


def table(rows: Sequence[Mapping[str, object]], otherwise: str) -> str:
    """The first row's keys are the headings. `otherwise` is for no rows."""
    if not rows:
        return otherwise
    return aligned([list(rows[0]), *([str(value) for value in row.values()] for row in rows)])


def aligned(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
